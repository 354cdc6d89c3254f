"""What the engine needs of a model, whichever way it is run."""

from abc import ABC, abstractmethod

import torch
from transformers import PreTrainedModel

from cachelib.arrays import Ints
from cachelib.batch import Batch
from cachelib.layout import CacheLayout
from cachelib.storage import PagedStorage
from workers.kernels.interface import AttentionLayer, Kernels
from workers.models.encoder import Encoder
from workers.models.support import context_length


def find_head(model: PreTrainedModel) -> tuple[str, int]:
    """The name and width of the layer that gives the logits. Remote code may not declare it."""
    declared = model.get_output_embeddings()
    name, head = [
        (name, module)
        for name, module in model.named_modules()
        if module is declared or (declared is None and isinstance(module, torch.nn.Linear))
    ][-1]
    return name, len(head.weight)


class ModelRunner(ABC):
    path: str  # for the summary
    attention: str
    layout: CacheLayout
    encoder: Encoder | None = None

    def __init__(self, model: PreTrainedModel) -> None:
        self.device: torch.device = model.device
        self.context_length = context_length(model.config)
        self._head_name, self.vocabulary_size = find_head(model)
        self._model = model
        self._wanted: torch.Tensor | None = None  # tokens that get logits in the next pass, batch rows end to end

    @abstractmethod
    def run(
        self, storage: PagedStorage, batch: Batch, num_logits: Ints, tokens: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The logits after each sequence's last `num_logits` tokens: [sum(num_logits), vocabulary].

        `tokens`, on the device, stands for `batch.tokens` where the host does not know them yet.
        """

    def _adapt(self, kernels: Kernels, layers: list[AttentionLayer]) -> None:
        kernels.adapt(self._model, layers)
        # Not every model takes `logits_to_keep`, but every one has a head.
        self._model.get_submodule(self._head_name).register_forward_pre_hook(self._keep_wanted)

    def _keep_wanted(self, _: object, arguments: tuple[torch.Tensor, ...]) -> torch.Tensor:
        hidden, wanted = arguments[0], self._wanted
        return hidden if wanted is None else hidden.flatten(0, 1)[None, wanted.to(hidden.device)]
