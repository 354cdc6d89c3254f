"""Llama's kind of attention block, with one product for queries, keys and values, and positions applied in place."""

import ctypes
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from workers.kernels.cpu.library import address
from workers.kernels.cpu.linear import Layer, PackedLinear, joined, layer_of

PARTS = ("q_proj", "k_proj", "v_proj", "o_proj")
Positions = tuple[torch.Tensor, torch.Tensor]  # cos and sin: [1, tokens, head_dim]


class RotaryAttention(nn.Module):
    def __init__(self, library: ctypes.CDLL, original: Any, layers: list[Layer]) -> None:
        super().__init__()
        self._library, self._dim = library, original.head_dim
        self._heads = [getattr(original, name).out_features // self._dim for name in PARTS[:3]]
        self._attend: Callable[..., torch.Tensor] = original.shardgen_attend
        self.inputs, self.output = PackedLinear(library, joined(layers[:3])), PackedLinear(library, layers[3])

    def forward(
        self, hidden_states: torch.Tensor, position_embeddings: Positions, *_: Any, **unused: Any
    ) -> tuple[torch.Tensor, None]:
        tokens, (cos, sin) = hidden_states.shape[1], (each.contiguous() for each in position_embeddings)
        if len(hidden_states) != 1 or not cos.shape == sin.shape == (1, tokens, self._dim):
            raise ValueError(f"rotary positions of shape {tuple(cos.shape)} do not fit {tuple(hidden_states.shape)}")
        heads = self.inputs(hidden_states)
        sizes = tokens, heads.shape[2], sum(self._heads[:2]), self._dim
        self._library.rotate_halves(address(heads), address(cos), address(sin), *sizes, torch.get_num_threads())
        attended = self._attend(self, *heads.view(1, tokens, -1, self._dim).transpose(1, 2).split(self._heads, dim=1))
        return self.output(attended.view(1, tokens, -1)), None


def fuse_attention(module: Any, library: ctypes.CDLL, inputs_for: Callable[[int], torch.Tensor]) -> nn.Module | None:
    """None unless the module does just what `RotaryAttention` does, to the inputs of its width."""
    children = dict(module.named_children())
    layers = [layer for name in PARTS if (layer := layer_of(children.get(name)))]
    arguments = list(inspect.signature(module.forward).parameters)[:2] if layers else []
    is_alike = len(layers) == len(children) == len(PARTS) and arguments == ["hidden_states", "position_embeddings"]
    if not (is_alike and hasattr(module, "shardgen_attend")):
        return None
    attend = module.shardgen_attend
    try:
        is_plain = _is_plain(module, inputs_for(module.q_proj.in_features))
    except (TypeError, AttributeError, KeyError, ValueError, RuntimeError):  # it needs more, such as positions
        is_plain = False
    finally:
        module.shardgen_attend = attend
    return RotaryAttention(library, module, layers) if is_plain else None


def _is_plain(module: Any, inputs: torch.Tensor) -> bool:
    tokens, dim = inputs.shape[1], module.head_dim
    seen: list[torch.Tensor] = []
    angles = torch.linspace(0, 99, tokens * dim // 2).view(1, tokens, -1).repeat(1, 1, 2)
    attended = torch.linspace(-9, 9, tokens * module.o_proj.in_features).view(1, tokens, -1, dim)

    def record(_: object, *tensors: torch.Tensor, **options: Any) -> torch.Tensor:
        seen.extend(tensors[:3])
        return attended

    def rotated(heads: torch.Tensor) -> torch.Tensor:
        low, high = heads.chunk(2, dim=-1)
        return heads * angles.cos() + torch.cat([-high, low], dim=-1) * angles.sin()

    module.shardgen_attend = record
    out, _ = module(hidden_states=inputs, position_embeddings=(angles.cos(), angles.sin()), attention_mask=None)
    query, key, value = (getattr(module, name)(inputs).view(1, tokens, -1, dim).transpose(1, 2) for name in PARTS[:3])
    expected = rotated(query), rotated(key), value, module.o_proj(attended.flatten(2))
    return all(torch.equal(*pair) for pair in zip([*seen, out], expected, strict=True))
