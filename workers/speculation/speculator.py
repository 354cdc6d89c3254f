"""Joins a drafter to a policy, before and after each step of the engine."""

from cachelib.prefix import common_prefix_length
from workers.engine.sequence import Sequence
from workers.speculation.assistant import Assistant
from workers.speculation.policy import DraftPolicy, Outlook


class Speculator:
    def __init__(self, assistant: Assistant, policy: DraftPolicy, chunk_tokens: int) -> None:
        self.assistant = assistant
        self._policy = policy
        self._chunk_tokens = chunk_tokens
        self._drafted_at: dict[Sequence, int] = {}

    def propose(self, running: list[Sequence]) -> None:
        """Drafts only what the coming step has the budget to check, so every drafted row advances."""
        candidates = [sequence for sequence in running if _can_draft(sequence)]
        length = self._policy.draft_length(self._outlook(candidates)) if candidates else 0
        lengths: dict[Sequence, int] = {}
        budget = self._chunk_tokens
        for sequence in running:
            budget -= sequence.num_uncomputed
            if _can_draft(sequence) and (own := min(length, sequence.num_remaining - 1, budget)) > 0:
                lengths[sequence] = own
                budget -= own
        self._drafted_at = {sequence: len(sequence.tokens) for sequence in lengths}
        self.assistant.draft(lengths)

    def settle(self, running: list[Sequence]) -> None:
        accepted = rejected = 0
        for sequence, start in self._drafted_at.items():
            new_tokens = sequence.tokens[start:]
            right = common_prefix_length(sequence.draft, new_tokens)
            accepted += right
            rejected += right < min(len(sequence.draft), len(new_tokens))
            sequence.draft = []
        self._policy.observe(accepted, rejected)
        self.assistant.settle(set(running))

    def reset(self, chunk_tokens: int) -> None:
        self._drafted_at, self._chunk_tokens = {}, chunk_tokens
        self.assistant.reset(chunk_tokens)

    def _outlook(self, candidates: list[Sequence]) -> Outlook:
        rows = len(candidates)
        return Outlook(
            rows=rows,
            longest_draft=self._chunk_tokens // rows - 1,
            tokens_behind=sum(map(self.assistant.cost_to_catch_up, candidates)),
            # Most answers end before their cap.
            steps_left=sum(sequence.num_remaining for sequence in candidates) / rows / 2,
        )


def _can_draft(sequence: Sequence) -> bool:
    is_sampled = sequence.row.decoding.num_beams == 1 and not sequence.row.request.choices
    return is_sampled and sequence.is_decoding and sequence.num_remaining > 1
