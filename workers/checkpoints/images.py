"""Opens images and prepares them for a model, in the same way for the driver and for an actor."""

import importlib
import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import transformers
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError
from transformers import PreTrainedConfig

from workers.checkpoints import hub
from workers.checkpoints.max_pixels import bound_pixels
from workers.protocol.engine import Checkpoint

MAX_PIXELS = 64_000_000  # 192 MB once decoded, and more than any camera in common use gives
MAX_PAGES = 100
TIFF_SUBFILE_TYPE, TIFF_BITS, TIFF_PHOTOMETRIC = 254, 258, 262  # tags
DEEP_MODES = ("I", "F")  # the first letter of Pillow's modes with more than 8 bits
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # Pillow hands some others to outside programs
PROCESSOR_FILES = (*hub.FEATURE_FILES, *hub.TOKENIZER_FILES, "chat_template.json", "tokenizer.json")
OTHER_PARTS = ("video_processor", "feature_extractor")  # of a processor
PROCESSORS = {  # by model type
    "idefics3": "Idefics3Processor",
    "smolvlm": "SmolVLMProcessor",
    "gemma3": "Gemma3Processor",
    "gemma4": "Gemma4Processor",
    "gemma4_unified": "Gemma4UnifiedProcessor",
    "mistral3": "PixtralProcessor",
    "qwen2_vl": "Qwen2VLProcessor",
    "qwen2_5_vl": "Qwen2_5_VLProcessor",
    "qwen3_vl": "Qwen3VLProcessor",
    "qwen3_vl_moe": "Qwen3VLProcessor",
    "qwen3_5": "Qwen3VLProcessor",
    "qwen3_5_moe": "Qwen3VLProcessor",
}


class ImageError(ValueError):
    """The image cannot be used. The message is for the user."""


@dataclass(frozen=True)
class ImageLayout:
    """How an image appears in a prompt."""

    text: str  # takes the place of the processor's `image_token` in the rendered prompt
    grid: tuple[int, int, int] | None  # for `ImageInput`


def takes_images(config: PreTrainedConfig) -> bool:
    return config.model_type in PROCESSORS and config.vision_config is not None


def has_processor(checkpoint: Checkpoint, config: PreTrainedConfig) -> bool:
    """A checkpoint that was tuned for text may have been saved without."""
    return takes_images(config) and hub.fetch_first(checkpoint, hub.FEATURE_FILES) is not None


def is_image(head: bytes) -> bool:
    """By its first bytes."""
    Image.init()
    return any(accepts(head[:16]) for name, (_, accepts) in Image.OPEN.items() if name in FORMATS and accepts)


def open_image(content: bytes) -> Image.Image:
    """As a person would see it: upright, on white, in 8-bit RGB. Of an animation, the first frame."""
    with _opened(content) as image:
        return _as_seen(image)


def pages_of(content: bytes) -> list[bytes]:
    """A file for each page of a TIFF that has several. Any other image is its own only page."""
    if not content.startswith((b"II", b"MM")):
        return [content]
    with _opened(content) as image:
        if not getattr(image, "is_animated", False):
            return [content]
        pages: list[bytes] = []
        for page in ImageSequence.Iterator(image):
            if pages and _tag(page, TIFF_SUBFILE_TYPE, 0) & 0b101:  # a thumbnail or a mask
                continue
            if len(pages) == MAX_PAGES:
                raise ImageError(f"it has more than {MAX_PAGES} pages; split it")
            _as_seen(page).save(file := io.BytesIO(), "PNG", compress_level=1)
            pages.append(file.getvalue())
        return pages


def needs_conversion(content: bytes) -> bool:
    """Whether its header allows transparency, more than 8 bits, or more pages."""
    try:
        with _opened(content) as image:
            has_pages = image.format == "TIFF" and getattr(image, "is_animated", False)
            return image.has_transparency_data or image.mode.startswith(DEEP_MODES) or has_pages
    except ImageError:
        return False


def _as_seen(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    upright = ImageOps.exif_transpose(image)
    if image.mode.startswith(DEEP_MODES):
        upright = _in_8_bits(upright, image)
    if upright.has_transparency_data:
        upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
    return upright.convert("RGB")


def _in_8_bits(upright: Image.Image, original: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255."""
    values = np.asarray(upright, np.float32)
    white = 1 if original.mode == "F" else (1 << _tag(original, TIFF_BITS, (16,))[0]) - 1
    is_unsigned = original.mode.startswith("I;16") or original.format == "PPM"
    if not (is_unsigned or original.mode == "F") or not 0 <= values.min() <= values.max() <= white:
        raise ImageError("its values have no standard range from black to white; save it with 8 or 16 unsigned bits")
    gray = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if _tag(original, TIFF_PHOTOMETRIC, 1) == 0:  # white is zero
        gray = 255 - gray
    if "transparency" in original.info:
        gray[values == original.info["transparency"]] = 255
    return Image.fromarray(gray)


def _tag(image: Image.Image, number: int, default: Any) -> Any:
    return getattr(image, "tag_v2", {}).get(number, default)


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"):  # of a size that `_as_seen` refuses
            image = Image.open(io.BytesIO(content), formats=FORMATS)
        yield image
    except ImageError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageError(f"it has more than {MAX_PIXELS:,} pixels; scale it down") from error
    except UnidentifiedImageError as error:
        raise ImageError(f"it is not an image in one of the formats {', '.join(FORMATS)}") from error
    except Exception as error:  # each decoder fails in its own way
        raise ImageError(f"it is damaged: {error}") from error


def load_processor(checkpoint: Checkpoint, config: PreTrainedConfig) -> Any:
    """The checkpoint's own processor, for text and images.

    It always resizes with Pillow, so that no answer depends on whether a node has torchvision.
    Raises TooFewPixelsError for `checkpoint.max_pixels`.
    """
    hub.fetch_all(checkpoint, PROCESSOR_FILES)
    processor_class = _images_only(_processor_class(PROCESSORS[config.model_type]))
    pixels = _image_processor(checkpoint, config)
    processor = hub.load_fetched(processor_class, checkpoint.name, **checkpoint.options, image_processor=pixels)
    if checkpoint.max_pixels:
        bound_pixels(processor, checkpoint.max_pixels)
    return processor


def _image_processor(checkpoint: Checkpoint, config: PreTrainedConfig) -> Any:
    if config.model_type != "gemma4_unified":
        return transformers.AutoImageProcessor.from_pretrained(checkpoint.name, **checkpoint.options, backend="pil")
    # Its own needs torchvision. That cuts Gemma 4's patches and merges neighbours, which gives larger patches.
    pixels = _processor_class("Gemma4ImageProcessorPil").from_pretrained(checkpoint.name, **checkpoint.options)
    pixels.patch_size, pixels.pooling_kernel_size = pixels.patch_size * pixels.pooling_kernel_size, 1
    return pixels


def image_layout(processor: Any, width: int, height: int) -> ImageLayout:
    """Resizes a blank image of that size, so it is worth keeping."""
    sizes_only = {"do_rescale": False, "do_normalize": False, "do_pad": False, "resample": Image.Resampling.NEAREST}
    inputs = preprocess(processor, Image.new("RGB", (width, height)), **sizes_only)
    return ImageLayout(inputs["text_replacement_offsets"][0][0]["replacement"], grid_of(processor, inputs))


def grid_of(processor: Any, inputs: Any) -> tuple[int, int, int] | None:
    """Of the image that `preprocess` gave these inputs for."""
    if "image_grid_thw" not in inputs:
        return None
    frames, rows, columns = inputs["image_grid_thw"][0].tolist()
    merged = processor.image_processor.merge_size
    return frames, rows // merged, columns // merged


def preprocess(processor: Any, image: Image.Image, **options: Any) -> Any:
    """The model's inputs, as NumPy arrays, for a prompt that is this image alone."""
    try:
        return processor(
            images=[[image]],
            text=[processor.image_token],
            return_tensors="np",
            padding=False,
            return_text_replacement_offsets=True,
            **options,
        )
    except ValueError as error:
        raise ImageError(f"the model cannot take {image.width} by {image.height} pixels: {error}") from error


class _ImagesOnly:
    """Leaves out a processor's parts for sound and for video, which cannot be built without torchvision."""

    video_processor = SimpleNamespace(num_frames=None, fps=None)  # SmolVLM reads these for any conversation

    @classmethod
    def get_attributes(cls) -> list[str]:
        return ["image_processor", "tokenizer"]

    @classmethod
    def from_dict(cls, settings: dict[str, Any], **options: Any) -> Any:
        return super().from_dict(settings | dict.fromkeys(OTHER_PARTS), **options)  # type: ignore[misc]


def _images_only(original: Any) -> Any:
    base: Any = transformers.ProcessorMixin  # which takes seconds to import

    class WithoutOtherParts(base):  # type: ignore[misc]
        """Comes after the original class, which may hand the missing parts on by name."""

        def __init__(self, *parts: Any, **named: Any) -> None:
            super().__init__(*parts, **{name: part for name, part in named.items() if name not in OTHER_PARTS})

    return type(original.__name__, (_ImagesOnly, original, WithoutOtherParts), {})


def _processor_class(name: str) -> Any:
    if name != "PixtralProcessor":
        return getattr(transformers, name)
    # Its module imports one function from the torchvision backend, which the Pillow backend has too.
    package = "transformers.models.pixtral"
    backend = f"{package}.image_processing_pixtral"
    stand_in = importlib.import_module(f"{package}.image_processing_pil_pixtral")
    sys.modules.setdefault(backend, stand_in)
    try:
        return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
    finally:
        if sys.modules[backend] is stand_in:
            del sys.modules[backend]
