"""Counts failed rows by cause."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

MAX_CAUSES = 20
MAX_CAUSE_CHARACTERS = 200
NUMBER = re.compile(r"\b\d[\d,]*\b")


@dataclass
class Causes:
    counts: dict[str, int] = field(default_factory=dict)

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    def add(self, kind: str, message: str) -> None:
        """Messages that differ only in their numbers have one cause."""
        self.merge({f"{kind}: {NUMBER.sub('N', message)[:MAX_CAUSE_CHARACTERS]}": 1})

    def merge(self, counts: Mapping[str, int]) -> None:
        for cause, count in counts.items():
            if cause not in self.counts and len(self.counts) >= MAX_CAUSES:
                cause = f"{cause.partition(':')[0]}: other causes"
            self.counts[cause] = self.counts.get(cause, 0) + count

    def commonest_first(self) -> dict[str, int]:
        return dict(sorted(self.counts.items(), key=lambda pair: -pair[1]))
