"""Finds the answer in a text, by `eval.extract`."""

import re
from collections.abc import Iterable

from jobs.timed import MAX_SECONDS, TimeLimitError, map_timed
from pipeline.errors import JobError


def extract_all(pattern: str | None, texts: Iterable[str]) -> dict[str, str | None]:
    """Each text's answer, or None if it has no match."""
    distinct = list(dict.fromkeys(texts))
    if pattern is None:
        return {text: text.strip() for text in distinct}
    try:
        return dict(zip(distinct, map_timed(_last_match, pattern, distinct), strict=True))
    except TimeLimitError as error:
        raise JobError(
            f"eval.extract: the pattern '{pattern}' takes longer than the limit of {MAX_SECONDS} s on "
            f"{error.args[0][:80]!r}. A repeat inside a repeat, as in (\\d+,?)+, is the usual cause. "
            "Mend it and run again, which generates nothing twice"
        ) from None


def _last_match(pattern: str, text: str) -> str | None:
    if not (matches := list(re.finditer(pattern, text))):
        return None
    last = next((match for match in reversed(matches) if match[0]), matches[-1])
    return str(next((group for group in last.groups() if group is not None), last[0])).strip()
