"""Joins the drafters to a policy, before and after each step of the engine."""

import numpy as np

from cachelib.arrays import Ints, grown
from workers.protocol.requests import Sample
from workers.sequence import SAMPLED, SequenceTable
from workers.speculation.assistant import Assistant
from workers.speculation.lookup import Lookup
from workers.speculation.policy import ASSISTANT, Drafting, DraftPolicy, Outlook, Verdicts

NO_DRAFT = -1


class Speculator:
    def __init__(
        self, assistant: Assistant | None, policy: DraftPolicy, sequences: SequenceTable, vocabulary_size: int
    ) -> None:
        self.assistant = assistant
        self._lookup, self._policy = Lookup(), policy
        self._sequences, self._vocabulary_size = sequences, vocabulary_size
        self._kinds = np.zeros(0, np.int64)  # of each sequence's draft, by id

    def propose(self, candidates: Ints, gaps: Ints, chunk_tokens: int) -> None:
        """`gaps` are the candidates' uncomputed tokens. Drafts only what the coming step has the budget to check."""
        sequences, settings = self._sequences, self._sequences.settings
        sequences.num_draft_tokens[candidates] = 0
        self._kinds = grown(self._kinds, len(settings))
        self._kinds[candidates] = NO_DRAFT
        lengths = sequences.tokens.lengths[candidates]
        num_remaining = settings["max_length"][candidates] - lengths
        is_decoding = (gaps == 1) & (lengths > settings["prompt_length"][candidates])
        can_draft = is_decoding & (settings["kind"][candidates] == SAMPLED) & (num_remaining > 1)
        if not can_draft.any():
            return
        drafting = Drafting(0)
        if self.assistant:
            outlook = _outlook(self.assistant, candidates[can_draft], num_remaining[can_draft], chunk_tokens)
            drafting = self._policy.drafting(outlook)
        lookup_lengths = self._policy.lookup_lengths(min(int(gaps.sum()), chunk_tokens), drafting.length)

        max_lengths = np.where(can_draft, num_remaining - 1, 0)
        if lookup_lengths:
            for place in np.flatnonzero(can_draft).tolist():
                self._look_up(candidates.item(place), lookup_lengths, max_lengths.item(place))
        if self.assistant and drafting.length:
            looked_up = sequences.num_draft_tokens[candidates]
            wanted = np.where(looked_up > 0, 0, np.minimum(max_lengths, drafting.length))
            wanted -= np.maximum((gaps + looked_up + wanted).cumsum() - chunk_tokens, 0)
            self._kinds[candidates[wanted > 0]] = ASSISTANT
            self.assistant.draft(candidates[wanted > 0], wanted[wanted > 0], drafting.min_confidence, chunk_tokens)

    def settle(self, ids: Ints, num_checked: Ints, num_accepted: Ints) -> None:
        """Call it after a step has verified these sequences' drafts, if they had any."""
        self._sequences.num_draft_tokens[ids] = 0
        has_draft = num_checked > 0
        kinds, num_accepted = self._kinds[ids[has_draft]], num_accepted[has_draft]
        self._policy.observe(Verdicts(kinds, num_accepted, num_accepted < num_checked[has_draft]))
        if self.assistant:
            self.assistant.settle(ids[has_draft][kinds == ASSISTANT], num_accepted[kinds == ASSISTANT])

    def remember(self, samples: list[Sample]) -> None:
        self._lookup.remember(sample.tokens for sample in samples)

    def forget_answers(self) -> None:
        self._lookup = Lookup()
        self._policy.forget_verdicts()

    def release(self, sequence_id: int) -> None:
        if self.assistant:
            self.assistant.release(sequence_id)

    def reset(self) -> None:
        if self.assistant:
            self.assistant.cache.reset()

    def _look_up(self, sequence_id: int, lookup_lengths: dict[int, int], max_length: int) -> None:
        sequences, tokens = self._sequences, self._sequences.tokens[sequence_id]
        count = min(max_length, max(lookup_lengths.values()))
        found = self._lookup.find(tokens, sequences[sequence_id].group.encoder_input, lookup_lengths, count)
        if found and max(found.tokens) < self._vocabulary_size:  # an encoder may have more tokens
            draft = found.tokens[: lookup_lengths[found.match_length]]
            sequences.tokens.run(sequence_id, len(tokens), len(tokens) + len(draft))[:] = draft
            sequences.num_draft_tokens[sequence_id], self._kinds[sequence_id] = len(draft), found.match_length


def _outlook(assistant: Assistant, ids: Ints, num_remaining: Ints, chunk_tokens: int) -> Outlook:
    return Outlook(
        rows=len(ids),
        longest_draft=chunk_tokens // len(ids) - 1,
        tokens_behind=assistant.cost_to_catch_up(ids),
        steps_left=float(num_remaining.mean()) / 2,  # most answers end before their cap
    )
