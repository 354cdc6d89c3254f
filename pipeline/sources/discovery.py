"""Finds what `input.path` names, and opens it."""

import glob
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pyarrow as pa

from pipeline.errors import JobError, first_line, without_credentials
from pipeline.files import File, full_url, locate
from pipeline.sources.columnar import open_arrow, open_parquet
from pipeline.sources.delimited import open_delimited
from pipeline.sources.json_files import open_json, open_text
from pipeline.sources.source import Rows, Source, combine
from pipeline.sources.tables import choose_split, open_hub, open_in_memory
from pipeline.spec.job import InputFormat, InputSpec, refuse_keys

log = logging.getLogger("shardgen")

FORMATS: dict[str, InputFormat] = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
}
HUB_NAME = re.compile(r"(?P<scheme>hf://datasets/)?(?P<name>\w[\w.-]*/\w[\w.-]*(@[^/]+)?)(?(scheme)/?)")


def open_input(spec: InputSpec, data: Any = None) -> tuple[Source, list[File]]:
    """The rows, and the files that they come from."""
    if data is not None:
        refuse_keys("input", spec, "data that is passed in", "path", "format", "subset", "split")
        return combine([open_in_memory(data)], spec.limit), []
    if spec.path is None:
        raise JobError("input.path is required")
    if isinstance(spec.path, str) and (name := _hub_name(spec.path)):
        refuse_keys("input", spec, f"a Hub data set, and there is no file or folder '{spec.path}'", "format")
        return combine([open_hub(name, spec.subset, spec.split)], spec.limit), []

    refuse_keys("input", spec, "files", "subset")
    files = [file for url in ([spec.path] if isinstance(spec.path, str) else spec.path) for file in _find(url, spec)]
    sources: list[Source] = []
    remaining = spec.limit
    for file in dict.fromkeys(files):  # patterns may overlap
        sources.append(source := _open(file, spec, remaining))
        if remaining is not None and (remaining := remaining - (source.num_rows or 0)) <= 0:
            break
    return combine(sources, spec.limit), files


def _hub_name(path: str) -> str | None:
    match = HUB_NAME.fullmatch(path)
    if match is None:
        return None
    looks_local = os.path.exists(path.partition("/")[0]) or File(None, path).extension in FORMATS
    return match["name"] if match["scheme"] or not looks_local else None


def _find(url: str, spec: InputSpec) -> list[File]:
    filesystem, path = locate(url)
    with _reading(without_credentials(url)):
        if filesystem.isfile(f"{path}/dataset_dict.json"):
            splits = json.loads(filesystem.cat_file(f"{path}/dataset_dict.json"))["splits"]
            path = f"{path}/{choose_split(url, splits, spec.split)}"
        else:
            refuse_keys("input", spec, "a path without splits", "split")
        if filesystem.isfile(f"{path}/state.json") and filesystem.isfile(f"{path}/dataset_info.json"):
            state = json.loads(filesystem.cat_file(f"{path}/state.json"))  # from `save_to_disk`
            return [File(filesystem, f"{path}/{entry['filename']}") for entry in state["_data_files"]]
        if filesystem.isfile(path):
            return [File(filesystem, path)]
        if filesystem.isdir(path):
            return _data_files(filesystem, path, filesystem.find(path), spec)
        if glob.has_magic(path):
            root = re.split(r"[*?\[]", path)[0].rpartition("/")[0]
            matches = [
                file
                for match, info in filesystem.glob(path, detail=True).items()
                for file in (filesystem.find(match) if info["type"] == "directory" else [match])
            ]
            if matches:
                return _data_files(filesystem, root, matches, spec)
    raise JobError(f"input.path: there is nothing at {full_url(filesystem, path)}; check the path")


def _data_files(filesystem: Any, root: str, paths: list[str], spec: InputSpec) -> list[File]:
    """Leaves out markers such as `_SUCCESS`, hidden files and, with a warning, other kinds of file."""
    visible = [File(filesystem, path) for path in sorted(paths) if not re.search(r"/[._]", path.removeprefix(root))]
    formats = {file: FORMATS.get(file.extension) for file in visible}
    if spec.format != "auto":
        files = [file for file in visible if formats[file] == spec.format] or visible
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


def _open(file: File, spec: InputSpec, limit: int | None) -> Source:
    with _reading(str(file)):
        match FORMATS.get(file.extension) if spec.format == "auto" else spec.format:
            case "parquet":
                source = open_parquet(file)
            case "arrow":
                source = open_arrow(file)
            case "jsonl" | "json":
                source = open_json(file, limit)
            case "csv":
                source = open_delimited(file, limit)
            case "tsv":
                source = open_delimited(file, limit, "\t")
            case "text":
                source = open_text(file, limit)
            case _:
                formats = ", ".join(dict.fromkeys(FORMATS.values()))
                raise JobError(f"cannot tell the format of {file}; set input.format to one of: {formats}")

    def read() -> Iterator[Rows]:
        with _reading(str(file)):
            yield from source.read()

    return replace(source, read=read)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException, json.JSONDecodeError) as error:
        raise JobError(f"cannot read {name}: {first_line(error)}") from None
