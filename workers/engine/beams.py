"""Beam search, with the rules of transformers' default (`early_stopping=False`).

A beam is an ordinary sequence. Once run, it offers its likeliest tokens and waits for the group's
other beams, so a search does not need all of them in one step. Reordering is `fork` and `free`.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from cachelib.transfer import upload
from workers.engine.scheduler import Scheduler
from workers.engine.step import ScheduledSequences
from workers.engine.stopping import NO_VALID_TOKEN, Stops, sample_of
from workers.kernels.sampler import Sampler
from workers.protocol.engine import Counters
from workers.protocol.requests import Decoding, Sample
from workers.sampling.rules import Draws, apply_rules
from workers.sequence import ReasoningState, Sequence, SequenceGroup


class _Offer(NamedTuple):
    score: float  # of the beam with this token
    beam: Sequence
    token: int
    logprob: float


@dataclass
class _Search:
    scores: dict[Sequence, float]  # of the live beams, best first
    offers: dict[Sequence, list[_Offer]] = field(default_factory=dict)
    finished: list[tuple[float, Sample]] = field(default_factory=list)  # best first


class BeamSearch:
    def __init__(self, scheduler: Scheduler, sampler: Sampler, stops: Stops, counters: Counters) -> None:
        self._scheduler, self._sequences = scheduler, scheduler.sequences
        self._sampler, self._stops, self._counters = sampler, stops, counters

    def launch(self, work: ScheduledSequences, logits: torch.Tensor) -> torch.Tensor:
        """[beams, 3, offers]: each offer's gain in score, token and log-probability."""
        if len(work.ids) < len(logits):
            logits = logits[upload(work.first_rows, logits.device)]
        highest, log_totals = self._sampler.log_totals(logits)
        logprobs = (logits.float() - highest[:, None]).sub_(log_totals[:, None])
        ruled = apply_rules(logprobs, Draws(work.ids, np.arange(len(work.ids)), work.ends, work.ends), self._sequences)
        num_offers = max(_num_offers(self._sequences[beam_id].group.decoding) for beam_id in work.ids.tolist())
        gains, tokens = ruled.topk(min(num_offers, ruled.shape[1]))
        return torch.stack([gains, tokens.float(), logprobs.gather(1, tokens)], dim=1)

    def collect(self, work: ScheduledSequences, values: npt.NDArray[Any]) -> None:
        self._scheduler.cache.commit(work.ids, work.ends - work.starts)
        for beam_id, columns in zip(work.ids.tolist(), values.tolist(), strict=True):
            beam = self._sequences[beam_id]
            group = beam.group
            if not isinstance(search := group.search, _Search):
                search = group.search = _Search({beam: 0.0})
            search.offers[beam] = [
                _Offer(search.scores[beam] + gain, beam, int(token), logprob)
                for gain, token, logprob in zip(*columns, strict=True)
                if gain > -np.inf  # and not NaN
            ]
            if len(search.offers) == len(search.scores):
                self._select(group, search)

    def _select(self, group: SequenceGroup, search: _Search) -> None:
        decoding = group.decoding
        length = len(self._sequences.generated(next(iter(search.scores)))) + 1
        penalty = length**decoding.length_penalty
        ranked = sorted((offer for beam in search.scores for offer in search.offers[beam]), key=lambda o: -o.score)
        survivors: dict[_Offer, ReasoningState] = {}  # best first
        for rank, offer in enumerate(ranked[: _num_offers(decoding)]):
            if len(survivors) == decoding.num_beams:
                break
            reasoning, sample = self._outcome_of(offer)
            if sample is None:
                survivors[offer] = reasoning
            elif rank < decoding.num_beams:
                search.finished.append((offer.score / penalty, sample))
        search.finished = sorted(search.finished, key=lambda pair: -pair[0])[: decoding.num_beams]

        is_full = len(search.finished) == decoding.num_beams
        if survivors and (not is_full or next(iter(survivors)).score / penalty > search.finished[-1][0]):
            self._reorder(search, survivors)
            return
        best = [sample for _, sample in search.finished[: decoding.n]]
        self._counters.generated_tokens += sum(len(sample.tokens) for sample in best)
        self._sequences.end(group, best[group.request.first_sample :] if len(best) == decoding.n else NO_VALID_TOKEN)

    def _outcome_of(self, offer: _Offer) -> tuple[ReasoningState, Sample | None]:
        """The reasoning state after the offered token, and a sample if the beam would end there."""
        beam = offer.beam
        tokens = np.append(self._sequences.generated(beam), offer.token)
        reasoning, reason = self._stops.after(beam.group, beam.reasoning, tokens)
        if reason is None:
            return reasoning, None
        logprobs = [*beam.logprobs, offer.logprob] if beam.group.decoding.logprobs else None
        return reasoning, replace(sample_of(beam, tokens, reason, reasoning), logprobs=logprobs)

    def _reorder(self, search: _Search, survivors: dict[_Offer, ReasoningState]) -> None:
        parents = {offer.beam for offer in survivors}
        for beam in search.scores:
            if beam not in parents:
                self._scheduler.remove(beam)
        # A beam's best offer continues the beam itself; each further one forks it.
        children: dict[Sequence, _Offer] = {}
        for offer in survivors:
            if offer.beam in children:
                child = self._sequences.branch(offer.beam)
                self._scheduler.fork(offer.beam, child)
            else:
                child = offer.beam
                self._scheduler.resume(child)
            children[child] = offer
        for child, offer in children.items():
            self._sequences.tokens.extend(child.id, [offer.token])
            self._sequences.set_reasoning(child, survivors[offer])
            child.logprobs.append(offer.logprob)
        search.scores, search.offers = {child: offer.score for child, offer in children.items()}, {}


def _num_offers(decoding: Decoding) -> int:
    """Enough that `num_beams` go on, even if every beam offers every end token."""
    return max(2, 1 + len(decoding.format.end_tokens)) * decoding.num_beams
