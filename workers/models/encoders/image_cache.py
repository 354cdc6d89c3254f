"""Gets images ready for the steps that run them: pixels on other threads, features once for equal images."""

import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, cast

import numpy as np
import torch
from PIL import Image

from cachelib.batch import Batch, ImageInput
from cachelib.transfer import upload
from workers.checkpoints.images import ImageError, open_image
from workers.models.encoders.vision import Pixels, Tower

MAX_KEPT_BYTES = 128 << 20  # of features, besides those of the step in progress
MAX_THREADS = 8
TRIAL_SIZE = 4096, 4096  # no family's default takes more pixels


class Embeddings(NamedTuple):
    tokens: torch.Tensor  # [tokens, width], with features in place of the image tokens
    deep: Sequence[torch.Tensor] = ()  # [tokens, width] to add after each of the first layers; zero for text


class ImageFeatures:
    """Whatever it has let go of is computed again when needed."""

    def __init__(self, tower: Tower) -> None:
        self.tower = tower
        self.num_encoded = 0
        self._threads = ThreadPoolExecutor(min(torch.get_num_threads(), MAX_THREADS), "pixels")
        self._pixels: dict[Hashable, Future[Pixels | str]] = {}
        self._features: OrderedDict[Hashable, torch.Tensor] = OrderedDict()  # least recently used first
        self._num_kept_bytes = 0

    def prefetch(self, images: Iterable[ImageInput]) -> None:
        for image in images:
            if image.key not in self._features:
                self._pixels_of(image)

    def problem(self, image: ImageInput, prompt: Sequence[int]) -> str | None:
        """Why no step may run this image. Waits for its pixels."""
        if image.key in self._features:
            num_features = len(self._features[image.key])
        elif isinstance(pixels := self._pixels_of(image).result(), Pixels):
            num_features = pixels.num_features
        else:
            return pixels
        span, image_token = list(prompt[image.start : image.end]), self.tower.image_token
        fits_grid = np.prod(image.grid or 0) == (len(span) if self.tower.has_axes else 0)
        if span.count(image_token) == num_features and span[0] == image_token and fits_grid:
            return None
        return f"it has {num_features} features, which do not fit its {span.count(image_token)} tokens in the prompt"

    def embed(self, embedding: torch.nn.Module, tokens: torch.Tensor, batch: Batch) -> Embeddings:
        runs = batch.image_runs
        if not runs:
            hidden = embedding(tokens)
            return Embeddings(hidden, [torch.zeros_like(hidden)] * self.tower.num_deep_layers)
        self._encode([run.image for run in runs])
        rows = upload(np.concatenate([run.rows for run in runs]), tokens.device)
        hidden = embedding(tokens.index_fill(0, rows, 0))  # the image token may lie outside the vocabulary
        features = [self._features[run.image.key][run.first_feature :][: len(run.rows)] for run in runs]
        first, *deep = torch.cat(features).to(hidden).unbind(1)
        rows = rows.to(hidden.device)
        return Embeddings(
            hidden.index_copy_(0, rows, first), [torch.zeros_like(hidden).index_copy_(0, rows, level) for level in deep]
        )

    def add(self, key: Hashable, features: torch.Tensor) -> None:
        self._features[key] = features
        self._num_kept_bytes += features.nbytes

    def clear(self) -> None:
        self._pixels.clear()
        self._features.clear()
        self._num_kept_bytes = 0

    def run_largest(self) -> None:
        """For measuring the memory that the tower takes."""
        self.tower.encode([self.tower.prepare(Image.new("RGB", TRIAL_SIZE))])

    def _pixels_of(self, image: ImageInput) -> Future[Pixels | str]:
        if (pixels := self._pixels.get(image.key)) is None:
            pixels = self._pixels[image.key] = self._threads.submit(self._prepare, image.content)
            weakref.finalize(image, self._pixels.pop, image.key, None)  # its row may end without running it
        return pixels

    def _prepare(self, content: bytes) -> Pixels | str:
        """Or what is wrong. A stored exception would keep its callers' frames alive."""
        try:
            return self.tower.prepare(open_image(content))
        except ImageError as error:
            return str(error)

    def _encode(self, images: list[ImageInput]) -> None:
        wanted = {image.key: image for image in images}
        for key in wanted.keys() & self._features.keys():
            self._features.move_to_end(key)
        new = {key: self._pixels_of(image) for key, image in wanted.items() if key not in self._features}
        if not new:
            return
        pixels = cast(list[Pixels], [future.result() for future in new.values()])  # `problem` found none
        for key, features in zip(new, self.tower.encode(pixels), strict=True):
            self.add(key, features)
            self._pixels.pop(key, None)
        self.num_encoded += len(new)
        while self._num_kept_bytes > MAX_KEPT_BYTES and len(self._features) > len(wanted):
            self._num_kept_bytes -= self._features.popitem(last=False)[1].nbytes
