"""The slower paths, for models that compute attention themselves.

The state still lives in the paged cache. A stand-in for transformers' cache stores each layer's
new keys and values, and hands back the whole past. Segments of equal length run together, with
their pasts padded on the left, so padding never stands between a row's tokens.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from cachelib.layout import BLOCK_SIZE, CacheLayout, LayerShape
from cachelib.sequence import Segment
from cachelib.storage import PagedStorage
from workers.kernels.interface import Kernels
from workers.kernels.plan import slots_of
from workers.models.memory import device_number
from workers.models.runner import ModelRunner, last_tokens
from workers.models.support import names_cache_position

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
    attention = "the model's own"

    def __init__(self, model: PreTrainedModel, kernels: Kernels, *, one_at_a_time: bool) -> None:
        super().__init__(model)
        self.path, self._one_at_a_time = "single" if one_at_a_time else "padded", one_at_a_time
        # Remote code swallows a keyword that it does not know, and would run uncached.
        self._parameters = set(inspect.signature(model.forward).parameters)
        self._cache_name = "cache" if "cache" in self._parameters else "past_key_values"
        self._takes_cache_position = names_cache_position(type(model))
        shapes: list[LayerShape] = []

        def record(key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            shapes.append(LayerShape(key.shape[1], key.shape[3], value.shape[3], device=device_number(key)))
            return key, value

        self._forward(torch.zeros(1, 3, dtype=torch.long), torch.arange(3)[None], record)
        if not shapes:
            raise NotImplementedError("it does not keep its past in transformers' cache")
        self.layout = CacheLayout(tuple(shapes), model.dtype)
        self._adapt(kernels, [])

    @torch.inference_mode()
    def run(self, storage: PagedStorage, segments: Sequence[Segment], num_logits: Sequence[int]) -> torch.Tensor:
        logits: dict[int, torch.Tensor] = {}
        for batch in self._batches(segments):
            counts = [num_logits[index] for index in batch]
            found = self._run_batch(storage, [segments[index] for index in batch], counts)
            logits.update(zip(batch, found.split(counts), strict=True))
        return torch.cat([logits[index] for index in range(len(segments))])

    def _batches(self, segments: Sequence[Segment]) -> list[list[int]]:
        batches: list[list[int]] = []
        for index in sorted(range(len(segments)), key=lambda i: (len(segments[i].tokens), -segments[i].end)):
            longest = segments[batches[-1][0]] if batches and not self._one_at_a_time else None
            is_alike = longest is not None and len(longest.tokens) == len(segments[index].tokens)
            if longest and is_alike and longest.end * (len(batches[-1]) + 1) <= MAX_GATHERED_KEYS:
                batches[-1].append(index)
            else:
                batches.append([index])
        return batches

    def _run_batch(self, storage: PagedStorage, segments: list[Segment], num_logits: list[int]) -> torch.Tensor:
        length, width = len(segments[0].tokens), segments[0].end
        positions = torch.tensor([segment.end - width for segment in segments])[:, None] + torch.arange(width)
        # Padding repeats the first token's slot, since stale slots may hold NaN. [groups, rows, width]
        rows = list(zip(segments, positions.clamp(min=0).tolist(), strict=True))
        groups = range(len(storage.layout.groups))
        slots = torch.tensor([[slots_of(segment.tables[g], row) for segment, row in rows] for g in groups])
        pages, offsets = slots.to(self.device) // BLOCK_SIZE, slots.to(self.device) % BLOCK_SIZE
        pools = iter(storage.layers)

        def exchange(key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            pool = next(pools)
            everything = pages[pool.group].to(pool.device), offsets[pool.group].to(pool.device)
            new_pages, new_offsets = (indices[:, -length:].flatten() for indices in everything)
            pool.write(new_pages, new_offsets, key.transpose(0, 1).flatten(1, 2), value.transpose(0, 1).flatten(1, 2))
            return pool.keys.read(*everything).transpose(1, 2), pool.values.read(*everything).transpose(1, 2)

        wanted = last_tokens(range(length, length * len(segments) + 1, length), num_logits)
        self._wanted = torch.tensor(wanted, dtype=torch.long, device=self.device)
        return self._forward(torch.tensor([segment.tokens for segment in segments]), positions, exchange)[0].float()

    def _forward(self, tokens: torch.Tensor, positions: torch.Tensor, exchange: Update) -> torch.Tensor:
        """`positions` covers past and new tokens, and is negative in the padding."""
        past = positions.shape[1] - tokens.shape[1]
        inputs = {"input_ids": tokens, "attention_mask": (positions >= 0).long()}
        if "position_ids" in self._parameters:
            inputs["position_ids"] = positions[:, past:]
        if self._takes_cache_position:
            inputs["cache_position"] = positions[0, past:]
        arguments: dict[str, Any] = {name: tensor.to(self.device) for name, tensor in inputs.items()}
        arguments[self._cache_name] = _CacheView(past, exchange)
        logits: torch.Tensor = self._model(**arguments, use_cache=True).logits
        return logits
