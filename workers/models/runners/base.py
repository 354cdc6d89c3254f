"""What the engine needs of a model, whichever way it is run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from cachelib.arrays import Ints
from cachelib.batch import Batch
from cachelib.layout import CacheLayout
from cachelib.storage import PagedStorage
from workers.checkpoints.config import ModelPath, context_length
from workers.models.encoders.image_cache import ImageFeatures
from workers.models.encoders.seq2seq import Encoder
from workers.models.heads import Projection
from workers.models.modules import find_head


class Runner(ABC):
    """A loaded model of any kind."""

    path: ModelPath
    # Set at load.
    dtype: str  # as a job's model.dtype would name it
    weights: str  # the name of their format
    has_int16_matmul = False
    float32_layers: Sequence[str] = ()  # the names of those that int16 does not suit
    projection: Projection | None = None  # for a checkpoint with a head

    def __init__(self, model: PreTrainedModel) -> None:
        self.devices: list[torch.device] = [model.device]  # those that can work on different steps at once, in order
        self.context_length = context_length(model.config)

    @property
    def device(self) -> torch.device:
        return self.devices[0]

    @property
    def num_devices(self) -> int:
        return len(self.devices)

    @property
    @abstractmethod
    def attention(self) -> str:
        """What computes it, for the summary."""


class ModelRunner(Runner):
    """A model with a KV cache or recurrent state. If it has a head, its "logits" are its final states."""

    layout: CacheLayout
    encoder: Encoder | None = None
    images: ImageFeatures | None = None
    is_batch_invariant = False  # a token's logits do not depend on the rest of its step, bit for bit

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self.vocabulary_size = find_head(model)[1]

    @abstractmethod
    def run(
        self, storage: PagedStorage, batch: Batch, num_logits: Ints, tokens: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The logits after each sequence's last `num_logits` tokens: [sum(num_logits), vocabulary].

        They are in the model's dtype, on the last device, and the caller's to keep. `tokens`, on the first
        device, stands for `batch.tokens` where the host does not know them yet.
        """
