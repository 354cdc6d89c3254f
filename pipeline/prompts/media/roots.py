"""`prompt.media_roots`: the folders and URL prefixes in which a row may name a file."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any
from urllib.parse import unquote

import fsspec

from pipeline.errors import JobError, url_without_credentials
from pipeline.storage.files import File, locate

URL = re.compile(r"(?!file://|local://)([\w+.-]+://[^/?#]*)(.*)", re.DOTALL)  # the origin, and the rest
ARCHIVE = ("zip://", "tar://")  # as in zip://a.png::photos.zip, which `datasets` writes
WEB = ("http://", "https://")


class OutsideRootsError(JobError):
    def __init__(self, location: str, problem: str = "there is no such file within prompt.media_roots") -> None:
        """The words are the same whether or not the file exists."""
        folder = url_without_credentials(_folder_of(_resolved(location)))
        super().__init__(f"{problem}; to let rows name files in {folder}, add that to prompt.media_roots")


class MediaRoots:
    def __init__(self, given: list[str] | None, paths: Iterable[str] = (), files: Iterable[File] = ()) -> None:
        """If none are `given`: the working folder, the input's `paths`, and the folders of its `files`."""
        if given is None:
            given = [".", *paths, *{_folder_of(file.filesystem.unstrip_protocol(file.path)) for file in files}]
        roots = (root.rpartition("::")[2] for root in given)
        self._roots = {_resolved(root).rstrip("/") for root in roots}

    def locate(self, reference: str, beside: Sequence[File]) -> File:
        """A relative path is tried from the folder of the row's own file, and then from the working folder.

        `beside` has several files if the row may come from any of their folders.
        """
        if not beside or not is_relative(reference):
            return self._file(reference)
        own, refusal = [], None
        for input_file in beside:
            try:
                own.append(self._file_beside(reference, input_file))
            except OutsideRootsError as error:
                refusal = error
        try:
            working = [file for file in [self._file(reference)] if _exists(file)]
        except OutsideRootsError as error:
            working, refusal = [], refusal or error
        if len(own) == 1 and not working and not refusal:
            return own[0]  # which spares a request
        matches = list(islice(filter(_exists, own), 2))
        if len(matches) > 1:
            raise JobError(
                f"both {matches[0]} and {matches[1]} exist, and a query's row does not say which file it came from; "
                "make the path whole in input.query"
            )
        if not matches and not working and refusal:
            raise refusal
        return [*matches, *working, *own][0]

    def _file_beside(self, reference: str, beside: File) -> File:
        path = f"{beside.path.rpartition('/')[0]}/{reference}"
        url = beside.filesystem.unstrip_protocol(path)
        if not self._holds(url):
            raise OutsideRootsError(url)
        return File(self._web if url.startswith(WEB) else beside.filesystem, path)

    def _file(self, reference: str) -> File:
        """Checked before fsspec sees it, since some filesystems connect as soon as they are made."""
        *archives, location = reference.split("::") if reference.startswith(ARCHIVE) else [reference]
        is_web = location.lower().startswith(WEB)
        if not all(link.startswith(ARCHIVE) for link in archives) or (
            ("::" in location and not is_web) or (archives and is_web)
        ):
            raise JobError("a row may chain URLs only to name a file in a zip or tar archive, and not over HTTP")
        if not self._holds(location):
            raise OutsideRootsError(location)
        return File(self._web, location) if is_web else File(*locate(reference))

    def _holds(self, location: str) -> bool:
        """A web server resolves `..` and an object store does not, so a URL must be inside either way."""
        forms = [_resolved(location), *([_as_written(location)] if URL.match(location) else [])]
        return all(not self._roots.isdisjoint(_prefixes(form)) for form in forms)

    @cached_property
    def _web(self) -> Any:
        async def check(request: Any, send: Any) -> Any:
            """aiohttp calls it before each request, also one that follows a redirect."""
            if not self._holds(url := str(request.url)):
                raise OutsideRootsError(url, "it redirects to a URL outside prompt.media_roots")
            return await send(request)

        return fsspec.filesystem("http", client_kwargs={"middlewares": (check,)}, skip_instance_cache=True)


def is_relative(reference: str) -> bool:
    return "://" not in reference and not reference.startswith(("/", "~"))


def _exists(file: File) -> bool:
    return bool(file.filesystem.exists(file.path))


def _resolved(location: str) -> str:
    """Without symbolic links and `..`."""
    if not (url := URL.match(location)):
        return os.path.realpath(locate(location)[1])
    origin, _, path = _as_written(location).partition("://")
    host, slash, path = path.replace("\\", "/").partition("/") if url[2] else (path, "", "")
    return f"{origin}://{host}{posixpath.normpath('/' + path.lstrip('/')) if slash else ''}"


def _as_written(location: str) -> str:
    """With a URL's escapes decoded. A web address loses its credentials and its query, and its host's case."""
    url = URL.match(location)
    assert url
    origin, path = url.groups()
    if origin.lower().startswith(WEB):
        origin, path = re.sub(r"(?<=://).*@", "", origin.lower()), re.split("[?#]", path)[0]
    return origin + unquote(path)


def _folder_of(location: str) -> str:
    folder = location.partition("?")[0].rpartition("/")[0] if URL.match(location) else os.path.dirname(location)
    return location if folder.endswith(":/") else folder


def _prefixes(location: str) -> Iterator[str]:
    """Whole names only, so that /data does not hold /database. `https:` is one, and holds every such URL."""
    yield location
    yield from (location[: slash.start()] for slash in re.finditer("/", location))
