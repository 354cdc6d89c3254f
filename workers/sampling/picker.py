"""Joins each sequence's settings, rules and grammar into one call of the sampler."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import numpy.typing as npt
import torch

from cachelib.arrays import Ints
from cachelib.transfer import upload
from workers.kernels.sampler import NO_MASK, Sampler, SamplingBatch
from workers.protocol.requests import MAX_TOP_LOGPROBS
from workers.sampling.grammar import Guides
from workers.sampling.rules import Draws, apply_rules, forced_tokens
from workers.sequence import Sequence, SequenceGroup, SequenceTable

NO_MASKS = np.zeros((0, 0), np.uint32)


class Picker:
    def __init__(self, sampler: Sampler, guides: Guides, sequences: SequenceTable) -> None:
        self.sampler, self.guides, self._sequences = sampler, guides, sequences

    def start(self, sequence: Sequence) -> None:
        """Call it before a sequence's first pick."""
        self._sequences.noise_keys[sequence.id] = _noise_key(sequence.group, sequence.sample_index)
        sequence.guide = self.guides.for_sequence(sequence.group.decoding)

    def pick(
        self,
        logits: torch.Tensor,
        draws: Draws,
        *,
        with_logprobs: bool,
        with_top_logprobs: bool = False,
        more_samples: Mapping[int, range] = {},
    ) -> torch.Tensor:
        """[1, picks] of tokens or NO_TOKEN, on the device; or [2, picks] with their log-probabilities.

        `with_top_logprobs` adds a row for each of the likeliest tokens, and then one for each one's log-probability.
        All are under the model itself, before biases, penalties, temperature and filters. `more_samples` gives, for
        some draws, the indices of further samples to pick from the same logits. Their picks come last.
        """
        batch = self._sampling_batch(draws)
        scores = apply_rules(logits, draws, self._sequences)
        if more_samples:
            batch, draws = self._with_more_samples(batch, draws, more_samples)
        tokens = self._with_forced(self.sampler.sample(scores, batch), draws)
        if not with_logprobs:
            return tokens[None]
        rows = upload(batch.rows, logits.device)
        highest, log_totals = self.sampler.log_totals(logits)
        logprobs = logits[rows, tokens.clamp(min=0)].float() - highest[rows] - log_totals[rows]
        picks = torch.stack([tokens.float(), logprobs])  # float32 holds any token exactly
        if not with_top_logprobs:
            return picks
        # The count is fixed, so that what other rows ask for cannot change how a tie is broken.
        top_logits, top_tokens = logits.topk(min(MAX_TOP_LOGPROBS, logits.shape[1]))
        top_logprobs = top_logits.float() - highest[:, None] - log_totals[:, None]
        return torch.cat([picks, top_tokens[rows].T.float(), top_logprobs[rows].T])

    def _with_forced(self, tokens: torch.Tensor, draws: Draws) -> torch.Tensor:
        """Replaces the model's picks with the forced tokens that end its reasoning."""
        reasoning_states = self._sequences.reasoning_states[draws.ids]
        offsets = draws.positions - reasoning_states["end"]
        places = np.flatnonzero((offsets >= 0) & (draws.positions < reasoning_states["forced_end"])).tolist()
        if not places:
            return tokens
        forced = [self._sequences[draws.ids.item(place)].reasoning.forced[offsets.item(place)] for place in places]
        return tokens.index_copy(0, upload(places, tokens.device), upload(forced, tokens.device))

    def _sampling_batch(self, draws: Draws) -> SamplingBatch:
        settings, ids = self._sequences.settings, draws.ids
        mask_rows, masks = self._grammar_masks(draws)
        return SamplingBatch(
            rows=draws.rows,
            temperatures=settings["temperature"][ids],
            top_ks=settings["top_k"][ids],
            top_ps=settings["top_p"][ids],
            min_ps=settings["min_p"][ids],
            noise_keys=self._sequences.noise_keys[ids],
            positions=draws.positions - settings["prompt_length"][ids],
            mask_rows=mask_rows,
            masks=masks,
        )

    def _grammar_masks(self, draws: Draws) -> tuple[Ints, npt.NDArray[np.uint32]]:
        sequences, mask_rows, masks = self._sequences, np.full(len(draws.ids), NO_MASK), bytearray()
        answer_starts = sequences.reasoning_states["answer_start"][draws.ids]
        is_guided = sequences.settings["has_grammar"][draws.ids] & (draws.history_lengths == draws.positions)
        is_guided &= draws.positions >= answer_starts
        num_masks = 0
        for index in np.flatnonzero(is_guided).tolist():
            sequence, position = sequences[draws.ids.item(index)], draws.positions.item(index)
            assert sequence.guide
            if not forced_tokens(sequence.group, position):
                answer = sequences.tokens.run(sequence.id, answer_starts.item(index), position)
                masks += sequence.guide.allowed(answer.tolist())
                mask_rows[index] = num_masks
                num_masks += 1
        return mask_rows, np.frombuffer(masks, np.uint32).reshape(num_masks, -1) if masks else NO_MASKS

    def _with_more_samples(
        self, batch: SamplingBatch, draws: Draws, more: Mapping[int, range]
    ) -> tuple[SamplingBatch, Draws]:
        repeated = [draw for draw, indices in more.items() for _ in indices]
        groups = {draw: self._sequences[draws.ids.item(draw)].group for draw in more}
        keys = [_noise_key(groups[draw], index) for draw, indices in more.items() for index in indices]
        longer = np.append(np.arange(len(batch)), repeated)
        noise_keys = np.append(batch.noise_keys, np.array(keys, np.uint64))
        return replace(batch.select(longer), noise_keys=noise_keys), draws.select(longer)


def _noise_key(group: SequenceGroup, sample_index: int) -> int:
    window = b":%d" % group.window if group.window else b""
    return noise_key(group.decoding.seed, group.request.identity + window, sample_index)


def noise_key(seed: int, identity: bytes, sample_index: int) -> int:
    """Fixes a sample's noise at every position. Changing it changes every user's samples."""
    digest = hashlib.blake2b(f"{seed}:{sample_index}:".encode() + identity, digest_size=8).digest()
    return int.from_bytes(digest, "little")
