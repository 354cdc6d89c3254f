"""Whether a folder's parquet files are exactly the parts that were written."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from pipeline.errors import DamagedOutputError
from pipeline.output.manifest import PartEntry
from pipeline.output.names import PART, hidden_of
from pipeline.storage.store import Store

PARALLEL_READS = 16
PARQUET_MAGIC = b"PAR1"


def digest_of(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def whole_parts(store: Store, parts: dict[str, PartEntry]) -> dict[str, PartEntry]:
    """The parts that are as they were written, by file name, with fresh stamps. Reads only those with a new stamp."""
    with ThreadPoolExecutor(PARALLEL_READS) as threads:
        checked = threads.map(partial(_if_whole, store), parts, parts.values())
        return {name: part for name, part in zip(parts, checked, strict=True) if part}


def with_hidden_checked(store: Store, part: PartEntry) -> PartEntry | None:
    """The part with a fresh stamp for its hidden columns, or None if they are not as they were written."""
    if part.hidden is None:
        return part
    try:
        stamp = store.version(hidden_of(part.name))
        if stamp and stamp == part.hidden.stamp:
            return part
        if digest_of(store.read(hidden_of(part.name))) != part.hidden.digest:
            return None
    except FileNotFoundError:
        return None
    return part.model_copy(update={"hidden": part.hidden.model_copy(update={"stamp": stamp})})


def refuse_stray_parquet(store: Store) -> None:
    """A reader of the folder would take such a file's rows for output. It is the user's, so it is not removed."""
    for name in store.sizes():
        if PART.fullmatch(name) or name.startswith((".", "_")):
            continue
        for found in store.find(name):
            is_hidden = re.search(r"/[._]", found)
            if not is_hidden and (".parquet" in found or (found == name and _starts_as_parquet(store, name))):
                raise stray_parquet(store, found)


def stray_parquet(store: Store, name: str) -> DamagedOutputError:
    return DamagedOutputError(
        f"{store}/{name} is not one of the output's parts, but readers would add its rows to them; "
        "move it out of the folder, or start its name with _"
    )


def _if_whole(store: Store, name: str, part: PartEntry) -> PartEntry | None:
    try:
        stamp = store.version(name)
        if stamp and stamp == part.stamp:
            return part
        content = store.read(name)
    except FileNotFoundError:
        return None
    digest = digest_of(content)
    is_whole = digest == part.digest if part.digest else len(content) == part.bytes and _decodes(content, part.rows)
    return part.model_copy(update={"stamp": stamp, "digest": digest}) if is_whole else None


def _decodes(content: bytes, num_rows: int) -> bool:
    """For a part of format 1, which may have no digest."""
    try:
        return bool(pq.ParquetFile(pa.BufferReader(content)).read().num_rows == num_rows)
    except (OSError, pa.ArrowException):
        return False


def _starts_as_parquet(store: Store, name: str) -> bool:
    try:
        return store.read(name, len(PARQUET_MAGIC)) == PARQUET_MAGIC
    except FileNotFoundError:
        return False
