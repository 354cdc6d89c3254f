"""Chooses a token for each row of logits.

Sampling is Gumbel-max in two stages: a group of tokens by the group's total probability, then a
token within it. That is the exact distribution from some hundreds of random numbers a token, not
one for every entry of the vocabulary. Unlike a walk along the cumulative distribution, it gives
the same token for logits that differ slightly: after rounding, or from an assistant.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from workers.messages import Decoding
from workers.sampling.filters import apply_filters
from workers.sampling.noise import gumbel_noise
from workers.sampling.rules import Draw, apply_rules
from cachelib.transfer import upload

GROUP_SIZE = 256
DRAWS_AT_ONCE = 256  # bounds the scratch copies of the logits, whatever `n` is


class Pick(NamedTuple):
    token: int
    logprob: float | None  # under the model itself, before penalties, temperature and filters
    is_valid: bool  # false if the logits were not numbers, or every token was ruled out


def pick_tokens(
    logits: torch.Tensor, rows: Sequence[int], draws: Sequence[Draw], *, with_logprobs: bool = False
) -> list[Pick]:
    """Draw number i picks from `logits[rows[i]]`."""
    by_decoding: dict[Decoding, list[int]] = {}
    for index, draw in enumerate(draws):
        by_decoding.setdefault(draw.decoding, []).append(index)
    order, found = [], []
    for decoding, indices in by_decoding.items():
        for start in range(0, len(indices), DRAWS_AT_ONCE):
            batch = indices[start : start + DRAWS_AT_ONCE]
            own_logits = _select(logits, [rows[index] for index in batch])
            own_draws = [draws[index] for index in batch]
            found.append(_pick(own_logits, own_draws, decoding, with_logprobs or decoding.logprobs))
            order += batch
    picks = dict(zip(order, torch.cat(found).tolist(), strict=True)) if found else {}
    return [
        Pick(int(token), logprob if with_logprobs or draw.decoding.logprobs else None, math.isfinite(best))
        for index, draw in enumerate(draws)
        for token, logprob, best in [picks[index]]
    ]


def _select(logits: torch.Tensor, rows: list[int]) -> torch.Tensor:
    is_run = rows == list(range(rows[0], rows[0] + len(rows)))
    return logits[rows[0] : rows[-1] + 1] if is_run else logits[upload(rows, logits.device)]  # a slice is not copied


def _pick(logits: torch.Tensor, draws: list[Draw], decoding: Decoding, with_logprobs: bool) -> torch.Tensor:
    """[draws, 3]: the token, its log-probability if wanted, and the best score. Float32 holds any token exactly."""
    scores = apply_rules(logits, draws, decoding)
    groups = _grouped(scores)
    group_best = groups.amax(-1)
    best = group_best.amax(-1, keepdim=True)
    if decoding.temperature == 0:
        tokens = _argmax_in_two_stages(groups, group_best, 0)
    else:
        # Shifted first, so that a tiny temperature cannot overflow.
        temperature = max(decoding.temperature, torch.finfo(scores.dtype).tiny)
        groups = _grouped(apply_filters((scores - best) / temperature, decoding))
        keys, positions = [draw.noise_key for draw in draws], [draw.num_generated for draw in draws]
        noise = upload(gumbel_noise(keys, positions, GROUP_SIZE + groups.shape[1]), logits.device)
        tokens = _argmax_in_two_stages(groups, groups.logsumexp(-1) + noise[:, GROUP_SIZE:], noise[:, :GROUP_SIZE])

    tokens = tokens[:, None]
    logprobs = logits.gather(1, tokens) - logits.logsumexp(-1, keepdim=True) if with_logprobs else best
    return torch.cat([tokens.float(), logprobs, best], dim=1)


def _grouped(scores: torch.Tensor) -> torch.Tensor:
    """[rows, groups, GROUP_SIZE]"""
    if spare := -scores.shape[1] % GROUP_SIZE:
        scores = torch.nn.functional.pad(scores, (0, spare), value=-math.inf)
    return scores.reshape(len(scores), -1, GROUP_SIZE)


def _argmax_in_two_stages(
    groups: torch.Tensor, group_scores: torch.Tensor, token_noise: torch.Tensor | int
) -> torch.Tensor:
    """Without noise this is a plain argmax, and several times faster than torch's on a CPU."""
    group = group_scores.argmax(-1)
    members = groups[torch.arange(len(groups), device=groups.device), group]
    return group * GROUP_SIZE + (members + token_noise).argmax(-1)
