"""Warnings about schemas that rows bring."""

import logging
from collections.abc import Iterable

log = logging.getLogger("shardgen")

MAX_NOTICES = 10  # every row may have a schema of its own


class Notices:
    """Shows each once."""

    def __init__(self) -> None:
        self._shown: set[str] = set()

    def show(self, notices: Iterable[str]) -> None:
        for notice in notices:
            if notice not in self._shown and len(self._shown) < MAX_NOTICES:
                self._shown.add(notice)
                log.warning("%s", notice)
