"""`prompt.max_pixels` bounds what every family's tower gets, and Gemma 4's unified patches need no torchvision."""

import ast
import math
from importlib.metadata import distribution

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoConfig, Gemma4ImageProcessorPil, Qwen2VLImageProcessorPil

from tests.support.vision import VISION_FAMILIES, processor_of, vision_model
from workers.checkpoints.images import PROCESSORS, load_processor, preprocess
from workers.checkpoints.max_pixels import BOUNDS, TooFewPixelsError, bound_pixels
from workers.protocol.engine import Checkpoint

NARROW = 780, 4  # which Mistral 3 scales to no height, and so refuses
SIZES = [(400, 300), (90, 400), (300, 300), NARROW, (9, 5)]
LEAST = {"idefics3": 576, "smolvlm": 576, "gemma3": 1600, "gemma4": 1120, "gemma4_unified": 1120}  # or else 64


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))


def pixels_seen(processor, size):
    inputs = preprocess(processor, noise(*size))
    values = inputs["pixel_values"]
    if "image_position_ids" in inputs:
        values = values[inputs["image_position_ids"][..., 0] >= 0]
    return values.size // 3 // getattr(processor.image_processor, "temporal_patch_size", 1)


def test_every_family_has_a_bound():
    assert set(BOUNDS) == set(PROCESSORS.values())
    assert set(VISION_FAMILIES) == set(PROCESSORS)


@pytest.mark.parametrize("family", ["smolvlm", "gemma3", "gemma4", "gemma4_unified", "mistral3", "qwen2_vl"])
def test_no_image_has_more(zoo, family):
    path, least = vision_model(zoo, family), LEAST.get(family, 64)

    def seen(max_pixels):
        processor = load_processor(Checkpoint(path), AutoConfig.from_pretrained(path))
        if "gemma4" in family:
            processor.image_processor.max_soft_tokens = 280
        if max_pixels:
            bound_pixels(processor, max_pixels)
        return [pixels_seen(processor, size) for size in SIZES if family != "mistral3" or size != NARROW]

    assert seen(10**9) == seen(None)
    for max_pixels in (least, least * 4 + 9, least * 5):
        assert min(max_pixels, max(seen(None))) / 5 < max(seen(max_pixels)) <= max_pixels
    with pytest.raises(TooFewPixelsError, match=f"no image smaller than {least:,} pixels"):
        seen(least - 1)


def test_qwens_is_its_processors_own_limit(zoo):
    path = vision_model(zoo, "qwen2_vl")
    bounded = load_processor(Checkpoint(path, max_pixels=1000), AutoConfig.from_pretrained(path))
    own, image = Qwen2VLImageProcessorPil.from_pretrained(path, max_pixels=1000), noise(400, 300)
    assert np.array_equal(preprocess(bounded, image)["pixel_values"], own(image, return_tensors="np")["pixel_values"])


def test_unified_patches_are_gemma_4s_as_transformers_merges_them(zoo):
    """Its module imports torchvision, so only the one function is loaded."""
    file = "transformers/models/gemma4_unified/image_processing_gemma4_unified.py"
    tree, scope = ast.parse(distribution("transformers").locate_file(file).read_text()), {"torch": torch, "math": math}
    exec(next(ast.unparse(node) for node in tree.body if getattr(node, "name", "") == "patches_merge"), scope)
    path, image = vision_model(zoo, "gemma4_unified"), noise(400, 300)
    small = Gemma4ImageProcessorPil.from_pretrained(path)(image, return_tensors="pt")
    count, found = int(small["num_soft_tokens_per_image"][0]), preprocess(processor_of(path), image)
    names = "pixel_values", "image_position_ids"
    for name, merged in zip(
        names, scope["patches_merge"](*(small[name][:, : 4 * count] for name in names), count), strict=True
    ):
        assert np.array_equal(found[name][:, :count], merged)
