"""Opens images and prepares them for a model, in the same way for the driver and for an actor."""

import importlib
import io
import sys
import warnings
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import transformers
from PIL import Image, ImageOps, UnidentifiedImageError
from transformers import PreTrainedConfig

from workers.checkpoints import hub
from workers.protocol.engine import Checkpoint

MAX_PIXELS = 64_000_000  # 192 MB once decoded, and more than any camera in common use gives
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # Pillow hands some others to outside programs
PROCESSOR_FILES = (*hub.FEATURE_FILES, *hub.TOKENIZER_FILES, "chat_template.json", "tokenizer.json")
PROCESSORS = {  # by model type
    "idefics3": "Idefics3Processor",
    "smolvlm": "SmolVLMProcessor",
    "gemma3": "Gemma3Processor",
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
    return config.model_type in PROCESSORS


def has_processor(checkpoint: Checkpoint, config: PreTrainedConfig) -> bool:
    """A checkpoint that was tuned for text may have been saved without."""
    return takes_images(config) and hub.fetch_first(checkpoint, hub.FEATURE_FILES) is not None


def open_image(content: bytes) -> Image.Image:
    """Upright and in RGB, as transformers' `load_image` gives it. Of an animation, the first frame."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of a size that is refused below
            image = Image.open(io.BytesIO(content), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        return ImageOps.exif_transpose(image).convert("RGB")
    except Image.DecompressionBombError as error:
        raise ImageError(f"it has more than {MAX_PIXELS:,} pixels; scale it down") from error
    except UnidentifiedImageError as error:
        raise ImageError(f"it is not an image in one of the formats {', '.join(FORMATS)}") from error
    except Exception as error:  # each decoder fails in its own way
        raise ImageError(f"it is damaged: {error}") from error


def load_processor(checkpoint: Checkpoint, config: PreTrainedConfig) -> Any:
    """The checkpoint's own processor, for text and images.

    It always resizes with Pillow, so that no answer depends on whether a node has torchvision.
    """
    hub.fetch_all(checkpoint, PROCESSOR_FILES)
    original = _processor_class(PROCESSORS[config.model_type])
    processor_class: Any = type(original.__name__, (_WithoutVideo, original), {})
    pixels = transformers.AutoImageProcessor.from_pretrained(checkpoint.name, **checkpoint.options, backend="pil")
    return processor_class.from_pretrained(checkpoint.name, **checkpoint.options, image_processor=pixels)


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
            return_text_replacement_offsets=True,
            **options,
        )
    except ValueError as error:
        raise ImageError(f"the model cannot take {image.width} by {image.height} pixels: {error}") from error


class _WithoutVideo:
    """Leaves out a processor's part for video, which cannot be built without torchvision."""

    video_processor = SimpleNamespace(num_frames=None, fps=None)  # SmolVLM reads these for any conversation

    @classmethod
    def get_attributes(cls) -> list[str]:
        return ["image_processor", "tokenizer"]

    @classmethod
    def from_dict(cls, settings: dict[str, Any], **options: Any) -> Any:
        return super().from_dict(settings | {"video_processor": None}, **options)  # type: ignore[misc]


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
