"""Attention without a KV cache or a mask, for vision towers and speech encoders."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from cachelib.layout import CacheLayout, LayerShape, blocks_for
from cachelib.storage import PagedStorage
from workers.kernels.cpu.attention import HEAD_DIM_STEP, MAX_HEAD_DIM
from workers.kernels.interface import AttentionLayer, Kernels
from workers.kernels.plan import plan_bidirectional_attention

# In an encoder's pass, unless one input has more. A CPU slows once activations outgrow its caches.
MAX_CPU_TOKENS = 2048


class EncoderAttention:
    """Every token sees all others of its tile, window, image or recording.

    On a CPU our kernel is faster than torch's. It reads pages, so it gets some of its own.
    """

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._storage: PagedStorage | None = None
        self.lengths: list[int] | None = None  # of the images that lie end to end in the pass in progress

    def __call__(self, _: object, *tensors: torch.Tensor, scaling: float | None = None, **unused: Any) -> torch.Tensor:
        """Query, key and value are [batch, heads, tokens, dim]. No token is padding, so there is no mask."""
        if not self.lengths:
            return self._attend(scaling, *tensors[:3])
        by_image = zip(*(tensor.split(self.lengths, dim=2) for tensor in tensors[:3]), strict=True)
        return torch.cat([self._attend(scaling, *parts) for parts in by_image], dim=1)

    def _attend(self, scale: float | None, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        _, heads, num_tokens, dim = query.shape
        if not self._kernels.has_encoder_attention or dim % HEAD_DIM_STEP or dim > MAX_HEAD_DIM:
            return functional.scaled_dot_product_attention(query, key, value, scale=scale).transpose(1, 2)
        layer = AttentionLayer(LayerShape(heads, dim, dim), heads, scale or dim**-0.5)
        if self._storage is None or self._storage.num_pages < blocks_for(num_tokens):
            layout = CacheLayout((layer.shape,), query.dtype, is_int16=self._kernels.has_int16_cache)
            self._storage = PagedStorage(layout, blocks_for(num_tokens), query.device)
        attend = self._kernels.prepare(
            plan_bidirectional_attention(np.array([num_tokens]), self._kernels.tiling), query.device
        )
        pool = self._storage.layers[0]
        return torch.stack([attend(layer, pool, query[row], (key[row], value[row])) for row in range(len(query))])
