"""Lists the files that a folder or a glob stands for. On a local disk, links to folders are followed."""

import errno
import glob
import os
import re
from typing import Any

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from pipeline.errors import JobError


def root_of(pattern: str) -> str:
    """The folder above the first wildcard."""
    return re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]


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
    level = os.path.dirname(pattern.partition("**")[0]) if "**" in pattern else pattern
    while glob.has_magic(level):  # `glob` passes over what it cannot enter
        for path in glob.glob(level):
            _check_reachable(path)
        level = os.path.dirname(level)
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
    """Each folder is listed once, and by its real name if possible, so the link `latest -> monday` repeats no row."""
    pending, seen = list(folders), set()
    files: list[str] = []
    for top in pending:
        for folder, subfolders, names in os.walk(top, onerror=_refuse_folder):
            if (real := os.path.realpath(folder)) in seen:
                subfolders.clear()
                continue
            seen.add(real)
            subfolders[:] = sorted(name for name in subfolders if not _is_skipped(name))
            pending += filter(os.path.islink, (os.path.join(folder, name) for name in subfolders))
            files += (os.path.join(folder, name) for name in names)
    for path in filter(os.path.islink, files):
        _check_reachable(path)
    return files


def _real_first(path: str) -> tuple[bool, int, str]:
    """A sort key that puts paths without links first."""
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    return os.path.realpath(folder) != folder.rstrip("/"), path.count("/"), path


def _is_skipped(name: str) -> bool:
    return name.startswith((".", "_")) or name == "lost+found"


def _check_reachable(path: str) -> None:
    """Rows that are only out of reach must not count as having left the input."""
    if _is_skipped(os.path.basename(path)):
        return
    if not os.path.exists(path):
        raise JobError(
            f"input.path: {path} links to {os.path.realpath(path)}, which is missing; restore it, or remove the link"
        )
    if os.path.isdir(path) and not os.access(path, os.R_OK | os.X_OK):
        _refuse_folder(PermissionError(errno.EACCES, os.strerror(errno.EACCES), path))


def _refuse_folder(error: OSError) -> None:
    raise JobError(f"input.path: cannot read the folder {error.filename}: {error.strerror}; fix that, or move it away")
