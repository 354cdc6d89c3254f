"""Finds the Arrow type that holds JSON values unchanged. Arrow's own inference rounds some, and refuses others."""

from collections import defaultdict
from itertools import chain
from types import NoneType
from typing import Any

import pyarrow as pa

from pipeline.sources.json_values import JSON, is_json
from pipeline.sources.limits import MAX_FIELDS, MAX_SPARSE_FIELDS

MAX_EXACT_IN_FLOAT = 2**53
MIN_FILLED_FRACTION = 0.1


class ValueType:
    """What has been seen at one place in the rows: in a column, a key of its objects, or the items of its lists."""

    def __init__(self) -> None:
        self.fields: dict[str, ValueType] = defaultdict(ValueType)
        self.num_values = 0
        self._items: ValueType | None = None
        self._classes: set[type] = set()
        self._smallest = self._largest = 0  # of the integers

    def add(self, values: list[Any]) -> None:
        """Takes many at once, which keeps the loops in C."""
        classes = set(map(type, values))
        self._classes |= classes - {NoneType}
        self.num_values += len(values) - (values.count(None) if NoneType in classes else 0)

        def of_class(wanted: type) -> list[Any]:
            return values if len(classes) == 1 else [value for value in values if type(value) is wanted]

        if int in classes:
            integers = of_class(int)
            self._smallest, self._largest = min(self._smallest, min(integers)), max(self._largest, max(integers))
        if list in classes:
            self._items = self._items or ValueType()
            self._items.add(list(chain.from_iterable(of_class(list))))
        if dict in classes and len(self.fields) <= MAX_FIELDS:
            by_key = defaultdict(list)
            for mapping in of_class(dict):
                for key, value in mapping.items():
                    by_key[key].append(value)
            for key, key_values in by_key.items():
                self.fields[key].add(key_values)

    @property
    def has_too_many_keys(self) -> bool:
        """Arrow gives every row a slot for every key, so keys that few rows share cost rows times keys."""
        num_keys = len(self.fields)
        num_filled = sum(field.num_values for field in self.fields.values())
        is_sparse = num_filled < MIN_FILLED_FRACTION * num_keys * self.num_values
        return num_keys > (MAX_SPARSE_FIELDS if is_sparse else MAX_FIELDS)

    def arrow_type(self) -> pa.DataType:
        """JSON, if there is none for some part of the values."""
        if self._classes == {int, float}:
            return pa.float64() if max(self._largest, -self._smallest) <= MAX_EXACT_IN_FLOAT else JSON
        if self._classes == {int}:
            return pa.int64() if self._smallest >= -(2**63) and self._largest < 2**63 else JSON
        if self._classes == {list} and self._items:
            item_type = self._items.arrow_type()
            return JSON if is_json(item_type) else pa.list_(item_type)
        if self._classes == {dict} and not self.has_too_many_keys:
            types = {key: field.arrow_type() for key, field in self.fields.items()}
            return JSON if any(map(is_json, types.values())) else pa.struct(types)
        return _SCALARS.get(tuple(self._classes), JSON)


_SCALARS: dict[tuple[type, ...], pa.DataType] = {
    (): pa.null(),
    (bool,): pa.bool_(),
    (float,): pa.float64(),
    (str,): pa.string(),
}
