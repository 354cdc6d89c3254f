"""Delta and Iceberg tables, read by their own libraries. Their folders also hold rows that were deleted or replaced."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from pipeline.errors import JobError, RunError, first_line, require_extra
from pipeline.sources.source import BATCH_ROWS, Rows, spool
from pipeline.storage.files import File, locate

TableFormat = Literal["delta", "iceberg"]
ICEBERG_METADATA = re.compile(r"/(v|(?=\d{5,}-))(?P<version>\d+)(-[\w-]+)?(\.gz)?\.metadata\.json$")


class DataFile(NamedTuple):
    """The rows that a table has in one of its files, which is not opened until they are counted or read."""

    schema: pa.Schema
    version: str | None  # equal only if the rows are
    count_rows: Callable[[], int]
    batches: Callable[[], Iterator[pa.RecordBatch]]


def table_format(folder: File) -> TableFormat | None:
    if (folder / "_delta_log").is_folder():
        return "delta"
    return "iceberg" if _iceberg_versions(folder) else None


def open_table(location: File, kind: TableFormat) -> dict[File, DataFile]:
    """The current version's files, in name order."""
    require_extra(kind, f"{kind.title()} tables, such as {location},", "deltalake" if kind == "delta" else "pyiceberg")
    with reading_table(location):
        files = _open_delta(location) if kind == "delta" else _open_iceberg(location)
    return dict(sorted(files.items(), key=lambda item: item[0].path))


def read_data_file(file: File, data: DataFile) -> Iterator[Rows]:
    with reading_table(file):
        for batch in data.batches():
            yield Rows(pa.table(batch).cast(data.schema))


@contextmanager
def reading_table(file: File) -> Iterator[None]:
    try:
        yield
    except (JobError, RunError):
        raise
    except Exception as error:  # neither library has a common base for its errors
        is_outage = not file.is_local and isinstance(error, OSError) and not isinstance(error, FileNotFoundError)
        raise (RunError if is_outage else JobError)(f"cannot read {file}: {first_line(error)}") from None


def _open_delta(folder: File) -> dict[File, DataFile]:
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaProtocolError
    from pyarrow import dataset, fs

    table = DeltaTable(str(folder))
    schema = pa.schema(table.schema().to_arrow())
    try:
        files = table.to_pyarrow_dataset(
            filesystem=fs.SubTreeFileSystem(folder.path, fs.LocalFileSystem()) if folder.is_local else None
        )
    except DeltaProtocolError:
        # Only a scan of the whole table applies deletion vectors and column mapping. Its order varies, so it runs once.
        scan = pa.RecordBatchReader.from_stream(table.scan())
        num_rows, batches = spool(scan, scan.schema)
        return {folder / "_delta_log": DataFile(schema, None, lambda: num_rows, batches)}
    options = {
        "batch_size": BATCH_ROWS,
        "batch_readahead": 1,
        "fragment_scan_options": dataset.ParquetFragmentScanOptions(pre_buffer=False),
    }
    version = f"{table.metadata().id} {table.schema().to_json()}"  # a data file never changes
    return {
        folder / file.path: DataFile(schema, version, file.count_rows, partial(file.to_batches, schema, **options))
        for file in files.get_fragments()
    } or _no_rows(folder / "_delta_log", schema)


def _open_iceberg(location: File) -> dict[File, DataFile]:
    from pyiceberg.expressions import AlwaysTrue
    from pyiceberg.io.pyarrow import ArrowScan, schema_to_pyarrow
    from pyiceberg.table import StaticTable

    metadata = location if location.is_file() else _current_iceberg_metadata(location)
    table = StaticTable.from_metadata(str(metadata))
    schema = schema_to_pyarrow(table.schema(), include_field_ids=False)
    scan = ArrowScan(table.metadata, table.io, table.schema(), AlwaysTrue())

    def data_file(task: Any) -> DataFile:
        batches = partial(scan.to_record_batches, [task])
        deletes = sorted(file.file_path for file in task.delete_files)
        version = repr((str(table.metadata.table_uuid), table.schema().model_dump_json(), deletes))
        return DataFile(
            schema, version, lambda: sum(map(len, batches())) if deletes else task.file.record_count, batches
        )

    files = {File(*locate(task.file.file_path)): data_file(task) for task in table.scan().plan_files()}
    return files or _no_rows(metadata, schema)


def _no_rows(file: File, schema: pa.Schema) -> dict[File, DataFile]:
    return {file: DataFile(schema, None, lambda: 0, lambda: iter(()))}


def _iceberg_versions(folder: File) -> list[tuple[int, str]]:
    """The metadata files, oldest first."""
    metadata = folder / "metadata"
    if not metadata.is_folder():
        return []
    paths = metadata.ask(lambda: folder.filesystem.ls(metadata.path, detail=False))
    return sorted((int(match["version"]), path) for path in paths if (match := ICEBERG_METADATA.search(path)))


def _current_iceberg_metadata(folder: File) -> File:
    """Only a catalog knows for certain. A failed commit, or a table that was dropped, leaves its files behind."""
    versions = _iceberg_versions(folder)
    numbers = [number for number, _ in versions]
    has_gap = len(set(numbers)) <= numbers[-1] - numbers[0]
    if has_gap or numbers.count(numbers[0]) > 1 or numbers.count(numbers[-1]) > 1:
        raise JobError(
            f"{folder} has conflicting metadata files, so its current version is in doubt; "
            "set input.path to the .metadata.json file that the table's catalog names"
        )
    return File(folder.filesystem, versions[-1][1])
