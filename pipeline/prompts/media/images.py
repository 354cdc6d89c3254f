"""A prompt's images: checks each one, and gives it the tokens that the checkpoint's processor would."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import pyarrow as pa
import xxhash

from pipeline.errors import BadRowError, JobError, RunError, first_line, missing_column, require_extra
from pipeline.models import Models
from pipeline.prompts.columns import is_text
from pipeline.prompts.media.files import MediaFile, fetched
from pipeline.prompts.prompt import is_null
from pipeline.prompts.tokens import PromptEncoder
from pipeline.sources.values import is_json
from workers.checkpoints import hub
from workers.checkpoints.images import (
    PROCESSORS,
    ImageError,
    ImageLayout,
    image_layout,
    load_processor,
    open_image,
    pages_of,
    takes_images,
)
from workers.checkpoints.max_pixels import TooFewPixelsError
from workers.protocol.engine import UnavailableError
from workers.protocol.requests import ImageInput

MAX_IMAGES_KEPT = 16_384  # their sizes only
BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())


class Picture(NamedTuple):
    key: bytes
    content: bytes
    layout: ImageLayout


class ImageReader:
    def __init__(self, models: Models, max_pixels: int | None = None) -> None:
        self._models, self._max_pixels = models, max_pixels
        self.takes_images = takes_images(models.config)
        self.token_id: int | None = models.config.image_token_id if self.takes_images else None
        self._layouts: dict[bytes, ImageLayout] = {}  # so that a file is decoded once for all of its prompts
        self._pages_of = lru_cache(1)(pages_of)  # for a row's questions
        if max_pixels:
            if not self.takes_images:
                raise JobError(f"prompt.max_pixels: {self.refusal}")
            _ = self._processor  # which refuses too few

    def check_column(self, name: str, schema: pa.Schema) -> None:
        if not self.takes_images:
            raise JobError(f"prompt.image_column: {self.refusal}")
        if name not in schema.names:
            raise missing_column("prompt.image_column", name, schema.names)
        kind = item = schema.field(name).type
        while hasattr(item, "value_type"):
            item = item.value_type
        is_image = pa.types.is_struct(item) and {"bytes", "path"} & set(item.names)
        if not (is_image or is_text(item) or is_json(item) or item in BINARY_TYPES):
            raise JobError(
                f"the column '{name}' has type {kind}; an image is a path, a URL, bytes, or the Image type of datasets"
            )
        _ = self.placeholder  # loads the processor, so that a checkpoint without one fails now

    @property
    def refusal(self) -> str:
        models = self._models
        return (
            f"{models.target.name} ({models.config.model_type}) takes no images; "
            f"these model types do: {', '.join(PROCESSORS)}"
        )

    @property
    def placeholder(self) -> str:
        """What a chat template writes for an image."""
        return str(self._processor.image_token)

    @property
    def plain_placeholder(self) -> str:
        """With the delimiters that Qwen's processors leave to the chat template."""
        config, token = self._models.config, self._models.tokenizer.convert_ids_to_tokens
        if getattr(config, "vision_start_token_id", None) is None:
            return self.placeholder
        return f"{token(config.vision_start_token_id)}{self.placeholder}{token(config.vision_end_token_id)}"

    def read(self, value: Any, row: dict[str, Any]) -> list[Picture]:
        """One for each page. Raises `BadRowError`."""
        if not self.takes_images:
            raise BadRowError(self.refusal)
        if not isinstance(file := fetched(value, row, "the image"), MediaFile):
            raise BadRowError("an image is a path, a URL, base64, bytes, or the Image type of datasets")
        try:
            return list(map(self._picture, self._pages_of(file.content)))
        except ImageError as error:
            raise file.fault(f"cannot use {file.name}: {error}") from None

    def _picture(self, content: bytes) -> Picture:
        key = xxhash.xxh3_128_digest(content)
        if key not in self._layouts:
            if len(self._layouts) >= MAX_IMAGES_KEPT:
                self._layouts.clear()
            self._layouts[key] = self._layout_of_size(*open_image(content).size)
        return Picture(key, content, self._layouts[key])

    def expanded(self, marked: str, pictures: Sequence[Picture], encoder: PromptEncoder) -> str:
        """With each image's tokens for its placeholder. Being marked, those cannot have come from the row's text."""
        first, *others = marked.split(encoder.mark(self.placeholder))
        if len(others) != len(pictures):
            raise BadRowError(f"the row has {len(pictures)} images, but its prompt has places for {len(others)}")
        pairs = zip(pictures, others, strict=True)
        return first + "".join(encoder.mark(picture.layout.text) + text for picture, text in pairs)

    def placed(self, tokens: Sequence[int], pictures: Sequence[Picture]) -> tuple[ImageInput, ...]:
        token = str(self._models.tokenizer.convert_ids_to_tokens(self.token_id or 0))
        positions = [position for position, found in enumerate(tokens) if found == self.token_id]
        counts = [picture.layout.text.count(token) for picture in pictures]
        if sum(counts) != len(positions):
            raise BadRowError(f"the images fill {sum(counts)} {token} tokens, but the prompt has {len(positions)}")
        images = []
        for (key, content, layout), count in zip(pictures, counts, strict=True):
            images.append(ImageInput(key, content, positions[0], positions[count - 1] + 1, layout.grid))
            del positions[:count]
        return tuple(images)

    @cached_property
    def _layout_of_size(self) -> Any:
        return lru_cache(MAX_IMAGES_KEPT)(partial(image_layout, self._processor))

    @cached_property
    def _processor(self) -> Any:
        """Loaded for the first image, since a checkpoint that is used for text may have lost its files."""
        target = self._models.target
        if self._models.config.model_type == "smolvlm":
            require_extra("smolvlm", "SmolVLM's images", "num2words")
        try:
            return load_processor(replace(target, max_pixels=self._max_pixels), self._models.config)
        except TooFewPixelsError as error:
            raise JobError(f"prompt.max_pixels: {error}") from None
        except Exception as error:  # transformers raises many unrelated types
            if isinstance(error, UnavailableError) or hub.is_outage(error):
                raise RunError(f"model.name: {hub.unavailable(target.name, error)}") from None
            raise JobError(
                f"model.name: for images, {target.name} needs its preprocessor_config.json: {first_line(error)}"
            ) from None


def images_in(value: Any) -> list[Any]:
    """Of a cell that has one, a list, or none."""
    values = value if isinstance(value, list) else [value]
    return [image for image in values if not _is_blank(image)]


def _is_blank(image: Any) -> bool:
    if isinstance(image, dict):
        return all(item is None for item in image.values())
    return is_null(image) or image == ""
