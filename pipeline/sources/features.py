"""What `datasets` says of columns, such as ClassLabel, Image and Audio. It keeps that in a schema's metadata."""

import json
from typing import Any

import pyarrow as pa

from pipeline.sources.values import python_values

METADATA_KEY = b"huggingface"
Features = dict[str, Any]  # by column, as `datasets` writes them


class ClassLabel(int):
    """A number that knows its column's names. Templates still see the number."""

    names: list[str]

    @property
    def name(self) -> str:
        return self.names[self]


def features_of(schema: pa.Schema) -> Features:
    """The features of the columns whose Arrow type does not say it all."""
    try:
        features = json.loads((schema.metadata or {})[METADATA_KEY])["info"]["features"].items()
    except (LookupError, TypeError, ValueError, AttributeError):
        return {}
    return {name: feature for name, feature in features if name in schema.names and not _is_plain(feature)}


def features_metadata(features: Features) -> dict[bytes, bytes]:
    return {METADATA_KEY: json.dumps({"info": {"features": features}}).encode()} if features else {}


def label_names(schema: pa.Schema, column: str) -> list[str] | None:
    """The names of a ClassLabel column, or of a column of lists of ClassLabels."""
    feature = features_of(schema).get(column)
    feature = feature.get("feature", feature) if isinstance(feature, dict) else None
    return feature.get("names") if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" else None


def labelled_values(table: pa.Table, column: str, names: list[str] | None) -> list[Any]:
    return [labelled(value, names) for value in python_values(table[column])]


def labelled(value: Any, names: list[str] | None) -> Any:
    if names and isinstance(value, list):
        return [labelled(item, names) for item in value]
    if not names or not isinstance(value, int) or value >= len(names):
        return value
    if value < 0:  # how `datasets` marks a row without a label
        return None
    label = ClassLabel(value)
    label.names = names
    return label


def _is_plain(feature: Any) -> bool:
    if isinstance(feature, list):
        return all(map(_is_plain, feature))
    if not isinstance(feature, dict):
        return True
    if not isinstance(kind := feature.get("_type"), str):  # a struct
        return all(map(_is_plain, feature.values()))
    return kind == "Value" or ("feature" in feature and _is_plain(feature["feature"]))
