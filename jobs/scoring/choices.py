"""Which of a row's choices a reference names: by its text, its letter or its index."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from string import ascii_lowercase
from typing import Any

from pipeline.errors import BadRowError, JobError
from pipeline.sources.combined import Input
from pipeline.sources.features import ClassLabel, label_names, labelled_values


@dataclass(frozen=True)
class Numbering:
    """How one column's references name choices."""

    first_index: int = 0
    is_by_position: bool = False  # also where "A" or "2" is the text of another choice

    @classmethod
    def of(cls, rows: Iterable[tuple[Any, list[str]]], column: str, first_index: int | None) -> "Numbering":
        """From each reference with its choices. Raises `JobError` for one that names none."""
        # One row for each reference and number of choices, which is all that a position depends on.
        unnamed: dict[tuple[str, int], tuple[Any, list[str]]] = {}  # by no choice's text
        has_text = False
        for reference, choices in rows:
            if isinstance(reference, ClassLabel) and cls().choice(reference, choices) is not None:
                continue
            key = as_text(reference).strip(), len(choices)
            is_position = any(cls(first)._position(reference) in range(len(choices)) for first in (0, 1))
            if _with_text(reference, choices) is None:
                unnamed.setdefault(key, (reference, choices))
                if not is_position:
                    break
            elif not is_position:
                has_text = True
        if first_index is None:  # ARC labels some rows A to D, and others 1 to 4
            has_letters = any(_letter(text) is not None for text, _ in unnamed)
            first_index = int(has_letters and not any(text == "0" for text, _ in unnamed))
        numbering = cls(first_index, bool(unnamed) and not has_text)
        for reference, choices in unnamed.values():
            if numbering.choice(reference, choices) is None:
                other = 1 - first_index
                is_off_by_one = cls(other).choice(reference, choices) is not None
                raise JobError(
                    f"'{column}' has the reference {reference!r}, which is not the text, the letter or the index from "
                    f"{first_index} of one of its row's {len(choices)} choices; "
                    + (
                        f"if the references count from {other}, set eval.first_choice_index={other}"
                        if is_off_by_one
                        else "mend it, or make it null to leave the row unscored"
                    )
                )
        return numbering

    def choice(self, reference: Any, choices: list[str]) -> str | None:
        if isinstance(reference, ClassLabel):  # names such as A to D only number a row's choices
            return Numbering().choice(
                reference.name if set(choices) <= set(reference.names) else int(reference), choices
            )
        position, same = self._position(reference), _with_text(reference, choices)
        if position is None or position not in range(len(choices)):
            return same
        return choices[position] if self.is_by_position or same is None else same

    def _position(self, reference: Any) -> int | None:
        text = as_text(reference).strip()
        return int(text) - self.first_index if text.isdecimal() and len(text) < 10 else _letter(text)


def references_in(value: Any, choices: list[str]) -> list[Any]:
    """Of a cell. Test sets mark a hidden answer with -1 or an empty text."""
    values = [item for item in (value if isinstance(value, list) else [value]) if item is not None]
    return [item for item in values if as_text(item).strip() not in ("", "-1", "nan") or _with_text(item, choices)]


def read_columns(data: Input, *names: str) -> Iterator[tuple[Any, ...]]:
    """Of each input row, for checks before the job."""
    for source in data.sources:
        for rows in data.read(source):
            columns = (labelled_values(rows.table, name, label_names(data.schema, name)) for name in names)
            yield from zip(*columns, strict=True)


def choices_in(value: Any, column: str) -> list[str]:
    """A list, or from a CSV file a list as JSON."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list) or not value or not all(isinstance(item, str | int | float) for item in value):
        raise BadRowError(f"'{column}' should be a list of one or more texts")
    return list(map(as_text, value))


def as_text(value: Any) -> str:
    if isinstance(value, ClassLabel):
        return value.name
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _with_text(reference: Any, choices: list[str]) -> str | None:
    """A number is an index, never a choice's text."""
    text = as_text(reference).strip()
    is_text = isinstance(reference, str | bool)
    return next((choice for choice in choices if choice.strip() == text), None) if is_text else None


def _letter(text: str) -> int | None:
    letter = text.strip("().").lower()
    return ascii_lowercase.index(letter) if len(letter) == 1 and letter in ascii_lowercase else None
