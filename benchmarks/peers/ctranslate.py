"""CTranslate2 in float32, with the prefix that all rows share as its static prompt."""

import ctranslate2
from transformers import AutoTokenizer

from benchmarks.peers import THREADS, Generate, Tokens, Trial
from cachelib.prefix import common_prefix_length


def convert(trial: Trial) -> None:
    if not (folder := trial.scratch / "ctranslate2").exists():
        ctranslate2.converters.TransformersConverter(trial.model).convert(str(folder), quantization="float32")


def load(trial: Trial) -> Generate:
    generator = ctranslate2.Generator(str(trial.scratch / "ctranslate2"), intra_threads=THREADS)
    names = AutoTokenizer.from_pretrained(trial.model).convert_ids_to_tokens
    shared = common_prefix_length(min(trial.prompts)[:-1], max(trial.prompts)[:-1])
    static, rests = names(trial.prompts[0][:shared]), [names(prompt[shared:]) for prompt in trial.prompts]

    def generate() -> list[Tokens]:
        options = {"max_batch_size": trial.batch, "max_length": trial.max_new_tokens, "return_end_token": True}
        results = generator.generate_batch(
            rests, static_prompt=static or None, include_prompt_in_result=False, **options
        )
        return [result.sequences_ids[0] for result in results]

    return generate
