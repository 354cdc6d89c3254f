"""transformers' own beam search, uncached: the reference for ours."""

import numpy as np
import torch
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel, StoppingCriteriaList

from workers.engine.stopping import Stops
from workers.models.encoder import Encoder
from workers.sequence import SequenceGroup


def stock_beam_search(
    model: PreTrainedModel,
    encoder: Encoder | None,
    group: SequenceGroup,
    stops: Stops,
    image_inputs: dict[str, torch.Tensor],
) -> list[list[int]]:
    decoding, output, prompt = group.decoding, group.decoding.format, list(group.request.prompt)

    def has_stopped(answer: list[int]) -> bool:
        tokens = np.array(answer)
        thought = stops.thoughts.read(group.request, tokens)
        return answer[-1] in output.end_tokens or stops.has_stop_string(group.request, thought, tokens)

    def stopped(ids: torch.Tensor, *_: object, **unused: object) -> torch.Tensor:
        return torch.tensor([has_stopped(tokens[len(prompt) :]) for tokens in ids.tolist()], device=ids.device)

    model.generation_config = GenerationConfig()  # the job decides, not the checkpoint's preferences
    config = GenerationConfig(
        use_cache=False,
        num_beams=decoding.num_beams,
        num_return_sequences=decoding.n,
        length_penalty=decoding.length_penalty,
        max_new_tokens=group.max_length - len(prompt),
        min_new_tokens=decoding.min_new_tokens or None,
        repetition_penalty=decoding.repetition_penalty,
        no_repeat_ngram_size=decoding.no_repeat_ngram_size,
        sequence_bias=[[[token], bias] for token, bias in decoding.logit_bias] or None,
        eos_token_id=sorted(output.end_tokens) or None,
        pad_token_id=min(output.end_tokens, default=0),
        decoder_start_token_id=prompt[0],
        suppress_tokens=list(output.suppressed) or None,
        begin_suppress_tokens=list(output.suppressed_first) or None,
        bad_words_ids=list(map(list, output.banned_runs)) or None,
        forced_bos_token_id=output.forced_start,
        forced_eos_token_id=list(output.forced_end) or None,
    )
    ids = torch.tensor([prompt], device=model.device)
    inputs = {"input_ids": ids, **image_inputs}
    if encoder and group.source:
        inputs = {"decoder_input_ids": ids, **encoder.inputs([group.source])}
    if "input_ids" in inputs:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    # Not `model.generate`, which Whisper overrides to build a prompt of its own.
    found = GenerationMixin.generate(
        model, **inputs, generation_config=config, stopping_criteria=StoppingCriteriaList([stopped])
    )
    answers = [tokens[len(prompt) :] for tokens in found.tolist()]
    return [next((a[:end] for end in range(1, len(a)) if has_stopped(a[:end])), a) for a in answers]  # without padding
