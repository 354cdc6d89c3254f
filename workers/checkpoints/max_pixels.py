"""Bounds the pixels that a vision tower gets for one image, and so the image's tokens, in each family's own way."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from transformers.image_utils import SizeDict

GEMMA_4_BUDGETS = (70, 140, 280, 560, 1120)  # of tokens: those that it was trained with


class TooFewPixelsError(ValueError):
    """The message is for the user."""


def bound_pixels(processor: Any, max_pixels: int) -> None:
    """Never raises the checkpoint's own limit. Raises TooFewPixelsError."""
    BOUNDS[type(processor).__name__](processor, max_pixels)


def _units_in(max_pixels: int, side: int, fewest: int = 1) -> int:
    """How many squares of that side fit."""
    if max_pixels < (least := fewest * side**2):
        raise TooFewPixelsError(f"this model makes no image smaller than {least:,} pixels; set at least that")
    return max_pixels // side**2


def _bound_area(processor: Any, max_pixels: int) -> None:
    pixels = processor.image_processor
    _units_in(max_pixels, pixels.patch_size * pixels.merge_size)
    pixels.resize = partial(_resize_within, max_pixels)


def _resize_within(max_pixels: int, image: Any, size: SizeDict, resample: Any, factor: int, **_: Any) -> Any:
    """Qwen's own limit lets some images pass: narrow ones, and small ones that it enlarges."""
    from transformers.image_transforms import resize  # the driver needs these only for images
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    least, most = size["shortest_edge"], min(size["longest_edge"], max_pixels)
    sides = list(smart_resize(*image.shape[-2:], factor, min(least, most), most))
    while math.prod(sides) > max_pixels:
        sides[sides.index(max(sides))] -= factor
    return resize(image, (sides[0], sides[1]), resample)


def _bound_longest_side(processor: Any, max_pixels: int) -> None:
    side = processor.patch_size * processor.spatial_merge_size
    _lower_longest_side(processor.image_processor, side * math.isqrt(_units_in(max_pixels, side)))


def _bound_tiles(processor: Any, max_pixels: int) -> None:
    """An image of several tiles gets one more, for the whole of it."""
    side = processor.image_processor.max_image_size["longest_edge"]
    _lower_longest_side(processor.image_processor, side * max(math.isqrt(_units_in(max_pixels, side) - 1), 1))


def _lower_longest_side(pixels: Any, longest: int) -> None:
    if longest < (pixels.size.longest_edge or max(pixels.size.height, pixels.size.width)):
        pixels.size = SizeDict(longest_edge=longest)
        pixels.do_resize = True


def _check_fixed_size(processor: Any, max_pixels: int) -> None:
    _units_in(max_pixels, processor.image_processor.size.height)


def _bound_tokens(processor: Any, max_pixels: int) -> None:
    pixels = processor.image_processor
    count = _units_in(max_pixels, pixels.patch_size * pixels.pooling_kernel_size, GEMMA_4_BUDGETS[0])
    pixels.max_soft_tokens = max(budget for budget in GEMMA_4_BUDGETS if budget <= min(count, pixels.max_soft_tokens))


BOUNDS: dict[str, Callable[[Any, int], None]] = {
    **dict.fromkeys(("Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor"), _bound_area),
    **dict.fromkeys(("Idefics3Processor", "SmolVLMProcessor"), _bound_tiles),
    **dict.fromkeys(("Gemma4Processor", "Gemma4UnifiedProcessor"), _bound_tokens),
    "PixtralProcessor": _bound_longest_side,
    "Gemma3Processor": _check_fixed_size,
}
