"""Checks, at load, that the engine's way of running a model gives the outputs of an uncached forward in float32.

A probe holds the expected outputs, so build it before the model is adapted to the kernels.
"""

import math
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from transformers import PreTrainedModel

from cachelib.arrays import ranges
from cachelib.manager import CacheManager
from cachelib.storage import PagedStorage
from cachelib.tokens import TokenTable
from workers.checkpoints.config import context_length
from workers.checkpoints.images import grid_of, preprocess
from workers.kernels.compare import MAX_INT16_ERROR, MismatchError, logit_tolerance, relative_error
from workers.kernels.plan import MIN_SAVED_KEYS, Tiling
from workers.models.encoders.seq2seq import Encoder
from workers.models.modules import find_head
from workers.models.reference import FIRST_ORDINARY_TOKEN, image_inputs, in_float32, plain_logits, sample_encoder_input
from workers.models.runners.base import ModelRunner
from workers.models.runners.encoder import EncoderRunner, Text, padded_inputs, plain_forward
from workers.protocol.requests import ImageInput

STEPS = np.array([(5, 1, 7), (1, 2, 2), (1, 1, 1)])  # after the stem: the tokens that each row keeps
DRAFT_STEP, WRONG_DRAFT = 1, [4, 5]  # run after that step's tokens, and rolled back
TAIL_TOKENS, _, SHORT_TOKENS = STEPS.sum(0).tolist()
INTO_BLOCK = 3  # the stem's tokens beyond its last whole tile

IMAGE_SHAPE, IMAGE_KEY = (96, 160, 3), b"probe"
TOKENS_BEFORE_IMAGE, TOKENS_AFTER_IMAGE = 3, 4
# One tile is enough, and SmolVLM would enlarge any image to a dozen.
IMAGE_OPTIONS: dict[str, dict[str, Any]] = {name: {"do_image_splitting": False} for name in ("idefics3", "smolvlm")}

ENCODER_LENGTHS = (150, 37, 5)  # the first is longer than ModernBERT's window, and than a tile of keys


class _Logits(NamedTuple):
    places: list[int]  # of the tokens, with the short row's after the long one's
    values: torch.Tensor  # [places, vocabulary]


class _Expected:
    """The outputs in float32, and a tolerance that follows from how far transformers' own rounding moves them."""

    def __init__(self, model: PreTrainedModel, forward: Callable[[], torch.Tensor], *, is_quantized: bool) -> None:
        self.outputs = rounded = forward()
        if model.dtype != torch.float32:
            with in_float32(model):
                self.outputs = forward()
        self.noise = relative_error(rounded[None], self.outputs[None])
        self.tolerance = logit_tolerance(model.dtype, self.noise, is_quantized=is_quantized)


class _ExpectedLogits(_Expected):
    def __init__(self, model: PreTrainedModel, forward: Callable[[], torch.Tensor], *, is_quantized: bool) -> None:
        super().__init__(model, lambda: _centered(forward()), is_quantized=is_quantized)
        self._has_experts = any(name.endswith("experts") for name, _ in model.named_modules())
        self._dtype = model.dtype

    def compare(self, found: torch.Tensor, places: list[int] | slice, subject: str, runner: ModelRunner) -> None:
        found, expected = _centered(found), self.outputs[places]
        error, tolerance = relative_error(found[None], expected[None]), self.tolerance
        if runner.has_int16_matmul:
            # Any rounding sends a rare token to another expert, which moves its logits as far as bfloat16 would.
            tolerance = logit_tolerance(torch.bfloat16 if self._has_experts else torch.int16)
            if error <= tolerance:
                token_errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
                error, tolerance = float(token_errors.median()), MAX_INT16_ERROR
        if error <= tolerance:
            return
        reason = f"{subject} differ from an uncached forward's by {error:.1%}"
        if not self.noise <= self.tolerance / 2:
            reason += f", and {self._dtype} alone moves them by {self.noise:.1%}; set model.dtype to float32"
        raise MismatchError(reason)


def _centered(logits: torch.Tensor) -> torch.Tensor:
    """Softmax ignores a row's mean, and in GPT-2 the mean would swamp the differences."""
    logits = logits.float().cpu()
    return logits - logits.mean(-1, keepdim=True)


class Probe:
    """Three rows go through a few steps.

    The first starts alone, with a stem that spans several tiles of keys. The second forks from it inside a block, so
    that the two get cascade attention over the stem, and follows the same tokens at another pace. The third is
    unrelated, and joins late.
    """

    def __init__(self, model: PreTrainedModel, encoder: Encoder | None, tiling: Tiling, *, is_quantized: bool) -> None:
        shared_keys = math.ceil(MIN_SAVED_KEYS / tiling.key_tile) * tiling.key_tile
        self._stem = min(shared_keys + INTO_BLOCK, context_length(model.config) - TAIL_TOKENS - len(WRONG_DRAFT))
        draw, vocabulary = random.Random(0), range(FIRST_ORDINARY_TOKEN, find_head(model)[1])
        self._rows = [draw.choices(vocabulary, k=length) for length in (self._stem + TAIL_TOKENS, SHORT_TOKENS)]
        self._encoder_inputs = [sample_encoder_input(encoder, draw.choices(vocabulary, k=length)) for length in (21, 9)]

        def forward() -> torch.Tensor:
            rows = zip(self._rows, self._encoder_inputs, strict=True)
            return torch.cat([plain_logits(model, row, encoder, encoder_input) for row, encoder_input in rows])

        self._expected = _ExpectedLogits(model, forward, is_quantized=is_quantized)
        self._found: dict[int | None, list[_Logits]] = {}  # of every run so far, by the cache's bits

    def check(self, runner: ModelRunner) -> None:
        places, found = self._run(runner, None)
        self._expected.compare(found, places, "its logits", runner)

    def is_batch_invariant(self, runner: ModelRunner, cache_bits: int | None) -> bool:
        """Whether a token's logits were always equal: in a long chunk or a short one, alone or in a cascade.

        Call it after each `check`. Runs with and without graphs are compared too.
        """
        if cache_bits:
            self._run(runner, cache_bits)
        first: dict[int, torch.Tensor] = {}
        return all(
            torch.equal(first.setdefault(place, logits), logits)
            for run in self._found[cache_bits]
            for place, logits in zip(run.places, run.values, strict=True)
        )

    def _run(self, runner: ModelRunner, cache_bits: int | None) -> _Logits:
        cache = self._make_cache(runner, cache_bits)
        long, short = (cache.tokens.add(row, len(row) + len(WRONG_DRAFT)) for row in self._rows)
        cache.open(long, encoder_input=self._encoder_inputs[0])
        cache.open(short, encoder_input=self._encoder_inputs[1])

        # The stem's chunk goes on to the end of the row, except where each token to undo costs a recurrent state.
        ahead = 0 if runner.layout.state_units else TAIL_TOKENS
        batch = cache.reserve([long], [self._stem + ahead], [ahead])
        found = [runner.run(cache.storage, batch, np.array([1 + ahead]))]
        places = list(range(self._stem - 1, self._stem + ahead))
        cache.commit([long], [self._stem])
        cache.fork(long, fork := cache.tokens.copy(long))

        sequences, first_places = [long, fork, short], np.array([0, 0, len(self._rows[0])])
        for step, counts in enumerate(STEPS):
            num_draft_tokens = np.full(len(counts), len(WRONG_DRAFT) if step == DRAFT_STEP else 0)
            batch = cache.reserve(sequences, counts + num_draft_tokens, num_draft_tokens)
            batch.tokens[batch.last_tokens(num_draft_tokens)] = np.resize(WRONG_DRAFT, num_draft_tokens.sum())
            found.append(runner.run(cache.storage, batch, batch.counts)[ranges(batch.offsets[:-1], counts).tolist()])
            places += ranges(first_places + batch.starts, counts).tolist()
            cache.commit(sequences, counts)
        logits = _Logits(places, torch.cat(found).float().cpu())
        self._found.setdefault(cache_bits, []).append(logits)
        return logits

    def _make_cache(self, runner: ModelRunner, cache_bits: int | None) -> CacheManager:
        layout = replace(runner.layout, bits=cache_bits)
        encoder_length = max(each.length if each else 0 for each in self._encoder_inputs)
        row_pages = layout.pages_for(len(self._rows[0]) + len(WRONG_DRAFT), encoder_length)
        num_pages = STEPS.shape[1] * (row_pages + len(WRONG_DRAFT) * layout.state_pages)
        return CacheManager(PagedStorage(layout, num_pages, runner.device), TokenTable())


class ImageProbe:
    """One row with an image."""

    def __init__(self, model: PreTrainedModel, processor: Any, *, is_quantized: bool) -> None:
        self._options = IMAGE_OPTIONS.get(model.config.model_type, {})
        self._picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, IMAGE_SHAPE, dtype=np.uint8))
        alone = preprocess(processor, self._picture, **self._options)
        places = np.flatnonzero(alone["input_ids"][0] == model.config.image_token_id)
        span = alone["input_ids"][0, places[0] : places[-1] + 1].tolist()
        ordinary = range(FIRST_ORDINARY_TOKEN, min(model.config.get_text_config().vocab_size, 1000))
        text = random.Random(0).choices(
            [token for token in ordinary if token not in span], k=TOKENS_BEFORE_IMAGE + TOKENS_AFTER_IMAGE
        )
        self._tokens = [*text[:TOKENS_BEFORE_IMAGE], *span, *text[TOKENS_BEFORE_IMAGE:]]
        start = TOKENS_BEFORE_IMAGE
        self._image = ImageInput(IMAGE_KEY, b"", start, start + len(span), grid_of(processor, alone))

        def forward() -> torch.Tensor:
            inputs = image_inputs(model, processor, self._tokens, [self._picture], **self._options)
            ids = torch.tensor([self._tokens], device=model.device)
            logits: torch.Tensor = model(input_ids=ids, **inputs, use_cache=False).logits
            return logits[0]

        self._expected = _ExpectedLogits(model, forward, is_quantized=is_quantized)
        self._features: torch.Tensor | None = None

    def check(self, runner: ModelRunner) -> None:
        """The first chunk ends inside the image, where it may, and the last token runs alone."""
        assert runner.images
        if self._features is None:
            tower = runner.images.tower
            (self._features,) = tower.encode([tower.prepare(self._picture, **self._options)])
        runner.images.add(IMAGE_KEY, self._features)
        storage = PagedStorage(runner.layout, runner.layout.pages_for(len(self._tokens)), runner.device)
        cache, image = CacheManager(storage, TokenTable()), self._image
        sequence = cache.tokens.add(self._tokens)
        cache.open(sequence, images=[image])
        cut = image.end if runner.layout.has_bidirectional_images else (image.start + image.end) // 2
        found = []
        for count in np.diff([0, cut, len(self._tokens) - 1, len(self._tokens)]).tolist():
            found.append(runner.run(storage, cache.reserve([sequence], [count]), np.array([count])).float().cpu())
            cache.commit([sequence], [count])
        runner.images.clear()
        self._expected.compare(torch.cat(found), slice(None), "its logits for an image", runner)


class EncoderProbe:
    """Texts that run together must get the final states that each has alone."""

    def __init__(self, model: PreTrainedModel, *, is_quantized: bool) -> None:
        config, draw = model.config, random.Random(0)
        vocabulary = range(FIRST_ORDINARY_TOKEN, config.vocab_size)
        ending = [config.eos_token_id] if config.is_encoder_decoder else []  # which BART's head looks for
        lengths = (min(length, context_length(config) - 1) for length in ENCODER_LENGTHS)
        self._texts = [Text(draw.choices(vocabulary, k=length) + ending) for length in lengths]

        def forward() -> torch.Tensor:
            alone = (plain_forward(model, padded_inputs(model, [text]))[0][0] for text in self._texts)
            return torch.cat(list(alone)).float().cpu()

        self._expected = _Expected(model, forward, is_quantized=is_quantized)

    def check(self, runner: EncoderRunner) -> None:
        error = relative_error(runner.run(self._texts).states.cpu()[None], self._expected.outputs[None])
        if not error <= max(self._expected.tolerance, MAX_INT16_ERROR if runner.has_int16_matmul else 0):
            raise MismatchError(f"its states differ from an uncached forward's by {error:.1%}")
