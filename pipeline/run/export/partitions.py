"""`export.partition_by`: a folder of Hive-style parquet. Only files with Hive-style names are ever replaced."""

import errno
import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.dataset as ds

from pipeline.errors import JobError, suggestion
from pipeline.output.names import SUCCESS
from pipeline.run.export.formats import ROW_GROUP_ROWS, TEXT_TYPES, batches_of
from pipeline.run.export.record import digest_of
from pipeline.run.export.target import Target
from pipeline.sources.source import Source
from pipeline.spec.output import ExportSpec
from pipeline.storage.store import Store

MAX_PARTITIONS = 10_000
MAX_OPEN_FILES = 200  # within the smallest usual limit of a process
PART = re.compile(r"([^/=]+=[^/]*/)+part-\d+\.parquet")
KEY = re.compile(r"[^\W_][\w -]*")  # readers skip a folder whose name begins with _ or a dot


class PartitionedTarget(Target):
    def __init__(self, spec: ExportSpec) -> None:
        super().__init__(spec)
        self.extension, self._columns = ".parquet", spec.partition_by or []
        self._root = self._folder.within(self._name)
        self._inner_path = "".join(f"/{name}=1" for name in self._columns) + "/part-0.parquet"

    def check_columns(self, schema: pa.Schema) -> None:
        for name in self._columns:
            if name not in schema.names:
                raise JobError(
                    f"export.partition_by: the export has no column '{name}'{suggestion(name, schema.names)}"
                )
            kind = schema.field(name).type
            if not (kind in (*TEXT_TYPES, pa.bool_(), pa.date32()) or pa.types.is_integer(kind)):
                raise JobError(f"export.partition_by: '{name}' holds {kind}; cast it to text in export.query")
            if not KEY.fullmatch(name):
                raise JobError(f"export.partition_by: '{name}' cannot name a folder; rename it in export.query")
        if len(self._columns) == len(schema):
            raise JobError("export.partition_by names every column, which leaves none for the files")

    def check_is_writable(self) -> None:
        if self.file.is_file():
            raise JobError(f"export.path ({self}) is a file, and export.partition_by writes a folder; name another")
        self._root.check_is_writable(f"export.path ({self})")

    def digests(self) -> set[str]:
        return {f"{self._digest_of(self._root.file(name))} {name}" for name in self._parts()}

    @contextmanager
    def written(self, result: Source) -> Iterator[tuple[set[str], Callable[[], None]]]:
        with TemporaryDirectory(prefix="shardgen-export-") as folder:
            _write(result, folder, self._columns)
            files = {path.relative_to(folder).as_posix(): path for path in sorted(Path(folder).rglob("*.parquet"))}
            digests = {}
            for name, path in files.items():
                with path.open("rb") as content:
                    digests[name] = f"{digest_of(content)} {name}"
            yield set(digests.values()), lambda: self._replace_files(files, digests)

    def _replace_files(self, files: dict[str, Path], digests: dict[str, str]) -> None:
        """Each file is replaced whole, and only if it differs. The marker is absent meanwhile."""
        present = self.digests()
        if present != set(digests.values()):
            self._root.remove(SUCCESS)
        for name in self._parts():
            if name not in files:
                self._root.remove(name)
                _remove_empty_folders(self._root, name)
        with self._staging(self._root) as staging:
            for name, path in files.items():
                if digests[name] not in present:
                    self._root.make_folder(name.rpartition("/")[0])
                    with path.open("rb") as content:
                        self.replace(content, self._root, name, staging)
        self._root.put(SUCCESS, io.BytesIO())

    def _parts(self) -> list[str]:
        self.file.filesystem.invalidate_cache()
        names = [name for name in self._root.find("") if not re.search(r"(^|/)[._]", name) and not name.endswith("/")]
        if foreign := [name for name in names if not PART.fullmatch(name)]:
            raise JobError(f"export.path ({self}) holds other files, such as {foreign[0]}; name a new or empty folder")
        return names


def _write(result: Source, folder: str, columns: list[str]) -> None:
    """Raises `ValueError` for what folders cannot hold."""
    types = [column.with_type(pa.string()) if column.type in TEXT_TYPES else column for column in result.schema]
    schema = pa.schema(types, result.schema.metadata)
    seen: set[tuple[object, ...]] = set()

    def batches() -> Iterator[pa.RecordBatch]:
        for rows in batches_of(result):
            table = rows.table.cast(schema)
            keys = table.select(columns).group_by(columns).aggregate([])
            seen.update(zip(*(keys[name].to_pylist() for name in columns), strict=True))
            if len(seen) > MAX_PARTITIONS:
                raise ValueError(f"it has over {MAX_PARTITIONS:,} partitions")
            yield from table.combine_chunks().to_batches()

    try:
        ds.write_dataset(
            pa.RecordBatchReader.from_batches(schema, batches()),
            folder,
            format="parquet",
            file_options=ds.ParquetFileFormat().make_write_options(compression="zstd"),
            partitioning=columns,
            partitioning_flavor="hive",
            use_threads=False,  # so that equal rows give equal files
            max_partitions=MAX_PARTITIONS,
            max_open_files=MAX_OPEN_FILES,
            max_rows_per_group=ROW_GROUP_ROWS,
        )
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            raise ValueError("a value is too long for the name of a folder") from None
        raise
    if len({path.parent for path in Path(folder).rglob("*.parquet")}) != len(seen):
        raise ValueError("two values give one folder's name, as A and a do on some disks")


def _remove_empty_folders(root: Store, name: str) -> None:
    with suppress(OSError):
        while root.is_local and (name := name.rpartition("/")[0]):
            os.rmdir(root.file(name).path)
