"""Says which row a row is, wherever it stands in the input. Sampling noise is keyed by this."""

import hashlib
import json
from collections import Counter
from typing import Any

from pipeline.errors import BadRowError, JobError


class RowIdentities:
    """A row is known by its id, or else by the values that the job reads and which copy of them it is."""

    def __init__(self, id_column: str | None) -> None:
        self._id_column = id_column
        self._copies: Counter[bytes] = Counter()

    def identify(self, row: dict[str, Any]) -> bytes:
        """Call once for each row, in input order."""
        if self._id_column is None:
            digest = _digest(_without_nulls(row))
            self._copies[digest] += 1
            return digest + self._copies[digest].to_bytes(8, "little")
        if (value := row[self._id_column]) is None:
            raise BadRowError(f"its id, '{self._id_column}', is null")
        digest = _digest(str(value))  # 7 in JSON and "7" in CSV are one id
        if digest in self._copies:
            raise JobError(
                f"input.id_column: the id {value!r} appears twice in '{self._id_column}'; ids must be unique"
            )
        self._copies[digest] = 1
        return digest


def _digest(value: Any) -> bytes:
    return hashlib.blake2b(json.dumps(value, sort_keys=True, default=_as_text).encode(), digest_size=16).digest()


def _as_text(value: Any) -> str:
    return hashlib.blake2b(value).hexdigest() if isinstance(value, bytes) else str(value)


def _without_nulls(value: Any) -> Any:
    """Arrow pads a struct with the keys of other rows, which must not change this row's identity."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
