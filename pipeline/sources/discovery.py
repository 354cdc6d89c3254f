"""Finds what `input.path` names, and opens it.

A folder named `day=2026-01-31` is a Hive partition, and gives its files' rows that column, as text.
"""

import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import xxhash

from pipeline.errors import JobError, RunError, without_credentials
from pipeline.sources.combined import Input, first_rows
from pipeline.sources.folders import check_parquet_folders
from pipeline.sources.lakehouse import (
    ICEBERG_METADATA,
    DataFile,
    open_table,
    read_data_file,
    reading_table,
    table_format,
)
from pipeline.sources.listing import files_matching, files_under, root_of
from pipeline.sources.opening import FORMATS, READING_KEYS, format_of, open_file, reading
from pipeline.sources.source import Rows, Source, schema_from_text
from pipeline.sources.tables import choose_split, index_metadata, open_hub, open_in_memory
from pipeline.spec.input import InputSpec
from pipeline.spec.section import refuse_keys
from pipeline.storage.files import File, full_url, locate

log = logging.getLogger("shardgen")

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
READER_VERSION = 3  # raise it when a file would give other rows, so that unchanged files are read once more
LINE_FORMATS = ("csv", "tsv", "jsonl", "text", "openai-batch")
HIDDEN = re.compile(r"/([._]|~\$)")  # the last is Excel's lock on an open workbook
HUB_NAME = re.compile(r"(?P<scheme>hf://datasets/)?(?P<name>\w[\w.-]*/\w[\w.-]*(@[^/]+)?)(?(scheme)/?)")

Partition = dict[str, str | None]
FileChoice = Callable[[list[File]], list[File]]


class KnownFile(NamedTuple):
    """What an earlier run found in a file."""

    stamp: str | None
    columns: str
    num_rows: int


def open_input(
    spec: InputSpec,
    data: Any = None,
    known: Mapping[str, KnownFile] | None = None,
    keeps_index: bool = False,
    choose: FileChoice = list,
) -> Input:
    """A file that has not changed since `known` was recorded is not opened until its rows are wanted.

    A frame's default index becomes a column under a sample, a shard or a query, and with `keeps_index`.
    Without a query, only the files that `choose` returns are opened.
    """
    if spec.query is None:
        return _open_rows(spec, data, known, keeps_index or bool(spec.sample or spec.shard), choose)
    from pipeline.sources.sql.query import Query, run_query  # prompt workers need not load DuckDB

    rows = _open_rows(spec.model_copy(update={"limit": None}), data, known, keeps_index=True)
    if not rows.schema.names:  # an empty file
        return replace(rows, limit=spec.limit)
    result = run_query(Query.of_input(spec), rows, spec.limit)
    return replace(_of_one(result, spec), files=rows.files)


def _open_rows(
    spec: InputSpec, data: Any, known: Mapping[str, KnownFile] | None, keeps_index: bool, choose: FileChoice = list
) -> Input:
    if data is not None:
        refuse_keys("input", spec, "data that is passed in", "path", "format", "subset", "split", *READING_KEYS)
        return _of_one(open_in_memory(data, keeps_index=keeps_index), spec)
    if spec.path is None:
        raise JobError("input.path is required")
    if isinstance(spec.path, str) and (name := _hub_name(spec.path)):
        what = f"a Hub data set, and there is no file or folder '{spec.path}'"
        refuse_keys("input", spec, what, "format", *READING_KEYS)
        return _of_one(open_hub(name, spec.subset, spec.split), spec)

    refuse_keys("input", spec, "files", "subset")
    files: dict[File, Partition | DataFile] = {}  # patterns may overlap
    for url in [spec.path] if isinstance(spec.path, str) else spec.path:
        filesystem, path = locate(url)
        filesystem.invalidate_cache()
        with reading(without_credentials(url)):
            files |= File(filesystem, path).ask(partial(_find, url, spec))
    sources: list[Source] = []
    remaining = spec.limit
    for file in choose(list(files)):
        found, earlier = files[file], (known or {}).get(str(file))
        if isinstance(found, DataFile):
            source = _open_data_file(file, found, earlier)
        else:
            source = _open(file, found, spec, remaining, earlier)
        sources.append(source := first_rows(source, remaining))
        if remaining is not None and (remaining := remaining - (source.num_rows or 0)) <= 0:
            break
    return Input.of(sources, spec.limit, list(files))


def _of_one(source: Source, spec: InputSpec) -> Input:
    data = Input.of([first_rows(source, spec.limit)], spec.limit)
    if index := index_metadata(source.schema):
        return replace(data, schema=data.schema.with_metadata((data.schema.metadata or {}) | index))
    return data


def _open_data_file(file: File, data: DataFile, earlier: KnownFile | None) -> Source:
    stamp = _stamp(data.version, READER_VERSION)
    with reading_table(file):
        num_rows = earlier.num_rows if stamp and earlier and earlier.stamp == stamp else data.count_rows()
    return Source(str(file), data.schema, num_rows, partial(read_data_file, file, data), stamp)


def _stamp(version: str | None, settings: object) -> str | None:
    return version and xxhash.xxh3_128_hexdigest(repr((version, settings)).encode())


def _open(file: File, partition: Partition, spec: InputSpec, limit: int | None, earlier: KnownFile | None) -> Source:
    with reading(str(file)):
        version = file.version()
    stamp = _stamp(version, (READER_VERSION, partition, spec.format, [getattr(spec, key) for key in READING_KEYS]))

    def open_now(limit: int | None) -> Source:
        return _with_partition(open_file(file, spec, limit), partition)

    # If a file ends with a line break, its stamp is followed by a space and its size.
    earlier_stamp, _, earlier_size = ((earlier and earlier.stamp) or "").partition(" ")
    if earlier and stamp == earlier_stamp:
        stamp = earlier.stamp
        source = Source(str(file), schema_from_text(earlier.columns), earlier.num_rows, lambda: open_now(None).read())
    else:
        if size := _size_of_whole_lines(file, spec, int(earlier_size or 0)):
            stamp = f"{stamp} {size}"
        source = open_now(limit)
    return replace(source, read=partial(_read_unchanged, source, file, version), stamp=stamp)


def _size_of_whole_lines(file: File, spec: InputSpec, earlier_size: int) -> int | None:
    """The size of a local text file that ends with a line break. Raises if it did, and has since been cut short."""
    if not file.is_local or file.compression or format_of(file, spec) not in LINE_FORMATS:
        return None
    with reading(str(file)), file.open_bytes() as raw:
        raw.seek(max((size := raw.seek(0, os.SEEK_END)) - 4, 0))
        if raw.read().rstrip(b"\0").endswith((b"\n", b"\r")):  # UTF-16 and UTF-32 pad it with zeros
            return size
    if 0 < size < earlier_size:
        raise JobError(
            f"{file} has shrunk since the last run and ends in mid-line, as a half-copied file does; "
            "run again once it is whole. If it is whole, end its last line with a line break"
        )
    return None


def _read_unchanged(source: Source, file: File, version: str | None) -> Iterator[Rows]:
    """A file that is being written ends in half a line, which is no fault of the job's."""

    def check() -> None:
        try:
            is_same = file.version() == version
        except FileNotFoundError:
            is_same = False
        if not is_same:
            raise RunError(f"{file} changed while the job ran; run the same command again") from None

    try:
        for rows in source.read():
            if rows.faults:
                check()
            yield rows
    except JobError:
        check()
        raise


def _hub_name(path: str) -> str | None:
    match = HUB_NAME.fullmatch(path)
    if match is None:
        return None
    looks_local = os.path.exists(path.partition("/")[0]) or File(None, path).extension in FORMATS
    return match["name"] if match["scheme"] or not looks_local else None


def _find(url: str, spec: InputSpec) -> Mapping[File, Partition | DataFile]:
    filesystem, path = locate(url)
    if "?" not in url and File(filesystem, f"{path}/dataset_dict.json").is_file():
        splits = json.loads(filesystem.cat_file(f"{path}/dataset_dict.json"))["splits"]
        path = f"{path}/{choose_split(url, splits, spec.split)}"
    else:
        refuse_keys("input", spec, "a path without splits", "split")
    location = File(filesystem, path)
    is_file = location.is_file()
    kind = ("iceberg" if ICEBERG_METADATA.search(path) else None) if is_file else table_format(location)
    if kind and spec.format in ("auto", kind):
        refuse_keys("input", spec, f"{kind.title()} tables", *READING_KEYS)
        return open_table(location, kind)
    if spec.format in ("delta", "iceberg"):
        raise JobError(f"input.format is {spec.format}, but there is no such table at {location}; name its folder")
    if is_file:
        return {location: {}}
    if (location / "state.json").is_file() and (location / "dataset_info.json").is_file():
        state = json.loads(filesystem.cat_file(f"{path}/state.json"))  # from `save_to_disk`
        return {File(filesystem, f"{path}/{entry['filename']}"): {} for entry in state["_data_files"]}
    if location.is_folder():
        root, matches = path, files_under(filesystem, path)
    else:
        root = root_of(path)
        matches = files_matching(filesystem, path)
        if not matches:
            raise JobError(f"input.path: there is nothing at {full_url(filesystem, path)}; check the path")
    parquet = (match for match in matches if FORMATS.get(File(filesystem, match).extension) == "parquet")
    check_parquet_folders(filesystem, root, (match for match in parquet if not HIDDEN.search(match.removeprefix(root))))
    return {file: _partition_of(file.path, root) for file in _data_files(filesystem, root, matches, spec)}


def _data_files(filesystem: Any, root: str, paths: list[str], spec: InputSpec) -> list[File]:
    """Leaves out markers such as `_SUCCESS`, hidden files and, with a warning, other kinds of file."""
    visible = [File(filesystem, path) for path in sorted(paths) if not HIDDEN.search(path.removeprefix(root))]
    formats = {file: FORMATS.get(file.extension) for file in visible}
    if spec.format != "auto":
        files = [file for file in visible if formats[file] == spec.format.replace("openai-batch", "jsonl")] or visible
    else:
        files = [file for file in visible if formats[file]]
        if len(kinds := {str(formats[file]) for file in files}) > 1:
            raise JobError(
                f"input.path has files of several formats ({', '.join(sorted(kinds))}) under "
                f"{full_url(filesystem, root)}; set input.format, or list the files"
            )
    if not files:
        raise JobError(
            f"input.path has no data files under {full_url(filesystem, root)}; check it, or set input.format"
        )
    if others := sorted(map(str, set(visible) - set(files))):
        log.warning("not reading %d files of other formats, such as %s", len(others), others[0])
    return files


def _partition_of(path: str, root: str) -> Partition:
    """Only the folders below `root` count."""
    folders = (folder.partition("=") for folder in path.removeprefix(root).split("/")[:-1])
    return {
        unquote(key): None if text == HIVE_NULL else unquote(text) for key, equals, text in folders if key and equals
    }


def _with_partition(source: Source, partition: Partition) -> Source:
    added = {name: value for name, value in partition.items() if name not in source.schema.names}
    if not added:
        return source
    schema = pa.schema([*source.schema, *((name, pa.string()) for name in added)], source.schema.metadata)

    def read() -> Iterator[Rows]:
        for rows in source.read():
            table = rows.table
            for name, value in added.items():
                table = table.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(rows)))
            records = [row | added for row in rows.written] if isinstance(rows.written, list) else None
            yield Rows(table, rows.faults, records)

    return replace(source, schema=schema, read=read)
