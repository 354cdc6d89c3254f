"""Workloads of random tokens, at the sizes that a GPU runs. No token ends an answer."""

import random
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from workers.protocol.requests import Decoding


class Workload(NamedTuple):
    num_rows: int
    num_shared_tokens: int
    unshared_tokens: tuple[int, int]  # the fewest and most of a row
    max_new_tokens: int
    temperature: float = 0

    @property
    def decoding(self) -> Decoding:
        top_p = 0.95 if self.temperature else 1
        return Decoding(max_new_tokens=self.max_new_tokens, temperature=self.temperature, top_p=top_p)


VOCABULARY = 128_256  # Llama 3's
PROMPT_VOCABULARY = 49_152
WORKLOADS = {
    "label": Workload(4096, 560, (10, 40), 12),
    "solve": Workload(1024, 24, (30, 100), 160),
    "sample": Workload(1024, 24, (30, 100), 160, temperature=0.8),
    "long": Workload(64, 24, (1000, 3000), 64),
}


def prompts_of(name: str, scale: float = 1, seed: int = 0) -> list[list[int]]:
    workload, draw, tokens = WORKLOADS[name], random.Random(f"{name}{seed}"), range(PROMPT_VOCABULARY)
    stem = draw.choices(tokens, k=workload.num_shared_tokens)
    num_rows = max(int(workload.num_rows * scale), 1)
    return [stem + draw.choices(tokens, k=draw.randint(*workload.unshared_tokens)) for _ in range(num_rows)]


def save_tokenizer(folder: Path, vocabulary_size: int) -> None:
    words = WordLevel({f"w{token}": token for token in range(vocabulary_size)}, "w0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)
