"""Lists the files under a folder or a glob. On a local disk, links to folders are followed."""

import glob
import logging
import os
import re
from typing import Any

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

log = logging.getLogger("shardgen")


def files_under(filesystem: Any, folder: str) -> list[str]:
    if not isinstance(filesystem, LocalFileSystem):
        return list(filesystem.find(folder))
    return _walk([folder])


def files_matching(filesystem: Any, pattern: str) -> list[str]:
    """A folder that matches stands for its files."""
    if not glob.has_magic(pattern):
        return []
    if not isinstance(filesystem, LocalFileSystem):
        matches = filesystem.glob(pattern, detail=True).items()
        return [f for path, info in matches for f in (filesystem.find(path) if info["type"] == "directory" else [path])]
    if "**" in pattern:  # Python's own would follow links in circles
        tops = filter(os.path.isdir, glob.glob(os.path.dirname(pattern.partition("**")[0]), include_hidden=True))
        matcher = re.compile(f"{glob_translate(pattern)}|{glob_translate(f'{pattern}/**')}")
        return list(filter(matcher.match, _walk(sorted(tops, key=_real_first))))
    matched = sorted(glob.glob(pattern, include_hidden=True), key=_real_first)
    files = [*(path for path in matched if not os.path.isdir(path)), *_walk(list(filter(os.path.isdir, matched)))]
    by_place: dict[tuple[str, str], str] = {}
    for path in files:
        folder, name = os.path.split(path)
        by_place.setdefault((os.path.realpath(folder), name), path)
    return list(by_place.values())


def _walk(folders: list[str]) -> list[str]:
    """A folder is read once, by its own name if it has one here: `latest -> monday` repeats no row."""
    pending, seen = list(folders), set()
    files: list[str] = []
    for top in pending:
        for folder, subfolders, names in os.walk(top, onerror=_warn):
            if (real := os.path.realpath(folder)) in seen:
                subfolders.clear()
                continue
            seen.add(real)
            subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "_")))
            pending += filter(os.path.islink, (os.path.join(folder, name) for name in subfolders))
            files += (os.path.join(folder, name) for name in names)
    return files


def _real_first(path: str) -> tuple[bool, int, str]:
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    return os.path.realpath(folder) != folder.rstrip("/"), path.count("/"), path


def _warn(error: OSError) -> None:
    log.warning("not reading the folder %s: %s", error.filename, error.strerror)
