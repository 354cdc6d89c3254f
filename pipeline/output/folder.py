"""The files of an output folder. Each appears whole or not at all."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem

from pipeline.errors import JobError, RunError, first_line
from pipeline.files import File, full_url, locate

FORMAT_VERSION = 1
JOB, MANIFEST, SUMMARY, SUCCESS = "_job.json", "_manifest.json", "_summary.json", "_SUCCESS"
PART_NAME = re.compile(r"part-\d{8}\.parquet")
UNFINISHED_NAME = re.compile(r"_.+\.unfinished")
RAY_JOB_FOLDER = "/runtime_resources/working_dir_files/"


class OutputFolder:
    def __init__(self, url: str) -> None:
        self._filesystem, path = locate(url)
        self._path = path.rstrip("/") or "/"
        self._is_local = isinstance(self._filesystem, LocalFileSystem)
        self._part_rows: dict[str, int] = {}

    def __str__(self) -> str:
        return full_url(self._filesystem, self._path)

    def check(self, overwrite: bool, inputs: list[File]) -> None:
        """Refuses a folder that the run could not write, or where it would destroy something."""
        if self._is_local and RAY_JOB_FOLDER in os.path.realpath(self._path) + "/":
            raise JobError(
                f"output.path ({self}) is in the Ray job's temporary working folder, which Ray deletes; "
                "give an absolute path on shared storage, or a URL such as s3://bucket/out"
            )
        if any(self._holds(file) for file in inputs):
            raise JobError(f"output.path ({self}) holds files of the input; give the output a folder of its own")
        try:
            if self._filesystem.isfile(self._path):
                raise JobError(f"output.path ({self}) is a file; name a folder")
            names = self._names()
        except OSError as error:
            raise JobError(f"cannot open output.path ({self}): {first_line(error)}") from None
        if self._is_local:
            self._check_writable()
        if JOB not in names and (foreign := [name for name in names if not name.startswith((".", "_"))]):
            raise JobError(f"output.path ({self}) holds other files, such as {foreign[0]}; name a new or empty folder")
        if not overwrite and any(map(PART_NAME.fullmatch, names)):
            raise JobError(
                f"output.path ({self}) holds the results of an earlier run; "
                "name another folder, or set output.overwrite=true to replace them"
            )

    def begin(self, record: dict[str, Any]) -> None:
        """Removes an earlier run's files, and no others."""
        with self._writing():
            self._filesystem.makedirs(self._path, exist_ok=True)
            names = self._names()
            markers = [name for name in (SUCCESS, SUMMARY, MANIFEST) if name in names]
            for name in [*markers, *filter(PART_NAME.fullmatch, names), *filter(UNFINISHED_NAME.fullmatch, names)]:
                self._filesystem.rm_file(f"{self._path}/{name}")
        self._write_json(JOB, {"format_version": FORMAT_VERSION, **record})

    def write_part(self, index: int, table: pa.Table) -> None:
        name, buffer = f"part-{index:08d}.parquet", pa.BufferOutputStream()
        pq.write_table(table, buffer, compression="zstd")
        self._write(name, buffer.getvalue().to_pybytes())
        self._part_rows[name] = table.num_rows
        parts = [{"name": name, "rows": rows} for name, rows in sorted(self._part_rows.items())]
        self._write_json(MANIFEST, {"parts": parts})

    def finish(self, summary: dict[str, Any], succeeded: bool) -> None:
        self._write_json(SUMMARY, summary)
        if succeeded:
            self._write(SUCCESS, b"")

    def read_table(self) -> pa.Table:
        tables = []
        for part in json.loads(self._filesystem.cat_file(f"{self._path}/{MANIFEST}"))["parts"]:
            with self._filesystem.open(f"{self._path}/{part['name']}", "rb") as file:
                tables.append(pq.ParquetFile(file).read())
        return pa.concat_tables(tables)

    def _holds(self, file: File) -> bool:
        if self._is_local and isinstance(file.filesystem, LocalFileSystem):
            return os.path.realpath(file.path).startswith(os.path.realpath(self._path) + "/")
        return str(file).startswith(f"{self}/")

    def _check_writable(self) -> None:
        nearest = self._path
        while not os.path.lexists(nearest):
            nearest = os.path.dirname(nearest)
        if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK):
            raise JobError(f"cannot create output.path ({self}): {nearest} is not a folder that you can write to")

    def _names(self) -> list[str]:
        self._filesystem.invalidate_cache(self._path)
        if not self._filesystem.exists(self._path):
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in self._filesystem.ls(self._path, detail=False))

    def _write_json(self, name: str, content: dict[str, Any]) -> None:
        self._write(name, (json.dumps(content, indent=2) + "\n").encode())

    def _write(self, name: str, content: bytes) -> None:
        with self._writing():
            if not self._is_local:  # an object store shows an object only once it is whole
                self._filesystem.pipe_file(f"{self._path}/{name}", content)
                return
            unfinished = f"{self._path}/_{name}.unfinished"
            with open(unfinished, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(unfinished, f"{self._path}/{name}")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"cannot write to {self}: {first_line(error)}; check its space and permissions") from None
