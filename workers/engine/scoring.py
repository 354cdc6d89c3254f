"""Scores given continuations of a prompt. They form a tree, and each branch of it is a fork, run in one chunk.

With a tolerance, the search goes in rounds, the likeliest branches first. The rest are put off, and dropped if in
the end they cannot matter: the options under a branch are together no likelier than the branch itself.
"""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy.typing as npt
import torch

from cachelib.prefix import common_prefix_length
from cachelib.transfer import upload
from workers.engine.scheduler import Scheduler
from workers.engine.step import ScheduledSequences
from workers.engine.stopping import NO_VALID_TOKEN
from workers.kernels.sampler import Sampler
from workers.protocol.requests import Choices, Options, Scores
from workers.sequence import Sequence, SequenceGroup

MAX_SHARE_OF_BEST = 0.5  # the skipped options' share of the best one's probability, so that none can win
TokenScore = tuple[float, bool]  # its log-probability, and whether it is the model's first choice


@dataclass(eq=False)
class Branch:
    run: tuple[int, ...]  # from its parent's end to where options part, or one ends
    ends: list[int] = field(default_factory=list)  # the options that end with it
    children: list["Branch"] = field(default_factory=list)


@lru_cache(16)
def option_tree(options: Options) -> Branch:
    root = Branch(())
    unsplit = [(root, list(range(len(options))), 0)]
    while unsplit:
        branch, members, depth = unsplit.pop()
        by_token: dict[int, list[int]] = {}
        for member in members:
            if len(options[member]) == depth:
                branch.ends.append(member)
            else:
                by_token.setdefault(options[member][depth], []).append(member)
        for group in by_token.values():
            runs = [options[member] for member in group]
            end = common_prefix_length(min(runs), max(runs))
            branch.children.append(child := Branch(runs[0][depth:end]))
            unsplit.append((child, group, end))
    return root


@dataclass
class _Path:
    """A branch, and the score up to its last token that is scored so far."""

    branch: Branch
    logprob: float = 0.0
    is_likeliest: bool = True

    def then(self, logprob: float, is_likeliest: bool, branch: Branch | None = None) -> "_Path":
        return _Path(branch or self.branch, self.logprob + logprob, self.is_likeliest and is_likeliest)


@dataclass
class _Search:
    choices: Choices
    scores: Scores
    live: dict[Sequence, _Path]
    floor: float  # a less likely branch is put off
    put_off: dict[Sequence, _Path] = field(default_factory=dict)  # forked, but given no tokens yet

    def record(self, path: _Path) -> None:
        for option in path.branch.ends:
            self.scores.logprobs[option], self.scores.is_likeliest[option] = path.logprob, path.is_likeliest


class Scoring:
    def __init__(self, scheduler: Scheduler, sampler: Sampler) -> None:
        self._scheduler, self._sequences, self._sampler = scheduler, scheduler.sequences, sampler

    def launch(self, work: ScheduledSequences, logits: torch.Tensor) -> torch.Tensor:
        """[targets, 2]: each one's log-probability, and how far its logit is below the highest."""
        rows: list[int] = []
        tokens: list[int] = []
        for sequence_id, _, end, num_logits, first_row in zip(*(column.tolist() for column in work), strict=True):
            targets = self._targets(self._sequences[sequence_id], end, num_logits)
            rows += (first_row + min(index, num_logits - 1) for index in range(len(targets)))
            tokens += targets
        highest, log_totals = self._sampler.log_totals(logits)
        row_ids, token_ids = upload([rows, tokens], logits.device)
        gaps = logits[row_ids, token_ids].float() - highest[row_ids]
        return torch.stack([gaps - log_totals[row_ids], gaps], dim=1)

    def collect(self, work: ScheduledSequences, values: npt.NDArray[Any]) -> None:
        self._scheduler.cache.commit(work.ids, work.ends - work.starts)
        found = ((logprob, gap == 0) for logprob, gap in values.tolist())
        for sequence_id, _, end, num_logits, _ in zip(*(column.tolist() for column in work), strict=True):
            sequence = self._sequences[sequence_id]
            group, search = sequence.group, _search_of(sequence)
            scores = list(islice(found, len(self._targets(sequence, end, num_logits))))
            if any(math.isnan(logprob) for logprob, _ in scores):
                self._sequences.end(group, NO_VALID_TOKEN)
            if group.outcome is None:
                self._extend(sequence, search, end, scores)
                if not search.live:
                    self._end_round(group, search)

    def _targets(self, sequence: Sequence, end: int, num_logits: int) -> list[int]:
        """The token after each wanted position; at a branch's end, the first token of each child."""
        tokens = self._sequences.tokens[sequence.id]
        known: list[int] = tokens[end - num_logits + 1 : end + 1].tolist()
        if end < len(tokens):
            return known
        branch = _search_of(sequence).live[sequence].branch
        return known + ([child.run[0] for child in branch.children] or [branch.run[-1]])

    def _extend(self, sequence: Sequence, search: _Search, end: int, scores: list[TokenScore]) -> None:
        path, is_whole = search.live.pop(sequence), end == self._sequences.tokens.lengths[sequence.id]
        children = path.branch.children if is_whole else []
        num_in_branch = len(scores) - len(children)
        for score in scores[:num_in_branch]:  # one by one, so that the sum does not depend on the chunks
            path = path.then(*score)
        if not is_whole:
            search.live[sequence] = path
            self._sequences.first_logit_positions[sequence.id] = end
            return
        search.record(path)
        onward = [path.then(*score, child) for score, child in zip(scores[num_in_branch:], children, strict=True)]
        if search.choices.is_greedy:
            onward = [_likeliest(path, onward)]
        self._branch_out(sequence, search, onward)

    def _branch_out(self, parent: Sequence, search: _Search, onward: list[_Path]) -> None:
        to_run = []
        for path in onward:
            if path.branch.children or (len(path.branch.run) > 1 and not search.choices.is_greedy):
                to_run.append(path)
            else:
                search.record(path)
        if not to_run:
            self._scheduler.remove(parent)
        for path in to_run:
            sequence = parent  # it takes the last branch itself, once the others have forked it
            if path is not to_run[-1]:
                sequence = self._sequences.branch(parent)
                self._scheduler.fork(parent, sequence, past_limit=True)  # waiting would lose the parent's KV cache
            if path.logprob < search.floor:
                search.put_off[sequence] = path
            else:
                self._start(sequence, search, path)

    def _start(self, sequence: Sequence, search: _Search, path: _Path) -> None:
        branch, start = path.branch, self._sequences.tokens.lengths.item(sequence.id)
        run = branch.run if branch.children else branch.run[:-1]  # nothing follows a leaf's last token
        self._sequences.tokens.extend(sequence.id, run)
        self._sequences.first_logit_positions[sequence.id] = start + len(run) - 1 if search.choices.is_greedy else start
        search.live[sequence] = path
        self._scheduler.resume(sequence)

    def _end_round(self, group: SequenceGroup, search: _Search) -> None:
        """Starts the branches that may still matter. Until an option is scored, the likeliest branch stands for it."""
        put_off = sorted(search.put_off.items(), key=lambda pair: (pair[1].logprob, pair[1].branch.run))
        best = max([*search.scores.logprobs, *(path.logprob for _, path in put_off)])
        if best == -math.inf:
            self._sequences.end(group, NO_VALID_TOKEN)
            return
        total = max(sum(math.exp(logprob - best) for logprob in search.scores.logprobs), 1)
        allowance = min(search.choices.tolerance * total, MAX_SHARE_OF_BEST)
        search.floor = math.inf
        for sequence, path in put_off:
            allowance -= math.exp(path.logprob - best)
            if allowance < 0:
                self._start(sequence, search, search.put_off.pop(sequence))
                search.floor = min(search.floor, path.logprob)
        if not search.live:
            self._sequences.end(group, search.scores)


def _search_of(sequence: Sequence) -> _Search:
    group = sequence.group
    if not isinstance(group.search, _Search):
        choices = group.request.choices
        assert choices
        scores = Scores([-math.inf] * len(choices.options), [False] * len(choices.options))
        floor = math.inf if choices.tolerance else -math.inf
        group.search = _Search(choices, scores, {sequence: _Path(option_tree(choices.options))}, floor)
    return group.search


def _likeliest(path: _Path, onward: list[_Path]) -> _Path:
    """The likeliest branch, with its probability normalised over the tokens that are allowed here."""
    best = max(onward, key=lambda child: child.logprob)
    share = -math.log(sum(math.exp(child.logprob - best.logprob) for child in onward))
    return path.then(share, best.is_likeliest, best.branch)
