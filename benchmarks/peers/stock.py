"""transformers' own two ways to generate."""

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

from benchmarks.peers import Generate, Tokens, Trial


def padded_batches(trial: Trial) -> Generate:
    model, decoding = _load(trial)
    return lambda: generate_padded(model, decoding, trial.prompts, trial.batch)


def generate_padded(
    model: PreTrainedModel, decoding: GenerationConfig, prompts: list[Tokens], batch: int
) -> list[Tokens]:
    answers: list[Tokens] = [[] for _ in prompts]
    for rows in torch.tensor(list(map(len, prompts))).argsort(stable=True).split(batch):
        unpadded = [torch.tensor(prompts[row], device=model.device) for row in rows]
        padded = torch.nn.utils.rnn.pad_sequence(unpadded, batch_first=True, padding_value=-1, padding_side="left")
        output = model.generate(padded.clamp(min=0), attention_mask=(padded >= 0).long(), generation_config=decoding)
        for row, tokens in zip(rows, output[:, padded.shape[1] :], strict=True):
            answers[row] = tokens.tolist()
    return answers


def continuous_batches(trial: Trial) -> Generate:
    model, decoding = _load(trial)
    sizes = ContinuousBatchingConfig(
        page_size=32, num_blocks=2048, max_batch_tokens=256, max_requests_per_batch=trial.batch
    )
    return lambda: [result.generated_tokens for result in model.generate_batch(trial.prompts, decoding, sizes).values()]


def _load(trial: Trial) -> tuple[PreTrainedModel, GenerationConfig]:
    decoding = GenerationConfig(
        do_sample=False, max_new_tokens=trial.max_new_tokens, eos_token_id=trial.end_token, pad_token_id=trial.end_token
    )
    return AutoModelForCausalLM.from_pretrained(trial.model, dtype=torch.float32), decoding
