"""The slower paths, for models that compute attention themselves.

The past still lives in the paged KV cache. A stand-in for transformers' cache stores each layer's
new keys and values, and hands back the whole past. Runs of equal length run together, with
their pasts padded on the left, so padding never stands between a row's tokens.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache, PreTrainedModel

from cachelib.arrays import Ints, ranges
from cachelib.batch import Batch
from cachelib.layout import BLOCK_SIZE, CacheLayout, LayerShape
from cachelib.storage import PagedStorage
from cachelib.transfer import upload
from workers.checkpoints.config import names_cache_position
from workers.device import device_number
from workers.kernels.interface import Kernels
from workers.kernels.plan import slots_of
from workers.models.matching.swap import swap_modules
from workers.models.modules import HeadFilter, find_head
from workers.models.runners.base import ModelRunner

MAX_GATHERED_KEYS = 1 << 15  # in one batch
Update = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


class _CacheView(DynamicCache):
    def __init__(self, past: int, exchange: Update) -> None:
        super().__init__()
        self._past, self._exchange = past, exchange

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **unused: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._exchange(key_states, value_states)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._past

    def get_usable_length(self, new_length: int, layer_idx: int = 0) -> int:
        """Remote code written for transformers 4 asks this."""
        return self._past

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._past + query_length, 0


class PaddedRunner(ModelRunner):
    def __init__(self, model: PreTrainedModel, kernels: Kernels, *, one_at_a_time: bool) -> None:
        super().__init__(model)
        self._model = model
        self.path, self._one_at_a_time = "single" if one_at_a_time else "padded", one_at_a_time
        # Remote code swallows a keyword that it does not know, and would run uncached.
        self._parameters = set(inspect.signature(model.forward).parameters)
        self._cache_name = "cache" if "cache" in self._parameters else "past_key_values"
        self._takes_cache_position = names_cache_position(type(model))
        shapes: list[LayerShape] = []

        def record(key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            shapes.append(LayerShape(key.shape[1], key.shape[3], value.shape[3], device=device_number(key)))
            return key, value

        self._forward(torch.zeros(1, 3, dtype=torch.long, device=self.device), torch.arange(3)[None], record)
        if not shapes:
            raise NotImplementedError("it does not keep its past in transformers' cache")
        self.layout = CacheLayout(tuple(shapes), model.dtype)
        head_name, _ = find_head(model)
        swap_modules(model, kernels, model.dtype, model.device)
        self._head = HeadFilter(model.get_submodule(head_name))

    @property
    def attention(self) -> str:
        return "the model's own"

    @torch.inference_mode()
    def run(
        self, storage: PagedStorage, batch: Batch, num_logits: Ints, tokens: torch.Tensor | None = None
    ) -> torch.Tensor:
        if tokens is None:
            tokens = upload(batch.tokens, self.device, torch.long)
        logits: dict[int, torch.Tensor] = {}
        for members in self._group_by_length(batch):
            counts = num_logits[members]
            found = self._run_group(storage, batch, np.array(members), counts, tokens)
            logits.update(zip(members, found.split(counts.tolist()), strict=True))
        return torch.cat([logits[place] for place in range(len(batch.counts))])

    def _group_by_length(self, batch: Batch) -> list[list[int]]:
        """Places in the batch; the first of each group has the longest past."""
        counts, ends = batch.counts, batch.starts + batch.counts
        groups: list[list[int]] = []
        for place in np.lexsort((-ends, counts)).tolist():
            is_alike = groups and not self._one_at_a_time and counts[groups[-1][0]] == counts[place]
            if is_alike and ends[groups[-1][0]] * (len(groups[-1]) + 1) <= MAX_GATHERED_KEYS:
                groups[-1].append(place)
            else:
                groups.append([place])
        return groups

    def _run_group(
        self, storage: PagedStorage, batch: Batch, members: Ints, num_logits: Ints, tokens: torch.Tensor
    ) -> torch.Tensor:
        length = int(batch.counts[members[0]])
        ends = batch.starts[members] + length
        positions = (ends - ends[0])[:, None] + np.arange(ends[0])  # [rows, width]
        # Padding repeats the first token's slot, since stale slots may hold NaN. [groups, rows, width]
        tables = batch.block_tables.swapaxes(0, 1)
        slots = upload(
            np.stack([slots_of(table, members[:, None], positions.clip(0)) for table in tables]), self.device
        )
        pages, offsets = slots // BLOCK_SIZE, slots % BLOCK_SIZE
        pools = iter(storage.layers)

        def exchange(key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            pool = next(pools)
            everything = pages[pool.group].to(pool.device), offsets[pool.group].to(pool.device)
            new_pages, new_offsets = (indices[:, -length:].flatten() for indices in everything)
            pool.write(new_pages, new_offsets, key.transpose(0, 1).flatten(1, 2), value.transpose(0, 1).flatten(1, 2))
            return pool.keys.read(*everything).transpose(1, 2), pool.values.read(*everything).transpose(1, 2)

        row_ends = length * np.arange(1, len(members) + 1)
        self._head.wanted = upload(ranges(row_ends - num_logits, num_logits), self.device)
        rows = tokens[upload(batch.offsets[members, None] + np.arange(length), self.device)]
        return self._forward(rows, torch.from_numpy(positions), exchange)[0].to(self.layout.dtype)

    def _forward(self, tokens: torch.Tensor, positions: torch.Tensor, exchange: Update) -> torch.Tensor:
        """`positions` covers past and new tokens, and is negative in the padding."""
        past = positions.shape[1] - tokens.shape[1]
        inputs = {"attention_mask": (positions >= 0).long()}
        if "position_ids" in self._parameters:
            inputs["position_ids"] = positions[:, past:]
        if self._takes_cache_position:
            inputs["cache_position"] = positions[0, past:]
        arguments: dict[str, Any] = {name: upload(tensor, self.device) for name, tensor in inputs.items()}
        arguments["input_ids"] = tokens
        arguments[self._cache_name] = _CacheView(past, exchange)
        logits: torch.Tensor = self._model(**arguments, use_cache=True).logits
        return logits
