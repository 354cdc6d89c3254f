"""A comparison as one HTML page, which loads nothing and runs no script. Jinja escapes every value."""

import io
import math
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2

from jobs.commands.compare.ranking import seconds_of
from pipeline.errors import JobError, RunError
from pipeline.storage.store import Store

TICKS = 5


@dataclass(frozen=True)
class Axis:
    ticks: list[float]

    @classmethod
    def over(cls, values: list[float | None]) -> "Axis":
        """With round numbers at its ends."""
        known = [value for value in values if value is not None] or [0]
        span = max(known) - min(known) or abs(known[0]) or 1
        power = 10.0 ** math.floor(math.log10(span / TICKS))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * TICKS >= span)
        first, last = math.floor(min(known) / step + 1e-9), math.ceil(max(known) / step - 1e-9)
        return cls([round(index * step, 12) for index in range(first, max(last, first + 1) + 1)])

    def at(self, value: float) -> float:
        """From 0 to 100."""
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)


def write_page(found: dict[str, Any], path: str) -> None:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(resources.files(__package__).joinpath("page.html.jinja").read_text("utf-8"))
    page = template.render(found=found, axis_over=Axis.over, seconds_of=seconds_of, letters=_letters)
    parent, slash, name = path.rpartition("/")
    folder = Store(parent + slash or ".")
    try:
        folder.make_folder("")
        folder.put(name, io.BytesIO(page.encode(errors="replace")))
    except (OSError, RunError):
        raise JobError(f"cannot write {path}; name a file in a folder that you can write to") from None


def _letters(index: int) -> str:
    """A to Z, then AA: a number would be taken for a rank."""
    return (_letters(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)
