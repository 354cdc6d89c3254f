"""Every family with every feature of the engine. docs/models.md rests on this."""

import functools
import itertools
import random
import re

import pytest

from tests.support.cached_engines import cached_engine
from tests.support.commands import CHECKOUT
from tests.support.engines import answers, family_requests
from tests.support.families import FAMILIES, PATHS, RECURRENT, WITHOUT_ATTENTION
from tests.support.oracle import beam_search, greedy
from tests.support.vision import VISION_FAMILIES

NEW_TOKENS = 8
DIMENSIONS = {
    "chunk": [3, 17, 1000],
    "prefix_caching": [True, False],
    "decoding": ["greedy", "assistant", "beams"],  # beams do not draft: see test_beams.py
    "cache": ["auto", "int8", "int4"],
    "in_flight": [1, 3],
}
# One for each kind of state and each way of running a model.
REPRESENTATIVES = {"llama", "gemma2", "qwen3_5_text", "mamba2", "t5", "bloom"}


def cases(family):
    """A seeded choice of settings in which every value occurs; for a representative, every two values together."""
    dimensions = DIMENSIONS | ({"cache": ["auto"]} if family in WITHOUT_ATTENTION else {})
    remaining = list(itertools.product(*dimensions.values()))
    random.Random(family).shuffle(remaining)

    def covered(case):
        return set(itertools.combinations(enumerate(case), 2 if family in REPRESENTATIVES else 1))

    unmet = set().union(*map(covered, remaining))
    while unmet:
        best = max(remaining, key=lambda case: len(covered(case) & unmet))
        unmet -= covered(best)
        yield family, *best


def requests(family, has_beams):
    return family_requests(family, max_new_tokens=NEW_TOKENS, **({"num_beams": 3, "n": 2} if has_beams else {}))


@functools.cache
def expected(path, family, has_beams, cache):
    rows = requests(family, has_beams)
    if cache != "auto":  # lossy, so it is held to itself: one row at a time, whole prompts, nothing shared
        engine = cached_engine(path, cache_dtype=cache, prefix_sharing=False)
        return [answer for request in rows for answer in answers(engine, [request])]
    inputs = [(request.prompt, next(iter(request.encoder_inputs), None)) for request in rows]
    if has_beams:
        options = {"max_new_tokens": NEW_TOKENS, "num_beams": 3, "num_return_sequences": 2}
        return [answer for prompt, source in inputs for answer in beam_search(path, prompt, source, **options)]
    return [greedy(path, prompt, NEW_TOKENS, source=source) for prompt, source in inputs]


@pytest.mark.matrix
@pytest.mark.parametrize(("family", *DIMENSIONS), [case for family in FAMILIES for case in cases(family)])
def test_features_compose(zoo, family, chunk, prefix_caching, decoding, cache, in_flight):
    path, has_beams = zoo.path(family), decoding == "beams"
    assistant = zoo.path(family, blur=0.02) if decoding == "assistant" else None
    engine = cached_engine(
        path, assistant, chunk_tokens=chunk, prefix_sharing=prefix_caching, cache_dtype=cache, in_flight=in_flight
    )
    rows = requests(family, has_beams)
    assert answers(engine, rows) == expected(path, family, has_beams, cache)
    assert engine.runner.path == PATHS[family]
    assert engine.scheduler.cache.layout.bits == {"auto": None, "int8": 8, "int4": 4}[cache]
    assert (engine.counters.draft_tokens > 0) == bool(assistant)
    assert (engine.counters.prompt_tokens_computed < sum(row.num_input_tokens for row in rows)) == prefix_caching


@pytest.mark.matrix
@pytest.mark.parametrize("family", sorted(REPRESENTATIVES | {"mistral", "gemma3n_text", "whisper", *RECURRENT}))
def test_a_small_cache_and_an_often_wrong_assistant_change_no_sample(zoo, family):
    """Sampling shows a fault in state that a random model's greedy answer, often one token repeated, would hide."""
    path, rows = zoo.path(family), family_requests(family, max_new_tokens=16, temperature=1.5, n=2)
    plain = cached_engine(path, prefix_sharing=False)
    layout = plain.runner.layout
    pages = (
        layout.pages_for(58, rows[0].encoder_inputs[0].length if rows[0].encoder_inputs else 0) + 2 * layout.state_pages
    )
    engine = cached_engine(
        path, zoo.path(family, blur=0.05), chunk_tokens=20, cache_bytes=2 * pages * layout.page_bytes, draft_tokens=2
    )
    assert answers(engine, rows) == answers(plain, rows)
    assert 0 < engine.counters.draft_tokens_accepted < engine.counters.draft_tokens


def test_the_docs_table_lists_exactly_these_families_and_paths():
    rows = [line.split("|") for line in (CHECKOUT / "docs/models.md").read_text().splitlines() if line.startswith("|")]
    tested = [cells for cells in rows if len(cells) > 4 and cells[3].strip() in ("flat", "padded", "single")]
    listed = {family: cells[3].strip() for cells in tested for family in re.findall(r"`(\w+)`", cells[2])}
    assert listed == PATHS | dict.fromkeys(VISION_FAMILIES, "flat")
