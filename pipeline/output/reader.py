"""Reads an output by its manifest."""

from collections.abc import Iterator

import pyarrow as pa

from pipeline.output.manifest import Manifest
from pipeline.output.store import Store, damaged
from pipeline.resume.stored import read_part


def read_parts(store: Store, columns: list[str] | None = None) -> Iterator[pa.Table]:
    """In input order."""
    for part in Manifest.read(store).parts:
        try:
            yield read_part(store, part.name, columns)
        except (FileNotFoundError, pa.ArrowException) as error:
            raise damaged(store, part.name, error) from None
