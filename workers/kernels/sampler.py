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

from cachelib.arrays import Bools, Floats, Ints
from cachelib.transfer import upload

NO_TOKEN = -1
NO_MASK = -1
GROUP_SIZE = 256
MAX_SCRATCH_SCORES = 1 << 23  # bounds the copies of the scores, however many draws read them

LIKELY_NUCLEUS = 256  # most nuclei are smaller, which saves sorting the vocabulary

Words = npt.NDArray[np.uint64]
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)

# A draw's 32-bit words. `Draw` in cpu/sampler.c has the same layout.
NOISE_KEY_LOW, NOISE_KEY_HIGH, ROW, POSITION, TOP_K, MASK_ROW, TEMPERATURE, TOP_P, MIN_P = range(9)
DRAW_WORDS = 10  # even, which aligns the noise keys
MAX_TOP_K = 2**31 - 1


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


def apply_filters(scores: torch.Tensor, top_ks: Ints, top_ps: Floats, min_ps: Floats) -> torch.Tensor:
    """Top-k, top-p and min-p, in that order. Each is a lowest score to keep, so ties stay together.

    `scores` is [rows, vocabulary], with settings for each row. What is filtered out becomes minus infinity.
    """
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


def gumbel_noise(keys: Words, positions: Ints, width: int) -> npt.NDArray[np.float32]:
    """[len(keys), width]. The sampler kernels make the same numbers. Changing them changes every user's samples."""
    streams = _split_mix(keys, positions.astype(np.uint64))
    bits = _split_mix(streams[:, None], np.arange(width, dtype=np.uint64))
    uniform = ((bits >> np.uint64(12)) + 0.5) * 2.0**-52  # strictly between 0 and 1
    return (-np.log(-np.log(uniform))).astype(np.float32)


def _split_mix(state: Words, index: Words) -> Words:
    """Output number `index` of the SplitMix64 generator that starts at `state`."""
    bits = state + (index + np.uint64(1)) * _GOLDEN_RATIO
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def stage_draws(batch: SamplingBatch) -> npt.NDArray[np.int32]:
    """The draws, and then the masks."""
    size = len(batch) * DRAW_WORDS
    staged = np.empty(size + batch.masks.size, np.int32)
    integers = staged[:size].reshape(-1, DRAW_WORDS)
    integers.view(np.uint64)[:, NOISE_KEY_LOW] = batch.noise_keys
    integers[:, ROW] = batch.rows
    integers[:, POSITION] = batch.positions
    integers[:, TOP_K] = np.minimum(batch.top_ks, MAX_TOP_K)
    integers[:, MASK_ROW] = batch.mask_rows
    floats = integers.view(np.float32)
    floats[:, TEMPERATURE] = batch.temperatures
    floats[:, TOP_P] = batch.top_ps
    floats[:, MIN_P] = batch.min_ps
    staged[size:] = batch.masks.view(np.int32).ravel()
    return staged


def check_draws(batch: SamplingBatch, scores: torch.Tensor) -> None:
    """A kernel reads wherever it is told to."""
    num_rows, vocabulary = scores.shape
    num_masks, mask_words = batch.masks.shape
    if scores.stride(1) != 1:
        raise ValueError("a row of scores must be dense")
    if batch.rows.min(initial=0) < 0 or batch.rows.max(initial=-1) >= num_rows:
        raise ValueError(f"a draw reads outside the {num_rows} rows of scores")
    if batch.mask_rows.max(initial=NO_MASK) >= num_masks or (num_masks and 32 * mask_words < vocabulary):
        raise ValueError(f"{num_masks} masks of {mask_words} words do not cover the draws")
