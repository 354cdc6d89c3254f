"""Replays the engine's answers through plain transformers, and says how each differs."""

import torch
from transformers import PreTrainedModel

from workers.engine.sequence import Row, Sequence
from workers.engine.stopping import Detokenize
from workers.messages import Answer, Comparison, Difference, Request, Sample, Scores
from workers.models.encoder import Encoder
from workers.models.probe import plain_logits
from workers.sampling.grammar import Guides
from workers.sampling.rules import Draw, apply_rules
from workers.sampling.sampler import GROUP_SIZE, pick_tokens
from workers.verification.stock_beams import stock_beam_search

# How far rounding can move a logit or a log-probability.
NEAR_TIE = {torch.float32: 2e-3, torch.float16: 0.1, torch.bfloat16: 0.6}
OPTIONS_COMPARED = 4  # a row's likeliest; each takes a forward pass of its own


class Replay:
    def __init__(
        self,
        model: PreTrainedModel,
        encoder: Encoder | None,
        context_length: int,
        detokenize: Detokenize,
        guides: Guides,
    ) -> None:
        self._model, self._encoder, self._context_length = model, encoder, context_length
        self._detokenize, self._guides = detokenize, guides
        self._tolerance = NEAR_TIE[model.dtype]

    @torch.inference_mode()
    def compare(self, request: Request, samples: Answer) -> Comparison:
        """The request has at most one source and no blank, and asked for log-probabilities."""
        row, differences, error = Row(request, self._context_length, self._guides), [], 0.0
        if isinstance(samples, Scores):
            return self._compare_scores(row, samples)
        for index, sample in enumerate(samples):
            logits = self._logits(row, sample.tokens)
            expected = logits.log_softmax(-1).gather(1, torch.tensor(sample.tokens, device=logits.device)[:, None])
            errors = (expected[:, 0].cpu() - torch.tensor(sample.logprobs)).abs().nan_to_num(torch.inf)
            error = max(error, float(errors.max()))
            if errors.max() > self._tolerance:
                differences.append(
                    Difference(index, int(errors.argmax()), "log-probability", float(errors.max()), False)
                )
            if request.decoding.num_beams == 1:
                differences += self._compare_picks(Sequence.start(row, index), sample.tokens, logits)
        if request.decoding.num_beams > 1:
            differences += self._compare_beams(row, samples)
        return Comparison(request.row, sum(len(sample.tokens) for sample in samples), error, differences)

    def _compare_scores(self, row: Row, scores: Scores) -> Comparison:
        assert row.request.choices
        differences, error, num_tokens = [], 0.0, 0
        for index in sorted(range(len(scores.logprobs)), key=lambda index: -scores.logprobs[index])[:OPTIONS_COMPARED]:
            option = list(row.request.choices.options[index])
            expected = self._logits(row, option).log_softmax(-1)[range(len(option)), option].double().sum()
            gap = float((expected - scores.logprobs[index]).abs().nan_to_num(torch.inf)) / len(option) ** 0.5
            error, num_tokens = max(error, gap), num_tokens + len(option)
            if gap > self._tolerance:
                differences.append(Difference(index, 0, "log-probability", gap, False))
        return Comparison(row.request.row, num_tokens, error, differences)

    def _logits(self, row: Row, answer: list[int]) -> torch.Tensor:
        """Before each token of the answer."""
        tokens = [*row.request.prompt, *answer[:-1]]
        return plain_logits(self._model, tokens, self._encoder, row.source)[-len(answer) :]

    def _compare_picks(self, start: Sequence, answer: list[int], logits: torch.Tensor) -> list[Difference]:
        """Each token is picked again after the engine's own earlier ones, so one tie does not spread."""
        draws = _draws(start, answer)
        differences = []
        for position, (ours, pick) in enumerate(
            zip(answer, pick_tokens(logits, range(len(answer)), draws), strict=True)
        ):
            if ours != pick.token:
                gap = abs(float(logits[position, pick.token] - logits[position, ours]))
                is_tie = self._is_near_tie(logits[position], draws[position], ours, pick.token)
                differences.append(Difference(start.sample_index, position, "token", gap, is_tie))
        return differences

    def _is_near_tie(self, logits: torch.Tensor, draw: Draw, ours: int, theirs: int) -> bool:
        """Whether logits within the tolerance would have given our token, with the same noise."""
        nudged, half = logits.clone(), self._tolerance / 2
        group = ours // GROUP_SIZE * GROUP_SIZE
        nudged[group : group + GROUP_SIZE] += half
        nudged[ours] = logits[ours] + 2 * half
        nudged[theirs] = logits[theirs] - half
        return pick_tokens(nudged[None], [0], [draw])[0].token == ours

    def _compare_beams(self, row: Row, samples: list[Sample]) -> list[Difference]:
        differences = []
        stock = stock_beam_search(self._model, self._encoder, row, self._detokenize)
        for index, (sample, theirs) in enumerate(zip(samples, stock, strict=True)):
            if sample.tokens != theirs:
                position = next((i for i, (a, b) in enumerate(zip(sample.tokens, theirs, strict=False)) if a != b), 0)
                gap = self._beam_score(row, theirs) - self._beam_score(row, sample.tokens)
                differences.append(Difference(index, position, "beam", abs(gap), abs(gap) <= self._tolerance))
        return differences

    def _beam_score(self, row: Row, answer: list[int]) -> float:
        logprobs = self._logits(row, answer).log_softmax(-1)
        ruled = apply_rules(logprobs, _draws(Sequence.start(row, 0), answer), row.decoding)
        return float(ruled[range(len(answer)), answer].sum() / len(answer) ** row.decoding.length_penalty)


def _draws(start: Sequence, answer: list[int]) -> list[Draw]:
    return [start.draw(answer[:position]) for position in range(len(answer))]
