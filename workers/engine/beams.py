"""Beam search, with the rules of transformers' default (`early_stopping=False`).

A beam is an ordinary sequence. Once run, it offers its likeliest tokens and waits for the row's
other beams, so a search does not need all of them in one step. Reordering is `fork` and `free`.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from workers.engine.scheduler import Scheduler, Work
from workers.engine.sequence import Row, Sequence
from workers.engine.stopping import NO_VALID_TOKEN, Detokenize, finished_sample
from workers.messages import Counters, Decoding, Sample
from workers.sampling.rules import apply_rules
from cachelib.transfer import upload


class _Offer(NamedTuple):
    score: float  # of the beam with this token
    token: int
    logprob: float


@dataclass
class _Search:
    scores: dict[Sequence, float]  # of the live beams, best first
    offers: dict[Sequence, list[_Offer]] = field(default_factory=dict)
    finished: list[tuple[float, Sample]] = field(default_factory=list)  # best first


class BeamSearch:
    def __init__(self, scheduler: Scheduler, detokenize: Detokenize, counters: Counters) -> None:
        self._scheduler, self._detokenize, self._counters = scheduler, detokenize, counters
        self._searches: dict[Row, _Search] = {}

    def advance(self, work: dict[int, Work], logits: torch.Tensor) -> None:
        """`work` is keyed by each item's row of `logits`."""
        by_decoding: dict[Decoding, list[int]] = {}
        for index, item in work.items():
            assert item.sequence.cached
            self._scheduler.cache.commit(item.sequence.cached, len(item.segment.tokens))
            by_decoding.setdefault(item.sequence.row.decoding, []).append(index)
        for decoding, indices in by_decoding.items():
            own = logits if len(indices) == len(logits) else logits[upload(indices, logits.device)]
            self._collect_offers([work[index].sequence for index in indices], own, decoding)
        for row in dict.fromkeys(item.sequence.row for item in work.values()):
            if len((search := self._searches[row]).offers) == len(search.scores):
                self._select(row, search)

    def forget(self, row: Row) -> None:
        self._searches.pop(row, None)

    def reset(self) -> None:
        self._searches.clear()

    def _collect_offers(self, beams: list[Sequence], logits: torch.Tensor, decoding: Decoding) -> None:
        logprobs = logits.log_softmax(-1)
        ruled = apply_rules(logprobs, [beam.draw([]) for beam in beams], decoding)
        best, tokens = ruled.topk(min(_num_offers(decoding), ruled.shape[1]))
        columns = torch.stack([best, tokens.float(), logprobs.gather(1, tokens)], dim=1).tolist()
        for beam, own in zip(beams, columns, strict=True):
            search = self._searches.setdefault(beam.row, _Search({beam: 0.0}))
            search.offers[beam] = [
                _Offer(search.scores[beam] + gain, int(token), logprob)
                for gain, token, logprob in zip(*own, strict=True)
                if gain > -torch.inf  # and not NaN
            ]

    def _select(self, row: Row, search: _Search) -> None:
        decoding = row.decoding
        length = next(iter(search.scores)).num_generated + 1
        penalty = length**decoding.length_penalty
        ranked = sorted(
            ((offer, beam) for beam in search.scores for offer in search.offers[beam]), key=lambda pair: -pair[0].score
        )
        survivors: list[tuple[_Offer, Sequence]] = []
        for rank, (offer, beam) in enumerate(ranked[: _num_offers(decoding)]):
            if len(survivors) == decoding.num_beams:
                break
            beam.append(offer.token, offer.logprob)
            sample = finished_sample(beam, self._detokenize)
            del beam.tokens[-1], beam.logprobs[-1]
            if sample is None:
                survivors.append((offer, beam))
            elif rank < decoding.num_beams:
                search.finished.append((offer.score / penalty, sample))
        search.finished = sorted(search.finished, key=lambda pair: -pair[0])[: decoding.num_beams]

        is_full = len(search.finished) == decoding.num_beams
        if survivors and (not is_full or survivors[0][0].score / penalty > search.finished[-1][0]):
            self._reorder(search, survivors)
            return
        best = [sample for _, sample in search.finished[: decoding.n]]
        self._counters.generated_tokens += sum(len(sample.tokens) for sample in best)
        row.outcome = best[row.request.first_sample :] if len(best) == decoding.n else NO_VALID_TOKEN
        for beam in search.scores:
            self._scheduler.release(beam)

    def _reorder(self, search: _Search, survivors: list[tuple[_Offer, Sequence]]) -> None:
        parents = {beam for _, beam in survivors}
        for beam in search.scores:
            if beam not in parents:
                self._scheduler.release(beam)
        # A beam's best offer continues the beam itself; each further one forks it.
        children: dict[Sequence, _Offer] = {}
        for offer, parent in survivors:
            if parent in children:
                self._scheduler.fork(parent, child := parent.branch())
            else:
                self._scheduler.resume(child := parent)
            children[child] = offer
        for child, offer in children.items():
            child.append(offer.token, offer.logprob)
        search.scores, search.offers = {child: offer.score for child, offer in children.items()}, {}


def _num_offers(decoding: Decoding) -> int:
    """Enough that `num_beams` go on, even if every beam offers every end token."""
    return max(2, 1 + len(decoding.format.end_tokens)) * decoding.num_beams
