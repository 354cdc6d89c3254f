"""Checks, at load, that the engine's way of running a model gives an uncached forward's logits."""

import random
from collections.abc import Sequence

import numpy as np
import torch
from transformers import PreTrainedModel

from cachelib.layout import BLOCK_SIZE
from cachelib.manager import CacheManager
from cachelib.storage import PagedStorage
from cachelib.tokens import TokenTable
from workers.messages import EncoderInput
from workers.models.encoder import Encoder
from workers.models.runner import ModelRunner, find_head

# Relative error allowed in the logits. Rounding stays far below it; a wrong position, or state
# leaking between rows, goes far above.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.15}
INT8_TOLERANCE = 0.2  # the slightest difference in an input moves its codes
# Tokens that each of three rows keeps in each step: chunks, decodes, and a row that joins late.
# The second row forks from the first after step one, inside a block. The last step replays a CUDA graph.
STEPS = ((BLOCK_SIZE + 3, 0, 0), (5, 2, 7), (2, 2, 2), (1, 1, 1), (1, 1, 1))
SHARED = STEPS[0][0]
DRAFT_STEP, WRONG_DRAFT = 2, [4, 5]  # run after that step's tokens, and rolled back
FIRST_ORDINARY_TOKEN = 4


def plain_logits(
    model: PreTrainedModel, tokens: Sequence[int], encoder: Encoder | None, source: EncoderInput | None
) -> torch.Tensor:
    """The oracle: an uncached forward of one sequence. Float32 [tokens, vocabulary]."""
    ids = torch.tensor([list(tokens)], device=model.device)
    inputs = {"decoder_input_ids": ids, **encoder.inputs([source])} if encoder and source else {"input_ids": ids}
    logits: torch.Tensor = model(**inputs, use_cache=False).logits
    return logits[0].float()


def sample_source(encoder: Encoder | None, tokens: Sequence[int]) -> EncoderInput | None:
    """Something for an encoder to read: these tokens, or noise seeded by them."""
    if encoder is None:
        return None
    if encoder.features is None:
        return EncoderInput.of_tokens(tokens)
    noise = np.random.default_rng(list(tokens)).normal(0, 0.1, 1000 * len(tokens)).astype(np.float32)
    return EncoderInput.of_speech(noise[: encoder.features.n_samples], encoder.speech_positions)


class Probe:
    """Holds the expected logits. Build it before the model is adapted."""

    def __init__(self, model: PreTrainedModel, encoder: Encoder | None, *, is_int8: bool) -> None:
        vocabulary = range(FIRST_ORDINARY_TOKEN, find_head(model)[1])
        draw = random.Random(0)
        self._rows = [draw.choices(vocabulary, k=sum(counts)) for counts in zip(*STEPS, strict=True)]
        self._rows[1][:0] = self._rows[0][:SHARED]
        first, other = (sample_source(encoder, draw.choices(vocabulary, k=length)) for length in (21, 9))
        self._sources = [first, first, other]
        self._tolerance = INT8_TOLERANCE if is_int8 else TOLERANCE[model.dtype]
        self._expected = [
            plain_logits(model, row, encoder, source) for row, source in zip(self._rows, self._sources, strict=True)
        ]

    def mismatch(self, runner: ModelRunner) -> str | None:
        """How the runner differs, or None if it agrees."""
        layout, longest = runner.layout, max(source.length if source else 0 for source in self._sources)
        pages = layout.pages_for(len(self._rows[0]) + len(WRONG_DRAFT), longest) + len(WRONG_DRAFT) * layout.state_pages
        tokens = TokenTable()
        cache = CacheManager(PagedStorage(layout, len(self._rows) * pages, runner.device), tokens)
        sequences = np.array([tokens.add(row, len(row) + len(WRONG_DRAFT)) for row in self._rows])
        for index in (0, 2):
            cache.open(sequences.item(index), source=self._sources[index])
        found, expected = [], []
        for step, all_counts in enumerate(np.array(STEPS)):
            if step == 1:
                cache.fork(sequences.item(0), sequences.item(1))
            rows = np.flatnonzero(all_counts)
            counts, num_guesses = all_counts[rows], np.full(len(rows), len(WRONG_DRAFT) if step == DRAFT_STEP else 0)
            batch = cache.reserve(sequences[rows], counts + num_guesses, num_guesses)
            batch.tokens[batch.last_tokens(num_guesses)] = np.resize(WRONG_DRAFT, num_guesses.sum())
            by_row = runner.run(cache.storage, batch, batch.counts).float().split(batch.counts.tolist())
            for row, logits, start, count in zip(rows, by_row, batch.starts, counts, strict=True):
                found.append(logits[:count])
                expected.append(self._expected[row][start : start + count])
            cache.commit(sequences[rows], counts)
        error = _relative_error(torch.cat(found), torch.cat(expected))
        return None if error <= self._tolerance else f"its logits differ from an uncached forward's by {error:.1%}"


def _relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    # Softmax ignores a row's mean, and in GPT-2 the mean would swamp the differences.
    found, expected = (logits - logits.mean(-1, keepdim=True) for logits in (found, expected))
    return float((found - expected).norm() / expected.norm().clamp(min=1e-12))
