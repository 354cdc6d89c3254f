"""Scores given continuations of a prompt. Each branch of their tree is a fork, run as one segment.

An unlikely branch is put off, and dropped if in the end it cannot matter: no option under it is
likelier than the branch itself.
"""

import math
from dataclasses import dataclass, field
from itertools import islice

import torch

from workers.engine.option_tree import Branch, option_tree
from workers.engine.scheduler import Scheduler, Work
from workers.engine.sequence import Row, Sequence
from workers.engine.stopping import NO_VALID_TOKEN
from workers.messages import Scores
from cachelib.transfer import upload

ROWS_AT_ONCE = 32  # of logits, for a logsumexp whose scratch stays in the CPU's caches
PUT_OFF_BELOW = 1e-5  # of the likeliest first token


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
    scores: Scores
    live: dict[Sequence, _Path]
    put_off: dict[Sequence, _Path] = field(default_factory=dict)  # forked, but given no tokens yet
    floor: float | None = None


class Scoring:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._searches: dict[Row, _Search] = {}

    def advance(self, work: dict[int, Work], logits: torch.Tensor) -> None:
        """`work` is keyed by each item's first row of `logits`."""
        if not work:
            return
        targets = [self._targets(item) for item in work.values()]
        rows = [
            first + min(index, item.num_logits - 1)
            for (first, item), own in zip(work.items(), targets, strict=True)
            for index in range(len(own))
        ]
        found = iter(_look_up(logits, rows, [token for own in targets for token in own]))
        for item, own in zip(work.values(), targets, strict=True):
            self._extend(item, list(islice(found, len(own))))
        for row in dict.fromkeys(item.sequence.row for item in work.values()):
            if row.outcome is None and not self._searches[row].live:
                self._end_round(row, self._searches[row])

    def forget(self, row: Row) -> None:
        self._searches.pop(row, None)

    def reset(self) -> None:
        self._searches.clear()

    def _targets(self, item: Work) -> list[int]:
        """The token after each wanted position; at a branch's end, the first token of each child."""
        sequence, end = item.sequence, item.segment.end
        if sequence.row not in self._searches:
            assert sequence.row.request.choices
            options = sequence.row.request.choices.options
            scores = Scores([-math.inf] * len(options), [False] * len(options))
            self._searches[sequence.row] = _Search(scores, {sequence: _Path(option_tree(options))})
        branch, known = (
            self._searches[sequence.row].live[sequence].branch,
            sequence.tokens[end - item.num_logits + 1 : end + 1],
        )
        if end < len(sequence.tokens):
            return known
        return known + ([child.run[0] for child in branch.children] or [branch.run[-1]])

    def _extend(self, item: Work, found: list[tuple[float, bool]]) -> None:
        sequence, row = item.sequence, item.sequence.row
        assert sequence.cached
        assert row.request.choices
        self._scheduler.cache.commit(sequence.cached, len(item.segment.tokens))
        if any(math.isnan(logprob) for logprob, _ in found):
            row.outcome = NO_VALID_TOKEN
        if row.outcome:
            return
        search, is_whole = self._searches[row], sequence.num_uncomputed == 0
        path = search.live.pop(sequence)
        children = path.branch.children if is_whole else []
        own, firsts = found[: len(found) - len(children)], found[len(found) - len(children) :]
        path = path.then(sum(logprob for logprob, _ in own), all(is_best for _, is_best in own))
        if not is_whole:
            search.live[sequence], sequence.wanted_from = path, item.segment.end
            return
        _record(search, path)
        onward = [path.then(*first, child) for first, child in zip(firsts, children, strict=True)]
        if row.request.choices.is_greedy:
            onward = [_likeliest(path, onward)]
        if search.floor is None:
            best = max((each.logprob for each in onward), default=0)
            search.floor = best + math.log(PUT_OFF_BELOW) if row.request.choices.tolerance else -math.inf
        self._branch_out(sequence, search, onward)

    def _branch_out(self, parent: Sequence, search: _Search, onward: list[_Path]) -> None:
        assert parent.row.request.choices
        assert search.floor is not None
        is_greedy, to_run = parent.row.request.choices.is_greedy, []
        for path in onward:
            if path.branch.children or (len(path.branch.run) > 1 and not is_greedy):
                to_run.append(path)
            else:
                _record(search, path)
        if not to_run:
            self._scheduler.release(parent)
        # The parent itself takes the last branch, once the others have forked it.
        for path in to_run:
            sequence = parent if path is to_run[-1] else self._scheduler.fork_at_once(parent)
            if path.logprob < search.floor:
                search.put_off[sequence] = path
            else:
                self._start(sequence, search, path)

    def _start(self, sequence: Sequence, search: _Search, path: _Path) -> None:
        assert sequence.row.request.choices
        branch, start = path.branch, len(sequence.tokens)
        # Nothing follows a leaf's last token, so it is not run.
        sequence.tokens += branch.run if branch.children else branch.run[:-1]
        sequence.wanted_from = len(sequence.tokens) - 1 if sequence.row.request.choices.is_greedy else start
        search.live[sequence] = path
        self._scheduler.resume(sequence)

    def _end_round(self, row: Row, search: _Search) -> None:
        assert row.request.choices
        best = max(search.scores.logprobs)
        # Against the best option rather than the total, so that the winner is certain too.
        allowance = row.request.choices.tolerance
        for sequence, path in sorted(search.put_off.items(), key=lambda pair: pair[1].logprob):
            if (allowance := allowance - math.exp(min(path.logprob - best, 0))) < 0:
                self._start(sequence, search, search.put_off.pop(sequence))
                search.floor = -math.inf
        if not search.live:
            row.outcome = search.scores if best > -math.inf else NO_VALID_TOKEN
            for sequence in search.put_off:
                self._scheduler.release(sequence)


def _record(search: _Search, path: _Path) -> None:
    for option in path.branch.ends:
        search.scores.logprobs[option], search.scores.is_likeliest[option] = path.logprob, path.is_likeliest


def _likeliest(path: _Path, onward: list[_Path]) -> _Path:
    """With its probability among the tokens that are allowed here."""
    best = max(onward, key=lambda each: each.logprob)
    share = -math.log(sum(math.exp(each.logprob - best.logprob) for each in onward))
    return path.then(share, best.is_likeliest, best.branch)


def _look_up(logits: torch.Tensor, rows: list[int], tokens: list[int]) -> list[tuple[float, bool]]:
    """The log-probability of each token in its row, and whether it is the row's likeliest."""
    size = ROWS_AT_ONCE if logits.device.type == "cpu" else 16 * ROWS_AT_ONCE
    best = logits.amax(-1)
    pieces = zip(logits.split(size), best.split(size), strict=True)
    totals = torch.cat([(piece - top[:, None]).exp_().sum(-1).log_() for piece, top in pieces])
    row_ids, token_ids = upload([rows, tokens], logits.device)
    gaps = logits[row_ids, token_ids] - best[row_ids]
    return [(logprob, gap == 0) for logprob, gap in torch.stack([gaps - totals[row_ids], gaps], dim=1).tolist()]
