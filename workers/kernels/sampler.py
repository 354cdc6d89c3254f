"""Chooses a token for each draw: what the engine asks of a sampler, and the reference in plain torch.

Sampling is Gumbel-max in two stages: a group of tokens by the group's total probability, then a
token within it. That is the exact distribution from some hundreds of random numbers a token, not
one for every entry of the vocabulary. Unlike a walk along the cumulative distribution, it gives
the same token for scores that differ slightly: after rounding, or from an assistant.
"""

from dataclasses import dataclass, fields
from typing import Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch import nn

from cachelib.arrays import Floats, Ints
from cachelib.transfer import upload
from workers.kernels.filters import apply_filters
from workers.kernels.gumbel import gumbel_noise

NO_TOKEN = -1
NO_MASK = -1
GROUP_SIZE = 256
MAX_SCRATCH_SCORES = 1 << 23  # bounds the copies of the scores, however many draws read them


@dataclass(frozen=True)
class SamplingBatch:
    """Host arrays with an entry for each draw. Several draws may read one row of scores."""

    rows: Ints  # of the scores
    temperatures: Floats  # float32; 0 is greedy, and any other is at least float32's tiny
    top_ks: Ints  # 0 for none
    top_ps: Floats
    min_ps: Floats
    noise_keys: npt.NDArray[np.uint64]
    positions: Ints  # tokens generated before this one
    mask_rows: Ints  # of `masks`, or NO_MASK
    # [masks, words]: bit t % 32 of word t // 32 allows token t. It may cover more tokens than the scores.
    masks: npt.NDArray[np.uint32]

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, draws: Ints) -> "SamplingBatch":
        per_draw = {field.name: getattr(self, field.name)[draws] for field in fields(self) if field.name != "masks"}
        return SamplingBatch(**per_draw, masks=self.masks)


class Sampler(Protocol):
    name: str

    def sample(self, scores: torch.Tensor, batch: SamplingBatch) -> torch.Tensor:
        """Returns int64 [draws] on the scores' device, without waiting for it.

        `scores` is [rows, vocabulary], of any float dtype, with unit stride along a row, and is left unchanged.
        A draw gets NO_TOKEN if its best allowed score is not finite, or an allowed one is NaN.
        """

    def log_totals(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """float32 [rows] twice: each row's highest logit, and log(sum(exp(logits - highest))).

        A row's bits do not depend on the other rows.
        """


class TorchSampler:
    name = "torch"

    def sample(self, scores: torch.Tensor, batch: SamplingBatch) -> torch.Tensor:
        tokens = torch.empty(len(batch), dtype=torch.long, device=scores.device)
        is_greedy, step = batch.temperatures == 0, _rows_at_once(scores)
        for alike in (np.flatnonzero(is_greedy), np.flatnonzero(~is_greedy)):
            for start in range(0, len(alike), step):
                draws = alike[start : start + step]
                tokens[upload(draws, scores.device)] = _pick(scores, batch.select(draws))
        return tokens

    def log_totals(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        highest, step = logits.amax(-1).float(), _rows_at_once(logits)
        parts = zip(logits.split(step), highest.split(step), strict=True)
        totals = [_sum_by_halves((rows - shifts[:, None]).exp_()) for rows, shifts in parts]
        return highest, torch.cat(totals).log()


def _rows_at_once(scores: torch.Tensor) -> int:
    return max(MAX_SCRATCH_SCORES // scores.shape[1], 1)


def _pick(all_scores: torch.Tensor, batch: SamplingBatch) -> torch.Tensor:
    """The draws are all greedy, or all sampled."""
    device = all_scores.device
    scores = _apply_masks(all_scores[upload(batch.rows, device, torch.long)].float(), batch)
    groups = _grouped(scores)
    group_highest = groups.amax(-1)
    highest = group_highest.amax(-1, keepdim=True)
    if batch.temperatures[0] == 0:
        tokens = _argmax_in_two_stages(groups, group_highest, 0)
    else:
        # Shifted first, so that a tiny temperature cannot overflow.
        scaled = (scores - highest) / upload(batch.temperatures[:, None], device, torch.float32)
        groups = _grouped(apply_filters(scaled, batch.top_ks, batch.top_ps, batch.min_ps))
        noise = upload(gumbel_noise(batch.noise_keys, batch.positions, GROUP_SIZE + groups.shape[1]), device)
        tokens = _argmax_in_two_stages(groups, groups.logsumexp(-1) + noise[:, GROUP_SIZE:], noise[:, :GROUP_SIZE])
    return torch.where(highest[:, 0].isfinite(), tokens, NO_TOKEN)


def _apply_masks(scores: torch.Tensor, batch: SamplingBatch) -> torch.Tensor:
    is_masked = batch.mask_rows != NO_MASK
    if not is_masked.any():
        return scores
    forbidden_bits = ~batch.masks[batch.mask_rows]
    forbidden_bits[~is_masked] = 0
    forbidden = np.unpackbits(forbidden_bits.view(np.uint8), axis=1, count=scores.shape[1], bitorder="little")
    return torch.where(upload(forbidden.view(np.bool_), scores.device), -torch.inf, scores)


def _grouped(scores: torch.Tensor) -> torch.Tensor:
    """[rows, groups, GROUP_SIZE]"""
    if spare := -scores.shape[1] % GROUP_SIZE:
        scores = nn.functional.pad(scores, (0, spare), value=-torch.inf)
    return scores.reshape(len(scores), -1, GROUP_SIZE)


def _argmax_in_two_stages(
    groups: torch.Tensor, group_scores: torch.Tensor, token_noise: torch.Tensor | int
) -> torch.Tensor:
    """Without noise this is a plain argmax, and several times faster than torch's on a CPU."""
    group = group_scores.argmax(-1)
    members = groups[torch.arange(len(groups), device=groups.device), group]
    return group * GROUP_SIZE + (members + token_noise).argmax(-1)


def _sum_by_halves(values: torch.Tensor) -> torch.Tensor:
    """Each row's sum; overwrites `values`. The order of torch's own sum depends on the number of rows."""
    width = values.shape[1]
    while width > 1:
        half = width // 2
        values[:, :half] += values[:, width - half : width]
        width -= half
    return values[:, 0].clone()  # a view would keep all of `values` alive
