"""Changes to the logits that depend on a row's own tokens: penalties, bans, grammars and forced tokens."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from workers.messages import Decoding
from workers.sampling.grammar import Guide, forbidden_tokens
from cachelib.transfer import upload


@dataclass(frozen=True, slots=True)
class Draw:
    """One token to choose: the one after `tokens`, followed by `draft`."""

    decoding: Decoding
    noise_key: int
    prompt_length: int
    tokens: list[int]
    draft: Sequence[int] = ()
    guide: Guide | None = None

    @property
    def num_generated(self) -> int:
        return len(self.tokens) + len(self.draft) - self.prompt_length

    def history(self) -> list[int]:
        return [*self.tokens, *self.draft]


def apply_rules(logits: torch.Tensor, draws: Sequence[Draw], decoding: Decoding) -> torch.Tensor:
    """`logits` is [draws, vocabulary], and is left as it is."""
    if (penalty := decoding.repetition_penalty) != 1:
        seen = _indices((set(draw.history()) for draw in draws), logits)
        scores = logits[seen]
        logits = logits.index_put(seen, torch.where(scores < 0, scores * penalty, scores / penalty))
    if decoding.presence_penalty or decoding.frequency_penalty:
        used = _indices((draw.history()[draw.prompt_length :] for draw in draws), logits)
        counts = torch.zeros_like(logits).index_put_(used, logits.new_ones(()), accumulate=True)
        logits = logits - decoding.frequency_penalty * counts - decoding.presence_penalty * (counts > 0)
    if any(banned := [list(_banned(draw)) for draw in draws]):
        logits = logits.index_put(_indices(banned, logits), logits.new_full((), -torch.inf))
    if masks := [draw.guide.allowed([*draw.tokens[draw.prompt_length :], *draw.draft]) for draw in draws if draw.guide]:
        forbidden = upload(forbidden_tokens(masks, logits.shape[1]), logits.device)
        logits = torch.where(forbidden, -torch.inf, logits)  # faster than masked_fill
    if any(forced := [_forced(draw) for draw in draws]):
        is_forced = upload([bool(tokens) for tokens in forced], logits.device)
        logits = logits.masked_fill(is_forced[:, None], -torch.inf)
        logits.index_put_(_indices(forced, logits), logits.new_zeros(()))
    return logits


def _banned(draw: Draw) -> Iterator[int]:
    decoding, output = draw.decoding, draw.decoding.format
    yield from output.suppressed
    if draw.num_generated == 0:
        yield from output.suppressed_first
    if draw.num_generated < decoding.min_new_tokens:
        yield from output.end_tokens
    if not (output.banned_runs or decoding.no_repeat_ngram_size):
        return
    history = draw.history()
    for *lead, last in output.banned_runs:
        if history[len(history) - len(lead) :] == lead:
            yield last
    if size := decoding.no_repeat_ngram_size:
        lead = history[len(history) - size + 1 :]
        for start in range(len(history) - size + 1):
            if history[start : start + size - 1] == lead:
                yield history[start + size - 1]


def _forced(draw: Draw) -> tuple[int, ...]:
    output = draw.decoding.format
    if output.forced_end and draw.num_generated == draw.decoding.max_new_tokens - 1:
        return output.forced_end
    if output.forced_start is not None and draw.prompt_length + draw.num_generated == 1:
        return (output.forced_start,)
    return ()


def _indices(tokens_by_row: Iterable[Iterable[int]], logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    size = logits.shape[1]
    pairs = [(row, token) for row, tokens in enumerate(tokens_by_row) for token in tokens if 0 <= token < size]
    rows, columns = upload(pairs, logits.device, torch.long).view(-1, 2).unbind(1)
    return rows, columns
