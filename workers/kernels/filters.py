"""Top-k, top-p and min-p, in that order. Each is a lowest score to keep, so ties stay together."""

import numpy as np
import torch

from cachelib.arrays import Bools, Floats, Ints
from cachelib.transfer import upload

LIKELY_NUCLEUS = 256  # most nuclei are smaller, which saves sorting the vocabulary


def apply_filters(scores: torch.Tensor, top_ks: Ints, top_ps: Floats, min_ps: Floats) -> torch.Tensor:
    """`scores` is [rows, vocabulary], with settings for each row. What is filtered out becomes minus infinity."""
    has_top_k = (top_ks > 0) & (top_ks < scores.shape[1])
    if has_top_k.any():
        ranks = np.where(has_top_k, top_ks - 1, 0)
        highest = scores.topk(int(ranks.max()) + 1).values
        scores = _keep_from(scores, highest.gather(1, upload(ranks[:, None], scores.device, torch.long)), has_top_k)
    if (top_ps < 1).any():
        # A row without top-p must not widen the search.
        masses = upload(np.where(top_ps < 1, top_ps, 0)[:, None], scores.device, scores.dtype)
        scores = _keep_from(scores, _nucleus_floors(scores, masses), top_ps < 1)
    if (min_ps > 0).any():
        shares = upload(min_ps[:, None], scores.device, scores.dtype)
        scores = _keep_from(scores, scores.amax(-1, keepdim=True) + shares.log(), min_ps > 0)
    return scores


def _keep_from(scores: torch.Tensor, floors: torch.Tensor, is_filtered: Bools) -> torch.Tensor:
    floors = torch.where(upload(is_filtered[:, None], scores.device), floors, -torch.inf)
    return torch.where(scores < floors, -torch.inf, scores)


def _nucleus_floors(scores: torch.Tensor, masses: torch.Tensor, size: int = LIKELY_NUCLEUS) -> torch.Tensor:
    """[rows, 1]: the score at which the likeliest tokens' probabilities add up to `masses`."""
    # Asking a GPU whether a nucleus is wider would cost more than its sort.
    size = min(size, scores.shape[1]) if scores.is_cpu else scores.shape[1]
    highest = scores.topk(size).values
    running_masses = (highest - scores.logsumexp(-1, keepdim=True)).exp().cumsum(-1)
    num_short = (running_masses < masses).sum(-1, keepdim=True)
    floors = highest.gather(1, num_short.clamp(max=size - 1))
    if size < scores.shape[1] and (is_wider := num_short[:, 0] == size).any():
        floors[is_wider] = _nucleus_floors(scores[is_wider], masses[is_wider], 16 * size)
    return floors
