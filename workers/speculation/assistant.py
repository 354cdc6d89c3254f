"""Drafts with a smaller model, for the whole batch at once."""

import math
from collections.abc import Collection

import torch

from cachelib.manager import CacheManager
from cachelib.prefix import common_prefix_length
from cachelib.sequence import CachedSequence, Segment
from workers.engine.sequence import Row, Sequence
from workers.models.runner import ModelRunner
from workers.sampling.sampler import pick_tokens


class Assistant:
    """Feeds only the tokens beyond what its own cache holds, so none is computed twice.

    Known tokens are committed as they are run. Draft tokens stay reserved until `settle`.
    """

    def __init__(self, runner: ModelRunner, cache: CacheManager, chunk_tokens: int, target_vocabulary: int) -> None:
        self.runner = runner
        self.cache = cache
        self._chunk_tokens = chunk_tokens
        self._target_vocabulary = target_vocabulary
        self._cached: dict[Sequence, CachedSequence] = {}

    def num_behind(self, sequence: Sequence) -> int:
        """Known tokens to run, besides the newest, before drafting for this sequence can begin."""
        cached = self._cached.get(sequence)
        return len(sequence.tokens) - 1 - (cached.length if cached else 0)

    def cost_to_catch_up(self, sequence: Sequence) -> int:
        """In tokens, the encoder's included."""
        source = sequence.row.source
        return self.num_behind(sequence) + (source.length if source and sequence not in self._cached else 0)

    def draft(self, lengths: dict[Sequence, int], least_confidence: float) -> None:
        """Fills each sequence's `draft`, to its length here if the assistant can and is sure enough."""
        pending = [sequence for sequence in lengths if self._can_continue(sequence)]
        self._share_prompts(pending)
        confidence = dict.fromkeys(pending, 1.0)
        while pending:
            ready, logits = self._feed({sequence: sequence.tokens + sequence.draft for sequence in pending}, 1)
            if logits is None:
                return
            # With the target's own noise, the assistant often samples the token the target will.
            draws = [sequence.draw(sequence.draft) for sequence in ready]
            picks = pick_tokens(self._in_target_vocabulary(logits), range(len(ready)), draws, with_logprobs=True)
            for sequence, pick in zip(ready, picks, strict=True):
                if pick.is_valid:
                    sequence.draft.append(pick.token)
                    if sequence.row.decoding.temperature == 0:  # an unlikely sample may well be the target's too
                        confidence[sequence] *= math.exp(pick.logprob or 0)
                is_enough = len(sequence.draft) == lengths[sequence] or confidence[sequence] < least_confidence
                if is_enough or not pick.is_valid or not self._can_continue(sequence):
                    pending.remove(sequence)

    def settle(self, running: Collection[Sequence]) -> None:
        """Keeps the draft tokens that came true, and lets go of sequences that ended or were preempted."""
        for sequence, cached in list(self._cached.items()):
            reserved = cached.tokens[cached.length :]
            self.cache.commit(cached, common_prefix_length(reserved, sequence.tokens[cached.length : -1]))
            if sequence not in running:
                self.cache.free(self._cached.pop(sequence))

    def reset(self, chunk_tokens: int) -> None:
        self._cached, self._chunk_tokens = {}, chunk_tokens
        self.cache.reset()

    def _can_continue(self, sequence: Sequence) -> bool:
        if sequence.draft and sequence.draft[-1] in sequence.row.decoding.format.end_tokens:
            return False
        unseen = sequence.draft[-1:] or sequence.tokens[-1 - self.num_behind(sequence) :]
        source = sequence.row.source
        is_speech = self.runner.encoder and self.runner.encoder.features
        return (
            (source is None or bool(is_speech) or source.length <= self.runner.context_length)
            and len(sequence.tokens) + len(sequence.draft) <= self.runner.context_length
            and max(unseen) < self.runner.vocabulary_size
        )

    def _share_prompts(self, sequences: list[Sequence]) -> None:
        """Runs a row's prompt once for all its samples."""
        new: dict[Row, list[Sequence]] = {}
        for sequence in sequences:
            if sequence not in self._cached:
                new.setdefault(sequence.row, []).append(sequence)
        siblings = {first: others for first, *others in new.values() if others}
        while siblings:
            ready, logits = self._feed({first: first.tokens[: first.prompt_length] for first in siblings}, 0)
            if logits is None:
                return
            for first in ready:
                for other in siblings.pop(first):
                    self._cached[other] = self.cache.fork(self._cached[first])

    def _feed(self, goals: dict[Sequence, list[int]], num_logits: int) -> tuple[list[Sequence], torch.Tensor | None]:
        """One forward pass towards each goal. Returns who reached theirs, and logits (None if none fitted)."""
        segments: dict[Sequence, Segment] = {}
        budget = self._chunk_tokens
        for (sequence, goal), following in zip(goals.items(), [*goals.values(), []][1:], strict=True):
            if budget <= 0:
                break
            if sequence not in self._cached:
                if self.cache.is_arriving(goal[:-1], sequence.row.source):
                    continue
                shared = common_prefix_length(goal, following)
                self._cached[sequence] = self.cache.open(goal[:-1], sequence.row.source, shared)
            cached = self._cached[sequence]
            tokens = goal[len(cached.tokens) : len(cached.tokens) + self.cache.longest_run(cached, budget)]
            guesses = len(tokens) if sequence.draft else 0
            if self.cache.can_reserve(cached, len(tokens), guesses):
                segment = segments[sequence] = self.cache.reserve(cached, tokens, guesses)
                budget -= len(tokens) + segment.num_encoded
        if not segments:
            return [], None

        reached = {sequence: segment.end == len(goals[sequence]) for sequence, segment in segments.items()}
        counts = [num_logits if done else 0 for done in reached.values()]
        logits = self.runner.run(self.cache.storage, list(segments.values()), counts)
        for sequence, segment in segments.items():
            if not sequence.draft:
                self.cache.commit(self._cached[sequence], len(segment.tokens))
        return [sequence for sequence, done in reached.items() if done], logits

    def _in_target_vocabulary(self, logits: torch.Tensor) -> torch.Tensor:
        """Models with one tokenizer may pad its vocabulary to different sizes."""
        extra = self._target_vocabulary - logits.shape[1]
        return torch.nn.functional.pad(logits, (0, extra), value=-torch.inf) if extra else logits
