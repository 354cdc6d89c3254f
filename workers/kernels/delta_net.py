"""The core of a gated delta net over a flat batch, with its state in the pool: the interface, and the reference.

A short causal convolution with SiLU gives each token a query q, a key k and a value v; q and k get unit length.
Each value head then keeps a matrix S [key_dim, value_dim]:

    S *= exp(-decay_rate * softplus(a + decay_bias));  S += outer(k, sigmoid(b) * (v - k S));  out = q S / sqrt(key_dim)

The reference and the C kernel take tokens one at a time, so their bits do not depend on where a prompt is cut into
runs. On a GPU, long runs take the chunked form: see gpu/delta_net.py.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from cachelib.arrays import Ints, offsets_of
from cachelib.batch import NO_PAGE, StatePages
from cachelib.layout import STATE_UNIT_FLOATS, units_for
from cachelib.storage import StatePool
from cachelib.transfer import upload

LENGTH_EPSILON = 1e-6  # added to the squared length of a query or key
MAX_HEAD_DIM = STATE_UNIT_FLOATS  # a row of a matrix must lie within one unit
RUN_COLUMNS = 4


@dataclass(frozen=True, eq=False)
class DeltaNet:
    """A layer's state is the convolution's last inputs, each padded to whole units, and then the heads' matrices."""

    key_heads: int
    value_heads: int  # a key head serves several that are neighbours
    key_dim: int
    value_dim: int
    taps: torch.Tensor  # float32 [taps, channels], oldest first; the channels are queries, keys and values
    decay_rate: torch.Tensor  # float32 [value_heads]
    decay_bias: torch.Tensor  # float32 [value_heads]

    @property
    def row_floats(self) -> int:
        """From one row of a matrix to the next: a power of two, so that no row crosses into another page."""
        return 1 << (self.value_dim - 1).bit_length()

    @property
    def history_units(self) -> int:
        num_taps, channels = self.taps.shape
        return (num_taps - 1) * units_for(channels)

    @property
    def state_units(self) -> int:
        return self.history_units + units_for(self.value_heads * self.key_dim * self.row_floats)


class StateTables(NamedTuple):
    """A step's `StatePages` on one device, in int32. Tables may have spare rows, which are not read."""

    num_runs: torch.Tensor  # [1]
    runs: torch.Tensor  # [sequences, RUN_COLUMNS]: first token, number of tokens, first row of `after`, number of rows
    before: torch.Tensor  # [sequences, pages of a state]
    after: torch.Tensor  # [states, pages of a state]


def state_arrays(counts: Ints, states: StatePages) -> list[Ints]:
    """The host's side of `StateTables`."""
    runs = np.stack([offsets_of(counts)[:-1], counts, offsets_of(states.num_after)[:-1], states.num_after], axis=1)
    return [np.ascontiguousarray(table, np.int32) for table in ([len(runs)], runs, states.before, states.after)]


def upload_tables(counts: Ints, states: StatePages, device: torch.device) -> StateTables:
    return StateTables(*(upload(array, device) for array in state_arrays(counts, states)))


# (layer, pool, the first unit of the layer's state, tables, qkv [tokens, channels], a and b [tokens, value_heads])
# -> [tokens, value_heads, value_dim] in the dtype of qkv, with zeros for tokens that are in no run
DeltaRule = Callable[[DeltaNet, StatePool, int, StateTables, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def torch_delta_rule(
    layer: DeltaNet,
    pool: StatePool,
    first_unit: int,
    tables: StateTables,
    qkv: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
) -> torch.Tensor:
    """The reference. It loops in Python and waits for the device, so no job runs on it."""
    out = qkv.new_zeros(len(qkv), layer.value_heads, layer.value_dim)
    units = slice(first_unit, first_unit + layer.state_units)
    runs = tables.runs[: int(tables.num_runs)].tolist()
    for sequence, (first_token, count, first_after, num_after) in enumerate(runs):
        before = tables.before[sequence]
        state = pool.units.new_zeros(layer.state_units, STATE_UNIT_FLOATS)
        if before[0] != NO_PAGE:
            state = pool.units[pool.locate(before)[units]]
        history, matrices = _split_state(layer, state)
        for index in range(count):
            token = first_token + index
            out[token] = _advance(layer, history, matrices, qkv[token].float(), a[token].float(), b[token].float())
            if (kept := index - (count - num_after)) >= 0:
                target = pool.locate(tables.after[first_after + kept])[units]
                stored = pool.units[target]  # its padding stays as it is
                for part, new in zip(_split_state(layer, stored), (history, matrices), strict=True):
                    part.copy_(new)
                pool.units[target] = stored
    return out


def _split_state(layer: DeltaNet, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of a layer's units, without their padding: [taps - 1, channels] and [value_heads, key_dim, value_dim]."""
    num_taps, channels = layer.taps.shape
    history = state[: layer.history_units].view(num_taps - 1, -1)[:, :channels]
    rows = state[layer.history_units :].view(-1, layer.row_floats)[: layer.value_heads * layer.key_dim]
    return history, rows[:, : layer.value_dim].unflatten(0, (layer.value_heads, layer.key_dim))


def _advance(
    layer: DeltaNet, history: torch.Tensor, matrices: torch.Tensor, qkv: torch.Tensor, a: torch.Tensor, b: torch.Tensor
) -> torch.Tensor:
    """One token's output. Updates the history and the matrices."""
    window = torch.cat([history, qkv[None]])
    history.copy_(window[1:])
    key_width = layer.key_heads * layer.key_dim
    mixed = functional.silu((window * layer.taps).sum(0))
    query, key = _unit_heads(layer, mixed[:key_width]), _unit_heads(layer, mixed[key_width : 2 * key_width])
    value = mixed[2 * key_width :].view(layer.value_heads, layer.value_dim)

    matrices *= torch.exp(-layer.decay_rate * functional.softplus(a + layer.decay_bias))[:, None, None]
    correction = b.sigmoid()[:, None] * (value - (key * matrices).sum(1))
    matrices += key * correction[:, None]
    out: torch.Tensor = (query * matrices).sum(1) * layer.key_dim**-0.5
    return out


def _unit_heads(layer: DeltaNet, features: torch.Tensor) -> torch.Tensor:
    """[value_heads, key_dim, 1]"""
    heads = features.view(layer.key_heads, layer.key_dim, 1)
    heads = heads * torch.rsqrt(heads.square().sum(1, keepdim=True) + LENGTH_EPSILON)
    return heads.repeat_interleave(layer.value_heads // layer.key_heads, dim=0)
