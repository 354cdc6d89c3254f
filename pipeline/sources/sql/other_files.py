"""Lets a query read other files than the job's rows, with the input's storage clients and no DuckDB extension."""

import os
import re
from datetime import UTC, datetime
from functools import cache
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import IO, Any

import duckdb
import pyarrow as pa
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from pipeline.errors import JobError, url_without_credentials
from pipeline.sources.discovery import open_input
from pipeline.sources.folders import check_parquet_folders
from pipeline.sources.listing import root_of
from pipeline.sources.sql.statement import Statement
from pipeline.spec.input import InputSpec
from pipeline.storage.files import locate
from pipeline.storage.retry import retried

PARQUET_PATTERN = re.compile(r"\*.*\.parquet$")


def register_other_files(connection: duckdb.DuckDBPyConnection, statement: Statement, key: str) -> None:
    urls = [location for location in statement.locations if "://" in location]
    for filesystem in {type(filesystem): filesystem for filesystem, _ in map(locate, urls)}.values():
        if not isinstance(filesystem, LocalFileSystem):
            filesystem.invalidate_cache()
            connection.register_filesystem(_downloading(filesystem) if "http" in filesystem.protocol else filesystem)
    for path in {name for name in statement.table_names if name.lower().endswith(".xlsx")}:
        connection.register(path, _read_workbooks(path, key))


def check_parquet_patterns(statement: Statement) -> None:
    for filesystem, path in (locate(text) for text in statement.locations if PARQUET_PATTERN.search(text)):
        check_parquet_folders(filesystem, root_of(path), filesystem.glob(path))


def _read_workbooks(path: str, key: str) -> pa.Table:
    """DuckDB would need an extension, and would guess types: an id such as 007 would no longer join."""
    try:
        data = open_input(InputSpec(path=path, format="xlsx", header_line=1, footer_rows=0))
        tables = [rows.table for source in data.sources for rows in data.read(source)]
    except JobError as error:
        cause = re.sub(r"; set input\.sheet .*", "; keep only one", str(error).removeprefix("input.path: "))
        raise JobError(f"{key} cannot read a workbook: {cause}") from None
    return pa.concat_tables([data.schema.empty_table(), *tables])


def _downloading(filesystem: Any) -> Any:
    """DuckDB seeks in a file and asks when it changed. A web server need not allow the first, nor say the second."""
    folder = TemporaryDirectory(prefix="shardgen-query-")

    @cache
    def download(url: str) -> str:
        with NamedTemporaryFile(dir=folder.name, delete=False) as copy:
            retried(f"read {url_without_credentials(url)}", lambda: filesystem.get_file(url, copy.name))
        return copy.name

    class Downloads(AbstractFileSystem):  # type: ignore[misc]
        protocol, cachable = filesystem.protocol, False

        def glob(self, path: str, **options: Any) -> list[str]:
            return [path]  # a question mark begins the URL's query

        def unstrip_protocol(self, name: str) -> str:
            return name

        def size(self, path: str) -> int:
            return os.path.getsize(download(path))

        def modified(self, path: str) -> datetime:
            return datetime.fromtimestamp(os.path.getmtime(download(path)), UTC)

        def open(self, path: str, mode: str = "rb", **options: Any) -> IO[bytes]:
            return open(download(path), "rb")

    return Downloads()
