"""Position embeddings for decoders that count positions themselves, as BART's and Whisper's do."""

from contextlib import suppress
from typing import Any

import torch
from transformers import PreTrainedModel

ORDINARY_TOKEN = 4  # not padding, which some models give no position


class _CapturedError(Exception):
    pass


class PositionTable(torch.nn.Module):
    """Stands in for `embed_positions`. Ignores its arguments, and uses the cache manager's positions."""

    def __init__(self, table: torch.Tensor) -> None:
        super().__init__()
        self._table = table  # [context, width]
        self.positions: torch.Tensor | None = None  # [1, tokens]

    @classmethod
    def install(cls, model: PreTrainedModel, context_length: int) -> "PositionTable | None":
        """Each family has its own offsets and arguments, so the table is what the decoder itself asks for."""
        decoder = model.get_decoder()
        if not hasattr(decoder, "embed_positions"):
            return None
        tables: list[torch.Tensor] = []

        def capture(module: object, arguments: object, output: torch.Tensor) -> None:
            tables.append(output.reshape(context_length, -1).clone())
            raise _CapturedError

        decoder.embed_positions.register_forward_hook(capture)
        with suppress(_CapturedError):
            decoder(input_ids=torch.full((1, context_length), ORDINARY_TOKEN, device=model.device), use_cache=False)
        table = decoder.embed_positions = cls(tables[0])
        return table

    def forward(self, *ignored: Any, **also_ignored: Any) -> torch.Tensor:
        return self._table[:1] if self.positions is None else self._table[self.positions]  # None while tracing
