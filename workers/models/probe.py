"""Checks, at load, that the engine's way of running a model gives an uncached forward's logits."""

import random

import torch
from transformers import PreTrainedModel

from cachelib.layout import BLOCK_SIZE, blocks_for
from cachelib.manager import CacheManager
from cachelib.storage import PagedStorage
from workers.models.runner import ModelRunner

# Relative error allowed in the logits. Rounding stays far below it; a wrong position, or state
# leaking between rows, goes far above.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.15}
# Tokens that each of three rows runs in each step: chunks, decodes, and a row that joins late.
# The second row forks from the first after step one, inside a block.
STEPS = ((BLOCK_SIZE + 3, 0, 0), (5, 2, 7), (1, 1, 1))
SHARED = STEPS[0][0]


class Probe:
    """Holds the expected logits. Build it before the model is adapted."""

    def __init__(self, model: PreTrainedModel) -> None:
        vocabulary = range(model.config.get_text_config().vocab_size)
        draw = random.Random(0)
        self._rows = [draw.choices(vocabulary, k=sum(counts)) for counts in zip(*STEPS, strict=True)]
        self._rows[1][:0] = self._rows[0][:SHARED]
        self._tolerance = TOLERANCE[model.dtype]
        self._expected = [
            model(input_ids=torch.tensor([row], device=model.device), use_cache=False).logits[0].float()
            for row in self._rows
        ]

    def mismatch(self, runner: ModelRunner) -> str | None:
        """How the runner differs, or None if it agrees."""
        num_blocks = sum(blocks_for(len(row)) for row in self._rows)
        cache = CacheManager(PagedStorage(runner.layout, num_blocks, runner.device))
        sequences = [cache.open() for _ in self._rows]
        found, expected = [], []
        for step, counts in enumerate(STEPS):
            if step == 1:
                sequences[1] = cache.fork(sequences[0])
            segments = []
            for sequence, row, logits, count in zip(sequences, self._rows, self._expected, counts, strict=True):
                if count:
                    span = slice(sequence.length, sequence.length + count)
                    segments.append(cache.reserve(sequence, row[span]))
                    expected.append(logits[span])
            found.append(runner.run(cache.storage, segments, [len(segment.tokens) for segment in segments]))
            for sequence, count in zip(sequences, counts, strict=True):
                cache.commit(sequence, count)
        error = self._relative_error(torch.cat(found), torch.cat(expected))
        return None if error <= self._tolerance else f"its logits differ from an uncached forward's by {error:.1%}"

    @staticmethod
    def _relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
        # Softmax ignores a row's mean, and in GPT-2 the mean would swamp the differences.
        found, expected = (logits - logits.mean(-1, keepdim=True) for logits in (found, expected))
        return float((found - expected).norm() / expected.norm().clamp(min=1e-12))
