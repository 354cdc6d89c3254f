"""Checks, at load, that a prompt with an image gets the logits of the model's own uncached forward."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import PreTrainedModel

from cachelib.manager import CacheManager
from cachelib.storage import PagedStorage
from cachelib.tokens import TokenTable
from workers.images import grid_of, preprocess
from workers.messages import ImageInput
from workers.models.probe import FIRST_ORDINARY_TOKEN, compare_logits
from workers.models.runner import ModelRunner

HEIGHT, WIDTH = 96, 160
TOKENS_BEFORE, TOKENS_AFTER = 3, 4
KEY = b"probe"
# One tile is enough, and SmolVLM would enlarge any image to a dozen.
OPTIONS: dict[str, dict[str, Any]] = {name: {"do_image_splitting": False} for name in ("idefics3", "smolvlm")}


def image_inputs(
    model: PreTrainedModel, processor: Any, tokens: Sequence[int], images: Sequence[Image.Image], **options: Any
) -> dict[str, torch.Tensor]:
    """What the model's own forward takes besides `input_ids`, for one prompt."""
    inputs = processor(
        images=[list(images)], text=[processor.image_token * len(images)], return_tensors="pt", **options
    )
    is_image = (torch.tensor([list(tokens)]) == model.config.image_token_id).long()
    arguments = {}
    for name, value in inputs.items():
        if name.endswith("token_type_ids"):
            arguments[name] = is_image.to(model.device)
        elif name not in ("input_ids", "attention_mask"):
            arguments[name] = value.to(model.device, model.dtype if value.is_floating_point() else None)
    return arguments


class ImageProbe:
    """Holds the expected logits. Build it before the model is adapted."""

    def __init__(self, model: PreTrainedModel, processor: Any, tolerance: float) -> None:
        self._tolerance, self._options = tolerance, OPTIONS.get(model.config.model_type, {})
        self._picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), dtype=np.uint8))
        alone = preprocess(processor, self._picture, **self._options)
        places = np.flatnonzero(alone["input_ids"][0] == model.config.image_token_id)
        span = alone["input_ids"][0, places[0] : places[-1] + 1].tolist()
        ordinary = range(FIRST_ORDINARY_TOKEN, min(model.config.get_text_config().vocab_size, 1000))
        text = random.Random(0).choices(
            [token for token in ordinary if token not in span], k=TOKENS_BEFORE + TOKENS_AFTER
        )
        self._tokens = [*text[:TOKENS_BEFORE], *span, *text[TOKENS_BEFORE:]]
        self._image = ImageInput(KEY, b"", TOKENS_BEFORE, TOKENS_BEFORE + len(span), grid_of(processor, alone))

        inputs = image_inputs(model, processor, self._tokens, [self._picture], **self._options)
        ids = torch.tensor([self._tokens], device=model.device)
        self._expected = model(input_ids=ids, **inputs, use_cache=False).logits[0].float().cpu()
        self._features: torch.Tensor | None = None

    def check(self, runner: ModelRunner) -> None:
        """The first chunk ends inside the image, where it may, and the last token runs alone."""
        assert runner.images
        if self._features is None:
            tower = runner.images.tower
            (self._features,) = tower.encode([tower.prepare(self._picture, **self._options)])
        runner.images.add(KEY, self._features)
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
        compare_logits(torch.cat(found), self._expected, self._tolerance, "its logits for an image")
