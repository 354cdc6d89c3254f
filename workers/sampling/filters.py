"""Top-k, top-p and min-p, in that order. Each is a lowest logit to keep, so ties stay together."""

import torch

from workers.messages import Decoding

LIKELY_NUCLEUS = 256  # most nuclei are smaller, which saves sorting the vocabulary


def apply_filters(logits: torch.Tensor, decoding: Decoding) -> torch.Tensor:
    if decoding.top_k is not None and decoding.top_k < logits.shape[1]:
        logits = _keep_from(logits, logits.topk(decoding.top_k).values[:, -1:])
    if decoding.top_p < 1:
        logits = _keep_from(logits, _nucleus_floor(logits, decoding.top_p))
    if decoding.min_p > 0:
        logits = _keep_from(logits, logits.amax(-1, keepdim=True) + logits.new_full((), decoding.min_p).log())
    return logits


def _keep_from(logits: torch.Tensor, floor: torch.Tensor) -> torch.Tensor:
    return logits.masked_fill(logits < floor, -torch.inf)


def _nucleus_floor(logits: torch.Tensor, top_p: float, size: int = LIKELY_NUCLEUS) -> torch.Tensor:
    """[rows, 1]: the logit at which the likeliest tokens' mass reaches `top_p`."""
    # Asking a GPU whether a nucleus is wider would cost more than its sort.
    size = min(size, logits.shape[1]) if logits.is_cpu else logits.shape[1]
    best = logits.topk(size).values
    short = ((best - logits.logsumexp(-1, keepdim=True)).exp().cumsum(-1) < top_p).sum(-1, keepdim=True)
    floor = best.gather(1, short.clamp(max=size - 1))
    if size < logits.shape[1] and (wider := short[:, 0] == size).any():
        floor[wider] = _nucleus_floor(logits[wider], top_p, 16 * size)
    return floor
