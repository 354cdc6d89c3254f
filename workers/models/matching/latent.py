"""Multi-head latent attention (DeepSeek, Kimi), with the expansion of keys and values absorbed into its two ends.

A head's keys and values are linear in one latent for each token. So the key's matrix can be applied to the query, and
the value's to the output. Attention then reads only the latent and the rotary part of the key, which all heads share.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch

from workers.kernels.compare import Noise, op_tolerance, relative_error
from workers.kernels.interface import AttentionLayer
from workers.models.matching.parts import match_linear, or_none, require

NUM_TEST_TOKENS = 4


@dataclass(frozen=True)
class LatentProjections:
    """In the model's dtype, whatever the checkpoint's format. They are a small part of a layer's weights."""

    keys: torch.Tensor  # [heads, key features that are not rotated, latent]
    values: torch.Tensor  # [heads, latent, value features]

    def absorbed_layer(self, expanded: AttentionLayer) -> AttentionLayer:
        _, unrotated_dim, latent_dim = self.keys.shape
        rotary_dim = expanded.shape.key_dim - unrotated_dim
        shape = replace(expanded.shape, num_kv_heads=1, key_dim=rotary_dim, value_dim=latent_dim)
        return replace(expanded, shape=shape, is_latent=True)

    def absorb(self, query: torch.Tensor) -> torch.Tensor:
        """[heads, tokens, unrotated + rotary] to [heads, tokens, rotary + latent]"""
        unrotated, rotary = query.tensor_split([self.keys.shape[1]], dim=-1)
        return torch.cat([rotary, unrotated @ self.keys], dim=-1)

    def expand(self, attended: torch.Tensor) -> torch.Tensor:
        """[tokens, heads, latent] to [tokens, heads, value features]"""
        return (attended.transpose(0, 1) @ self.values).transpose(0, 1)


@or_none
def match_latent(module: Any, dtype: torch.dtype) -> LatentProjections:
    weights, rotary_dim = match_linear(module.kv_b_proj), module.qk_rope_head_dim
    require(rotary_dim > 0)
    # The expansion of the identity is the matrices themselves, however the layer holds them.
    identity = torch.eye(weights.in_features, dtype=dtype, device=weights.device)[None, None]
    keys, values = module.expand_kv(identity, identity.new_zeros(1, 1, weights.in_features, rotary_dim))
    matched = LatentProjections(keys[0, :, :, :-rotary_dim].mT.contiguous(), values[0].contiguous())

    noise = Noise(weights.device)
    latent, rotary = (noise(1, 1, NUM_TEST_TOKENS, dim, dtype=dtype) for dim in (weights.in_features, rotary_dim))
    keys, values = module.expand_kv(latent, rotary)
    shared = rotary[0].expand(len(matched.keys), -1, -1)
    expected = torch.cat([latent[0] @ matched.keys.mT, shared, latent[0] @ matched.values], dim=-1)
    require(relative_error(torch.cat([keys[0], values[0]], dim=-1), expected) <= op_tolerance(dtype, weights))
    return matched


def stop_expanding(module: Any) -> None:
    """Its attention function then gets the rotary part as the keys, and the latent as the values."""
    module.expand_kv = lambda latent, rotary: (rotary, latent)
    del module.kv_b_proj
