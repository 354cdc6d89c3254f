"""Refuses parquet files that are not the rows of the table or output whose folder they lie in."""

import logging
import posixpath
from collections.abc import Iterable
from typing import Any

from pipeline.errors import JobError
from pipeline.output import names
from pipeline.sources.lakehouse import table_format
from pipeline.storage.files import File

log = logging.getLogger("shardgen")


def check_parquet_folders(filesystem: Any, root: str, paths: Iterable[str]) -> None:
    """`paths` are parquet files that a folder or a pattern under `root` stands for."""
    top, folders, outputs = root.rstrip("/"), set(), set()
    while "=" in (name := posixpath.basename(top)) or name == "data":  # a partition, or where Iceberg keeps them
        top = posixpath.dirname(top)
    for path in paths:
        folder, name = posixpath.split(path)
        if names.PART.fullmatch(name):
            outputs.add(folder)
        while folder not in folders and folder.strip("/") and folder.startswith(top):
            folders.add(folder)
            folder = posixpath.dirname(folder)
    for location in (File(filesystem, folder) for folder in sorted(folders)):
        if kind := table_format(location):
            raise JobError(
                f"{location} is a table ({kind}), whose parquet files also hold rows that were deleted or replaced; "
                f"name that folder itself in input.path, with input.format auto or {kind}"
            )
        is_output = location.path in outputs and any((location / n).is_file() for n in (names.JOB, names.MANIFEST))
        if is_output and (location / names.TRIAL).is_file():
            log.warning("%s is the output of a trial, so it holds only some rows of that job's input", location)
        elif is_output and not (location / names.SUCCESS).is_file():
            raise JobError(
                f"{location} is an unfinished shardgen output: it has no {names.SUCCESS}, so rows may be missing or "
                "repeated. Run its job to the end first, or list the parquet files that you want by name"
            )
