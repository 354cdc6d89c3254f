"""Runs whole texts through a model whose tokens see later ones too, such as BERT. It needs no KV cache between steps.

The model's own code always gets a padded batch, so each family's positions, token types and head stay its own. On the
flat path, the padding is taken out before the first layer and put back after the last.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from cachelib.arrays import Ints, ranges
from cachelib.layout import BLOCK_SIZE, CacheLayout, LayerShape
from cachelib.storage import PagedStorage
from cachelib.transfer import upload
from workers.checkpoints.config import ModelPath
from workers.kernels.interface import AttentionLayer, Kernels, StepAttention
from workers.kernels.plan import plan_bidirectional_attention
from workers.models.heads import Projection
from workers.models.hooks import WITH_MASK_RULES, MaskRule, route_attention
from workers.models.matching.swap import swap_modules
from workers.models.runners.base import Runner
from workers.protocol.requests import Request

# Their layers see positions only through `position_embeddings`, and attend through transformers' interface.
FLAT_FAMILIES = {"bert", "roberta", "xlm-roberta", "camembert", "distilbert", "electra", "modernbert"}


class Text(NamedTuple):
    tokens: Sequence[int]
    second_start: int = 0  # see `Pooling`

    @classmethod
    def of(cls, request: Request) -> "Text":
        return cls(request.prompt, request.pooling.second_text_start if request.pooling else 0)


class Encoded(NamedTuple):
    states: torch.Tensor  # [tokens, width], with the texts end to end
    logits: torch.Tensor | None  # [texts, labels], of a classifier


def padded_inputs(model: PreTrainedModel, texts: Sequence[Text]) -> dict[str, torch.Tensor]:
    lengths = np.array([len(text.tokens) for text in texts])
    positions = np.arange(lengths.max())
    is_real = positions < lengths[:, None]
    ids = np.full(is_real.shape, getattr(model.config, "pad_token_id", None) or 0)
    ids[is_real] = np.concatenate([text.tokens for text in texts])
    arrays = {"input_ids": ids, "attention_mask": is_real}
    if any(text.second_start for text in texts):
        starts = np.array([text.second_start or len(positions) for text in texts])
        arrays["token_type_ids"] = is_real & (positions >= starts[:, None])
    return {name: upload(array.astype(np.int64), model.device) for name, array in arrays.items()}


def plain_forward(model: PreTrainedModel, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The final states, [texts, longest, width], and a classifier's logits."""
    states: list[torch.Tensor] = []
    with model.base_model.register_forward_hook(lambda _, __, output: states.append(output[0])):
        output = model(**inputs)
    return states[0] if states else output[0], getattr(output, "logits", None)


class EncoderRunner(Runner):
    projection: Projection

    def __init__(self, model: PreTrainedModel, kernels: Kernels, path: ModelPath) -> None:
        super().__init__(model)
        self.path, self._model, self._kernels = path, model, kernels
        self._storage: PagedStorage | None = None  # the kernels read keys and values from pages
        self._reaches: dict[nn.Module, int | None] = {}  # by attention module
        # Of the pass in progress.
        self._lengths: Ints = np.zeros(0, np.int64)
        self._real = torch.zeros(0)  # where its tokens lie in the padded batch
        self._steps: dict[int | None, StepAttention] = {}  # by reach
        swap_modules(model.base_model, kernels, model.dtype, model.device)
        if path == "flat":
            route_attention(model, self._attend, WITH_MASK_RULES)
            layers = max((module for module in model.modules() if isinstance(module, nn.ModuleList)), key=len)
            for layer in layers:
                layer.register_forward_pre_hook(partial(self._unpad, layer is layers[0]), with_kwargs=True)
            layers[-1].register_forward_hook(self._pad)

    @property
    def attention(self) -> str:
        return self._kernels.name if self.path == "flat" else "the model's own"

    @torch.inference_mode()
    def run(self, texts: Sequence[Text]) -> Encoded:
        self._lengths, self._steps = np.array([len(text.tokens) for text in texts]), {}
        self._real = upload(ranges(np.arange(len(texts)) * self._lengths.max(), self._lengths), self.device, torch.long)
        states, logits = plain_forward(self._model, padded_inputs(self._model, texts))
        return Encoded(states.flatten(0, 1).index_select(0, self._real), logits)

    def _unpad(self, is_first: bool, _: object, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        def flat(padded: torch.Tensor) -> torch.Tensor:
            places = self._real if len(padded) > 1 else self._real % padded.shape[1]  # one row may stand for all
            return padded.flatten(0, 1).index_select(0, places)[None]

        if angles := options.get("position_embeddings"):
            options = options | {"position_embeddings": tuple(map(flat, angles))}
        return (flat(arguments[0]), *arguments[1:]) if is_first else arguments, options

    def _pad(self, _: object, arguments: object, flat: torch.Tensor) -> torch.Tensor:
        padded = flat.new_zeros(len(self._lengths), int(self._lengths.max()), flat.shape[2])
        padded.flatten(0, 1).index_copy_(0, self._real, flat[0])
        return padded

    def _attend(
        self,
        module: nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: MaskRule | None,
        scaling: float | None = None,
        **unused: Any,
    ) -> torch.Tensor:
        """The tensors are [1, heads, tokens, dim]."""
        _, heads, _, dim = query.shape
        is_new = module not in self._reaches
        if is_new:
            self._reaches[module] = self._reach_of(mask)
        reach = self._reaches[module]
        window = None if reach is None else 2 * reach + 1
        layer = AttentionLayer(LayerShape(heads, dim, dim), heads, scaling or dim**-0.5, window)
        if is_new:
            self._kernels.check_attention(layer)
            self._steps.clear()  # that may have changed the tiling
        if reach not in self._steps:
            plan = plan_bidirectional_attention(self._lengths, self._kernels.tiling, reach)
            self._steps[reach] = self._kernels.prepare(plan, self.device)
        num_pages = int((-(-self._lengths // BLOCK_SIZE)).sum())
        if self._storage is None or self._storage.num_pages < num_pages:
            layout = CacheLayout((layer.shape,), query.dtype, is_int16=self._kernels.has_int16_cache)
            self._storage = PagedStorage(layout, 2 * num_pages, self.device)
        return self._steps[reach](layer, self._storage.layers[0], query[0], (key[0], value[0]))[None]

    def _reach_of(self, mask: MaskRule | None) -> int | None:
        """How far a token sees to each side, if not to the ends."""
        if mask is None:
            return None
        first, keys = torch.zeros(1, dtype=torch.long), torch.arange(self.context_length)
        is_visible = mask.is_visible(first, first, first, keys)
        return None if is_visible.all() else int(is_visible.sum()) - 1
