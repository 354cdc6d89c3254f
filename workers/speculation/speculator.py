"""Joins the drafters to a policy, before and after each step of the engine."""

from collections.abc import Iterable

from cachelib.prefix import common_prefix_length
from workers.engine.sequence import Outcome, Sequence
from workers.speculation.assistant import Assistant
from workers.speculation.lookup import Lookup
from workers.speculation.policy import ASSISTANT, DraftPolicy, Outlook


class Speculator:
    def __init__(
        self, assistant: Assistant | None, policy: DraftPolicy, chunk_tokens: int, vocabulary_size: int
    ) -> None:
        self.assistant = assistant
        self._lookup, self._policy = Lookup(), policy
        self._chunk_tokens, self._vocabulary_size = chunk_tokens, vocabulary_size
        self._drafted: dict[Sequence, tuple[int, int]] = {}  # at which length, and by which kind of draft

    def propose(self, running: list[Sequence]) -> None:
        """Drafts only what the coming step has the budget to check, so every drafted row advances."""
        self._drafted = {}
        if not (candidates := [sequence for sequence in running if _can_draft(sequence)]):
            return
        num_tokens = min(sum(sequence.num_uncomputed for sequence in running), self._chunk_tokens)
        length, least_confidence = 0, 0.0
        if self.assistant:
            length, least_confidence = self._policy.drafting(self._outlook(self.assistant, candidates))
        lookup_lengths = self._policy.lookup_lengths(num_tokens, length)
        lengths: dict[Sequence, int] = {}
        budget = self._chunk_tokens
        for sequence in running if length or lookup_lengths else ():
            budget -= sequence.num_uncomputed
            if not _can_draft(sequence) or (room := min(sequence.num_remaining - 1, budget)) <= 0:
                continue
            found = self._lookup.find(sequence, lookup_lengths, room) if lookup_lengths else None
            if found and max(found.tokens) < self._vocabulary_size:  # an encoder may have more tokens
                sequence.draft = found.tokens[: lookup_lengths[found.match_length]]
                self._drafted[sequence] = len(sequence.tokens), found.match_length
            elif length:
                lengths[sequence] = min(length, room)
                self._drafted[sequence] = len(sequence.tokens), ASSISTANT
            budget -= lengths.get(sequence, len(sequence.draft))
        if self.assistant:
            self.assistant.draft(lengths, least_confidence)

    def settle(self, running: list[Sequence], ended: Iterable[Outcome]) -> None:
        outcomes = []
        for sequence, (start, kind) in self._drafted.items():
            new_tokens = sequence.tokens[start:]
            right = common_prefix_length(sequence.draft, new_tokens)
            outcomes.append((kind, right, right < min(len(sequence.draft), len(new_tokens))))
            sequence.draft = []
        self._policy.observe(outcomes)
        self._lookup.remember(sample.tokens for outcome in ended if isinstance(outcome, list) for sample in outcome)
        if self.assistant:
            self.assistant.settle(set(running))

    def reset(self, chunk_tokens: int) -> None:
        self._drafted, self._chunk_tokens = {}, chunk_tokens
        if self.assistant:
            self.assistant.reset(chunk_tokens)

    def _outlook(self, assistant: Assistant, candidates: list[Sequence]) -> Outlook:
        rows = len(candidates)
        return Outlook(
            rows=rows,
            longest_draft=self._chunk_tokens // rows - 1,
            tokens_behind=sum(map(assistant.cost_to_catch_up, candidates)),
            # Most answers end before their cap.
            steps_left=sum(sequence.num_remaining for sequence in candidates) / rows / 2,
        )


def _can_draft(sequence: Sequence) -> bool:
    is_sampled = sequence.row.decoding.num_beams == 1 and not sequence.row.request.choices
    return is_sampled and sequence.is_decoding and sequence.num_remaining > 1
