"""The benchmark's rows, made from GSM8K and Banking77."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.sources.discovery import open_input
from pipeline.spec.input import InputSpec

Conversation = list[dict[str, str]]


@dataclass(frozen=True)
class Workload:
    name: str
    conversations: list[Conversation]
    max_new_tokens: int


@dataclass(frozen=True)
class Data:
    """Each is a folder with the data set's own files, or a Hub name."""

    gsm8k: str
    banking77: str

    def workload(self, name: str, scale: float = 1) -> Workload:
        make, rows, max_new_tokens = {
            "label": (self.label, 128, 12),
            "solve": (self._solve, 96, 192),
            "long": (self._long, 12, 48),
        }[name]
        return Workload(name, make(max(1, round(rows * scale))), max_new_tokens)

    def label(self, count: int) -> list[Conversation]:
        """A long instruction that all rows share, a short text and a short answer."""
        rows = read_rows(self.banking77, "test")
        intents = dict.fromkeys(row.get("category") or row["label_text"] for row in rows)
        instruction = f"Reply with the intent of the bank customer's message, one of: {', '.join(intents)}"
        opening = {"role": "system", "content": instruction}
        return [[opening, *_ask(row["text"])] for row in random.Random(0).sample(rows, count)]

    def _solve(self, count: int) -> list[Conversation]:
        """Short prompts, and answers of very different lengths."""
        return [_ask(row["question"]) for row in read_rows(self.gsm8k, "test", "main")[:count]]

    def _long(self, count: int) -> list[Conversation]:
        """Prompts of 2 to 13 worked problems, which share nothing."""
        worked = [f"{row['question']}\n{row['answer']}" for row in read_rows(self.gsm8k, "train", "main")]
        conversations, used = [], 0
        for index in range(count):
            size = 2 + index % 12
            if used + size > len(worked):
                raise SystemExit(f"{self.gsm8k} has too few training problems for {count} long rows")
            conversations.append(_ask("\n\n".join([*worked[used : used + size], "Summarise these problems."])))
            used += size
        return conversations


def _ask(text: str) -> Conversation:
    return [{"role": "user", "content": text}]


def read_rows(location: str, split: str, subset: str | None = None) -> list[dict[str, Any]]:
    if Path(location).is_dir():
        spec = InputSpec(path=f"{location}/{split}*")
    else:
        spec = InputSpec(path=location, subset=subset, split=split)
    data = open_input(spec)
    return [row for source in data.sources for batch in data.read(source) for row in batch.table.to_pylist()]
