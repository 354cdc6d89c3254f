"""The files of an output folder, on any fsspec storage, by names relative to the folder."""

import copy
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any, TypeVar

from fsspec.implementations.local import LocalFileSystem

from pipeline.errors import DamagedOutputError, JobError, RunError, first_line
from pipeline.storage.files import File, full_url, locate
from pipeline.storage.retry import OutageError, retried

Value = TypeVar("Value")
MAX_LISTINGS = 100


@dataclass
class _Link:
    """Where packets are dropped, all the attempts at one request take minutes, and a failing run makes many more."""

    is_down: bool = False  # a request has used up its attempts, so each gets only one until some request succeeds

    def request(self, what: str, call: Callable[[], Value]) -> Value:
        try:
            value = retried(what, call, lambda: self.is_down)
        except OutageError:
            self.is_down = True
            raise
        self.is_down = False
        return value


class Store:
    """Every failure but a missing or an existing file is a `RunError`."""

    def __init__(self, url: str) -> None:
        self.filesystem, path = locate(url)
        self.path = path.rstrip("/") or "/"
        self.is_local = isinstance(self.filesystem, LocalFileSystem)
        self._link = _Link()  # which the stores within this one share

    def __str__(self) -> str:
        return full_url(self.filesystem, self.path)

    def within(self, folder: str) -> "Store":
        inner = copy.copy(self)
        inner.path = self._at(folder) or "/"
        return inner

    def file(self, name: str) -> File:
        return File(self.filesystem, self._at(name))

    def sizes(self, folder: str = "") -> dict[str, int]:
        """The size of each file and folder that `folder` holds now, by name."""

        def look() -> list[dict[str, Any]]:
            self.filesystem.invalidate_cache()
            for _ in range(MAX_LISTINGS):
                try:
                    return list(self.filesystem.ls(self._at(folder), detail=True))
                except NotADirectoryError:
                    return []
                except FileNotFoundError:  # the folder, or a file that went while it was listed
                    if not (self.is_local and os.path.isdir(self._at(folder))):
                        return []
            raise OSError("files in it keep vanishing")

        names = {entry["name"].rstrip("/"): entry.get("size") or 0 for entry in self._do("list", look)}
        return {name.rpartition("/")[2]: size for name, size in sorted(names.items()) if name != self._at(folder)}

    def is_file(self) -> bool:
        return bool(self._do("open", lambda: self.filesystem.isfile(self.path)))

    def find(self, name: str) -> list[str]:
        """The files under a folder, at any depth. If `name` is a file, only that one."""
        paths = self._do("list", lambda: self.filesystem.find(self._at(name)))
        return [path.removeprefix(f"{self.path}/") for path in paths]

    def version(self, name: str) -> str | None:
        return self._do("read from", self.file(name).version)

    def read(self, name: str, num_bytes: int | None = None) -> bytes:
        return bytes(self._do("read from", lambda: self.filesystem.cat_file(self._at(name), end=num_bytes)))

    def read_json(self, name: str) -> Any:
        """None if there is no such file."""
        try:
            return json.loads(self.read(name))
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise damaged(self, name, error) from None

    def put(self, name: str, content: IO[bytes], *, must_be_new: bool = False) -> None:
        """Not atomic: a reader may see half of the file. The folder that it goes in must exist."""

        def write() -> None:
            content.seek(0)
            if must_be_new and not self.is_local:
                self.filesystem.pipe_file(self._at(name), content.read(), mode="create")
                return
            with self.filesystem.open(self._at(name), "xb" if must_be_new else "wb") as file:
                shutil.copyfileobj(content, file, 1 << 20)
                if self.is_local:
                    file.flush()
                    os.fsync(file.fileno())

        self._do("write to", write)

    def promote(self, staged: str, name: str, size: int) -> None:
        """Gives a whole file of `size` bytes its name in one step. Raises `FileNotFoundError` if it is gone."""
        source, target = self._at(staged), self._at(name)

        def rename() -> None:
            os.replace(source, target)
            folder = os.open(os.path.dirname(target), os.O_RDONLY)
            with suppress(OSError):  # not every filesystem can sync a folder
                os.fsync(folder)
            os.close(folder)

        if self.is_local:
            self._do("write to", rename)
            return
        try:
            self._do("write to", lambda: self.filesystem.cp_file(source, target))
            self._do("write to", lambda: self._check_copy(target, size))
        except NotImplementedError:  # such as SFTP, which renames instead
            self._do("write to", lambda: self.filesystem.mv(source, target))
        self.remove(staged)

    @contextmanager
    def creating(self) -> Iterator[None]:
        """Explains why the first write to this folder finds no place to write."""
        try:
            yield
        except FileNotFoundError:
            raise RunError(f"cannot create {self}; check that its bucket exists") from None

    def check_is_writable(self, what: str) -> None:
        """Raises `JobError` for a local folder that can be neither written to nor created. Writes nothing."""
        if not self.is_local:
            return
        nearest = self.path
        while not os.path.lexists(nearest):
            nearest = os.path.dirname(nearest)
        if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):
            raise JobError(f"cannot create {what}: {nearest} is not a folder that you can write to")

    def make_folder(self, name: str) -> None:
        # An object store has no folders, and s3fs would try to create the bucket.
        if not self.filesystem.async_impl:
            self._do("write to", lambda: self.filesystem.makedirs(self._at(name), exist_ok=True))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._do("write to", lambda: self.filesystem.rm_file(self._at(name)))

    def remove_folder(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._do("write to", lambda: self.filesystem.rm(self._at(name), recursive=True))

    def _check_copy(self, path: str, size: int) -> None:
        """Azure copies in the background. Until it is done the target is empty, and the source must stay."""
        self.filesystem.invalidate_cache()
        if self.filesystem.info(path)["size"] != size:
            raise TimeoutError(f"the copy to {path.rpartition('/')[2]} is not whole yet")

    def _at(self, name: str) -> str:
        return f"{self.path}/{name}".rstrip("/")

    def _do(self, verb: str, call: Callable[[], Value]) -> Value:
        try:
            return call() if self.is_local else self._link.request(f"{verb} {self}", call)
        except (FileNotFoundError, FileExistsError):
            raise
        except (OSError, ValueError) as error:
            raise RunError(
                f"cannot {verb} {self}: {first_line(error)}. Check its space and permissions; "
                "the same command then resumes"
            ) from None


def damaged(
    store: Store, name: str, error: BaseException, remedy: str = "set output.overwrite=true to start afresh"
) -> DamagedOutputError:
    return DamagedOutputError(f"{store}/{name} is damaged or missing ({first_line(error)}); restore it, or {remedy}")


def json_bytes(content: Any) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()
