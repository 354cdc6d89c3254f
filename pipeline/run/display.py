"""Progress on stderr: a bar on a terminal, plain lines in a log."""

import logging
import sys
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

log = logging.getLogger("shardgen")

LINE_SECONDS = 10


class ProgressDisplay:
    def __init__(self, total_rows: int) -> None:
        self._total = total_rows
        self._last_line = time.monotonic()
        self._text = ""
        # Redrawn from `update` only: a refresh thread would take time from actors on this machine.
        self._bar = Progress(
            BarColumn(bar_width=20), TextColumn("{task.description}"), console=Console(stderr=True), auto_refresh=False
        )
        self._task = self._bar.add_task("", total=total_rows)
        self._on_terminal = sys.stderr.isatty()

    def update(self, rows: int, rows_failed: int, tokens_per_second: float, seconds_left: float | None) -> None:
        now = time.monotonic()
        if self._on_terminal and not self._text:
            self._bar.start()
        self._text = describe(rows, rows_failed, self._total, tokens_per_second, seconds_left)
        is_due = now - self._last_line >= (0.2 if self._on_terminal else LINE_SECONDS)
        if self._on_terminal:
            self._bar.update(self._task, completed=rows, description=self._text, refresh=is_due)
        elif is_due:
            log.info("%s", self._text)
        if is_due:
            self._last_line = now

    def close(self) -> None:
        if self._text and self._on_terminal:
            self._bar.stop()
        elif self._text:
            log.info("%s", self._text)


def describe(rows: int, rows_failed: int, total: int, tokens_per_second: float, seconds_left: float | None) -> str:
    parts = [f"{rows:,}/{total:,} rows"]
    if rows_failed:
        parts.append(f"{rows_failed:,} failed")
    parts.append(f"{tokens_per_second:,.0f} tokens/s")
    if seconds_left is not None:
        parts.append(f"{timedelta(seconds=round(seconds_left))} left")
    return ", ".join(parts)
