"""Writes the files of one part: its rows, its hidden columns and its keys."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.output import names
from pipeline.output.integrity import digest_of
from pipeline.output.lease import LeasedFolder
from pipeline.output.manifest import HiddenColumns, PartEntry
from pipeline.output.reader import read_part
from pipeline.resume.columns import MAX_CHUNK_BYTES
from pipeline.resume.keys import QUESTION_KEY, Mask, RowKeys, row_starts
from pipeline.resume.stored import AnswerFile
from pipeline.sources.source import take_rows


def write_part(
    folder: LeasedFolder, stored_as: str, entry: PartEntry, table: pa.Table, hidden_table: pa.Table, keys: RowKeys
) -> AnswerFile:
    """`entry` has what the files do not tell, and is completed from them."""
    content, hidden = _parquet_bytes(table), None
    folder.write(names.keys_of(entry.name), keys.tobytes())
    if hidden_table.num_columns:
        name, hidden_content = names.hidden_of(entry.name), _parquet_bytes(hidden_table)
        folder.write(name, hidden_content)
        stamp = folder.store.version(name)
        hidden = HiddenColumns(names=hidden_table.column_names, digest=digest_of(hidden_content), stamp=stamp)
    folder.write(stored_as, content)
    measured = {
        "rows": len(table),
        "bytes": len(content),
        "digest": digest_of(content),
        "keys_digest": digest_of(keys.tobytes()),
        "stamp": folder.store.version(stored_as),
        "hidden": hidden,
        "num_question_keys": len(keys) if keys.dtype == QUESTION_KEY else None,
    }
    return AnswerFile(folder.store, stored_as, keys, entry.model_copy(update=measured), entry.keys_version)


def copy_to_removed(folder: LeasedFolder, name: str, source: AnswerFile, is_copied: Mask) -> AnswerFile:
    """The rows stay as they were written, whatever the job is now."""
    part = source.entry
    rows = np.flatnonzero(is_copied[row_starts(source.keys)] if part.num_question_keys else is_copied)
    table, hidden = take_rows(read_part(source.store, source.name), rows), pa.table({})
    if part.hidden:
        hidden = take_rows(read_part(source.store, names.hidden_of(part.name)), rows)
    entry = part.model_copy(update={"name": name, "checksum": None, "errors": {}, "first_error": None})
    folder.store.make_folder(names.REMOVED)
    return write_part(folder, names.removed(name), entry, table, hidden, source.keys[is_copied])


def _parquet_bytes(table: pa.Table) -> bytes:
    buffer = pa.BufferOutputStream()
    rows_in_group = max(len(table) // (table.nbytes // MAX_CHUNK_BYTES + 1), 1)
    pq.write_table(table, buffer, row_group_size=rows_in_group, compression="zstd", use_dictionary=_texts(table))
    return bytes(buffer.getvalue())


def _texts(table: pa.Table) -> list[str]:
    """Their paths in parquet. A dictionary of token ids or floats is slow to build, and saves nothing."""
    pq.write_metadata(table.schema, buffer := pa.BufferOutputStream())
    leaves = pq.read_metadata(pa.BufferReader(buffer.getvalue())).schema
    return [leaf.path for leaf in leaves if leaf.physical_type == "BYTE_ARRAY"]
