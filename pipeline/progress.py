"""Progress on stderr: a bar on a terminal, plain lines in a log."""

import logging
import sys
import time
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

log = logging.getLogger("shardgen")

LINE_SECONDS = 10


class ProgressDisplay:
    def __init__(self, total_rows: int | None) -> None:
        self._total = total_rows
        self._started = self._last_line = time.monotonic()
        self._text = ""
        # Redrawn from `update` only: a refresh thread would take time from actors on this machine.
        self._bar = Progress(
            BarColumn(bar_width=20), TextColumn("{task.description}"), console=Console(stderr=True), auto_refresh=False
        )
        self._task = self._bar.add_task("", total=total_rows)
        self._on_terminal = sys.stderr.isatty()

    def __enter__(self) -> Self:
        if self._on_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._on_terminal:
            self._bar.stop()
        elif self._text:
            log.info("%s", self._text)

    def update(self, rows: int, rows_failed: int, generated_tokens: int) -> None:
        now = time.monotonic()
        self._text = describe(rows, rows_failed, self._total, generated_tokens, now - self._started)
        is_due = now - self._last_line >= (0.2 if self._on_terminal else LINE_SECONDS)
        if self._on_terminal:
            self._bar.update(self._task, completed=rows, description=self._text, refresh=is_due)
        elif is_due:
            log.info("%s", self._text)
        if is_due:
            self._last_line = now


def describe(rows: int, rows_failed: int, total: int | None, generated_tokens: int, seconds: float) -> str:
    parts = [f"{rows:,}/{total:,} rows" if total is not None else f"{rows:,} rows"]
    if rows_failed:
        parts.append(f"{rows_failed:,} failed")
    parts.append(f"{generated_tokens / max(seconds, 1e-9):,.0f} tokens/s")
    # Failed rows take no time, so they say nothing about the rate.
    if total is not None and (answered := rows - rows_failed):
        parts.append(f"{timedelta(seconds=round(seconds * max(total - rows, 0) / answered))} left")
    return ", ".join(parts)
