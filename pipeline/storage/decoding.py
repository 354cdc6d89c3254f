"""Which codec a text file is in, and where it is not."""

import io
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import IO

from pipeline.errors import JobError

log = logging.getLogger("shardgen")

OpenBytes = Callable[[], AbstractContextManager[IO[bytes]]]


def encoding_of(open_bytes: OpenBytes, name: object) -> str:
    """Codecs are tried in a fixed order: detectors that go by statistics take some valid UTF-8 for UTF-16."""
    with open_bytes() as raw:
        unicode_form = json.detect_encoding(raw.read(4))  # by its byte-order mark or zero bytes, so for any text
    if unicode_form != "utf-8" or not (sample := next(_lines_beyond_ascii(open_bytes), None)):
        return unicode_form
    from bs4 import UnicodeDammit

    if UnicodeDammit(sample, known_definite_encodings=["utf-8", "cp1252"]).original_encoding != "cp1252":
        return "utf-8"
    # Windows-1252 gives nearly any byte a meaning, so it would garble UTF-8 text without an error.
    if any(not line.decode(errors="ignore").isascii() for line in _lines_beyond_ascii(open_bytes)):
        raise undecodable(open_bytes, name, "utf-8")
    log.warning("%s is not UTF-8, so it is read as Windows-1252; if that is wrong, set input.encoding", name)
    return "cp1252"


def undecodable(open_bytes: OpenBytes, name: object, encoding: str) -> JobError:
    """Python decodes in blocks, and so does not say which line is at fault."""
    with open_bytes() as first, open_bytes() as second:
        marked = io.TextIOWrapper(first, encoding, errors="replace")
        dropped = io.TextIOWrapper(second, encoding, errors="ignore")
        try:
            number = next((number for number, line in enumerate(marked, 1) if line != dropped.readline()), 1)
        except UnicodeError:  # UTF-16 without its byte-order mark
            number = 1
    return JobError(
        f"{name}, line {number}: a byte is not valid {encoding}. Mend that line and save the file as UTF-8, "
        "or set input.encoding to the codec of a data file"
    )


def _lines_beyond_ascii(open_bytes: OpenBytes) -> Iterator[bytes]:
    with open_bytes() as raw:
        lines = io.TextIOWrapper(raw, "latin-1")  # a character for each byte, and any kind of line end
        yield from (line.encode("latin-1") for line in lines if not line.isascii())
