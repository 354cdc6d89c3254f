"""Measures what quantized weights or a quantized cache cost: it ruins some models and leaves others unharmed."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from cachelib.manager import CacheManager
from cachelib.storage import PagedStorage
from cachelib.tokens import TokenTable
from workers.models.runners.base import ModelRunner
from workers.protocol.engine import QuantizationLoss
from workers.protocol.requests import EncoderInput, ImageInput

CHUNK_TOKENS = 128  # bounds the logits held at once
PASSAGE = (
    "The ferry to the island leaves at a quarter past seven, and in winter it is still dark when the ropes "
    "come off. Most of the passengers are going to work. The teacher marks exercise books at the table by the "
    "heater, the two electricians sleep, and the nurse, who has made the crossing for nineteen years, stands "
    "outside in all weathers. The crossing takes forty minutes when the sea is calm and an hour when it is not. "
    "Last spring the council proposed a bridge. It would cost 86 million, take five years to build, and bring "
    "the journey down to six minutes. The shopkeepers were for it and the fishermen against, and the meeting in "
    "the school hall went on until midnight. In the end the council did what it usually does, and ordered another "
    "report. So the ferry still leaves at a quarter past seven, the teacher still marks her books by the heater, "
    "and the nurse, who voted against the bridge, still stands outside in all weathers."
)


@dataclass(frozen=True)
class Text:
    tokens: Sequence[int]
    scored_from: int = 1  # the tokens before this are only context
    encoder_input: EncoderInput | None = None
    images: Sequence[ImageInput] = ()


@torch.inference_mode()
def measure_loss(
    reference: ModelRunner, runner: ModelRunner, bits: int | None, texts: Iterable[Text]
) -> QuantizationLoss:
    """Of `runner` with a cache of `bits`, against `reference` with an exact one."""
    totals, count = torch.zeros(3, dtype=torch.float64), 0
    for text in texts:
        for (exact, targets), (lossy, _) in zip(
            logprobs(reference, None, text), logprobs(runner, bits, text), strict=True
        ):
            gap = exact - lossy
            sums = [gap.gather(1, targets).sum(), (exact.exp() * gap).sum(), (exact.argmax(1) == lossy.argmax(1)).sum()]
            totals += torch.tensor(list(map(float, sums)))
            count += len(targets)
    on_tokens, divergence, same = (totals / count).clamp(max=50).tolist()
    return QuantizationLoss(math.expm1(on_tokens), math.expm1(divergence), same)


def logprobs(runner: ModelRunner, bits: int | None, text: Text) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """For each chunk, the distribution before each scored token, and those tokens as a column."""
    layout, tokens = replace(runner.layout, bits=bits), list(text.tokens)
    pages = layout.pages_for(len(tokens), text.encoder_input.length if text.encoder_input else 0)
    cache = CacheManager(PagedStorage(layout, pages, runner.device), TokenTable(), prefix_sharing=False)
    sequence = cache.tokens.add(tokens)
    cache.open(sequence, encoder_input=text.encoder_input, images=text.images)
    while (start := cache.ends.item(sequence)) < len(tokens) - 1:
        count = min(CHUNK_TOKENS, len(tokens) - 1 - start)
        if image := cache.image_cut_by(sequence, start + count):
            count = image.end - start
        targets = tokens[max(start + 1, text.scored_from) : start + count + 1]
        logits = runner.run(cache.storage, cache.reserve([sequence], [count]), np.array([len(targets)]))
        cache.commit([sequence], [count])
        yield logits.float().log_softmax(-1), torch.tensor(targets, dtype=torch.long, device=logits.device)[:, None]
