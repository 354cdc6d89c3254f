"""How much memory the caches get."""

import random
from collections.abc import Callable
from dataclasses import replace

from cachelib.layout import BLOCK_SIZE, CacheLayout
from cachelib.manager import CacheManager
from cachelib.storage import PagedStorage
from cachelib.tokens import TokenTable
from workers.engine.engine import Engine
from workers.engine.hardware import Hardware
from workers.messages import Decoding, EngineSettings, Request, SetupError
from workers.models.image_features import MAX_KEPT_BYTES
from workers.models.probe import sample_source
from workers.models.runner import ModelRunner

MIB = 1 << 20
TYPICAL_TOKENS = 512  # decides only how two models with unlike state split the memory
SHARED_MEMORY_SHARE = 0.5
TRIAL_SHARE = 0.25
OWN_MEMORY_SHARE, PEAK_MARGIN = 0.95, 1.5  # the rest is for fragmentation, graphs, and steps unlike the trial's


class CacheSizing:
    """Target and assistant hold the same sequences, so each gets room for equally many."""

    def __init__(self, settings: EngineSettings, hardware: Hardware, runners: list[ModelRunner]) -> None:
        self._settings, self._hardware, self._target = settings, hardware, runners[0]
        self._layouts = [replace(runner.layout, bits=settings.cache_bits) for runner in runners]

    def total_bytes(self, max_running: int, make_engine: Callable[[int], Engine]) -> int:
        """`make_engine` takes a total, and serves for a trial."""
        hardware, free = self._hardware, self._hardware.free_bytes()
        if (asked := self._settings.cache_bytes) is not None:
            if asked > free:
                raise SetupError(
                    f"engine.cache_memory is {asked // MIB} MiB, but an actor has {free // MIB} MiB free "
                    f"on {hardware.device}; lower it, or set it to auto"
                )
            return asked
        # A draft holds several recurrent states at once, and idle pages keep prefixes.
        longest_rows = (self._row_bytes(layout, self._target.context_length) for layout in self._layouts)
        usable = 4 * (max_running + 1) * sum(longest_rows)
        if not hardware.is_own_memory:
            return min(int(free * SHARED_MEMORY_SHARE), usable)
        least = min(int(free * TRIAL_SHARE), usable)
        trial = make_engine(least)
        peak = hardware.peak_bytes(lambda: _run_fullest_steps(trial))
        if images := self._target.images:
            peak += hardware.peak_bytes(images.run_largest) + MAX_KEPT_BYTES
        return min(max(int(free * OWN_MEMORY_SHARE - peak * PEAK_MARGIN), least), usable)

    def make_caches(self, total: int, tokens: TokenTable) -> list[CacheManager]:
        shares = [self._row_bytes(layout, TYPICAL_TOKENS) for layout in self._layouts]
        caches = []
        for layout, share in zip(self._layouts, shares, strict=True):
            size = total * share // sum(shares)
            if size < (least := self._row_bytes(layout, BLOCK_SIZE)):
                is_asked = self._settings.cache_bytes is not None
                raise SetupError(
                    f"the cache has {total:,} bytes, but one short row needs {least * sum(shares) // share:,}; "
                    + ("raise engine.cache_memory, with a unit such as 2GiB" if is_asked else "use a larger device")
                )
            storage = PagedStorage(layout, size // layout.page_bytes, self._hardware.device)
            caches.append(CacheManager(storage, tokens, prefix_sharing=self._settings.prefix_sharing))
        return caches

    def _row_bytes(self, layout: CacheLayout, tokens: int) -> int:
        encoder = self._target.encoder
        return layout.pages_for(tokens, (encoder.speech_positions or tokens) if encoder else 0) * layout.page_bytes


def _run_fullest_steps(engine: Engine) -> None:
    """As many tokens and rows as a step may have, sampled in the costliest way."""
    runner, limits, draw = engine.runner, engine.scheduler.limits, random.Random(0)
    length = min(max(limits.chunk_tokens // limits.max_sequences, 1), runner.context_length - 1)
    decoding = Decoding(max_new_tokens=2, temperature=1, top_p=0.9, presence_penalty=1, logprobs=True)
    for row in range(limits.max_sequences):
        tokens = draw.choices(range(runner.vocabulary_size), k=length)
        source = sample_source(runner.encoder, tokens)
        engine.add(Request(row, tokens[:1], decoding, sources=(source,)) if source else Request(row, tokens, decoding))
    while engine.has_work:
        engine.advance()
