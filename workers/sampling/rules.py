"""Changes to the logits that depend on a sequence's own tokens: biases, penalties, bans and forced tokens."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from cachelib.arrays import Floats, Ints
from cachelib.transfer import upload
from workers.protocol.requests import Decoding
from workers.sequence import SequenceGroup, SequenceTable


class Draws(NamedTuple):
    """Tokens to choose, with an entry for each."""

    ids: Ints  # of the sequences
    rows: Ints  # of the logits, all different
    positions: Ints  # that the tokens will have
    # How many earlier tokens the table holds. It lacks only an assistant's draft tokens that are still on the device.
    history_lengths: Ints

    def select(self, indices: Ints) -> "Draws":
        return Draws(*(column[indices] for column in self))


def apply_rules(logits: torch.Tensor, draws: Draws, sequences: SequenceTable) -> torch.Tensor:
    """`logits` is [rows, vocabulary], and is left as it is."""
    ruled = np.flatnonzero(sequences.settings["has_rules"][draws.ids])
    unfinished = _within_thinking_budget(draws, sequences)
    if not len(ruled) and not len(unfinished):
        return logits
    scores = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    _ban_end_tokens(scores, draws.select(unfinished), sequences)
    draws = draws.select(ruled)
    settings = sequences.settings[draws.ids]
    _add_biases(scores, draws.select(np.flatnonzero(settings["has_bias"])), sequences)
    _penalise_repeats(scores, draws, settings["repetition_penalty"], sequences)
    _penalise_counts(scores, draws, settings["presence_penalty"], settings["frequency_penalty"], sequences)
    _ban_and_force(scores, draws.select(np.flatnonzero(settings["has_bans"])), sequences)
    return scores


def forced_tokens(group: SequenceGroup, position: int) -> tuple[int, ...]:
    """The only tokens allowed at this position, whatever the other rules say. It is empty if none is forced."""
    output = group.decoding.format
    if output.forced_end and position - group.prompt_length == group.decoding.max_new_tokens - 1:
        return output.forced_end
    if output.forced_start is not None and position == 1:
        return (output.forced_start,)
    return ()


def _within_thinking_budget(draws: Draws, sequences: SequenceTable) -> Ints:
    """Reasoning with a thinking budget is always followed by an answer, so the sequence may not end in it."""
    limited = np.flatnonzero(sequences.settings["has_thinking_budget"][draws.ids])
    reasoning_states, positions = sequences.reasoning_states[draws.ids[limited]], draws.positions[limited]
    inside: Ints = limited[(reasoning_states["start"] <= positions) & (positions < reasoning_states["end"])]
    return inside


def _ban_end_tokens(scores: torch.Tensor, draws: Draws, sequences: SequenceTable) -> None:
    size, end_sets = scores.shape[1], sequences.settings["end_set"][draws.ids]
    for end_set in np.unique(end_sets).tolist():
        tokens = np.array([token for token in sequences.end_sets[end_set] if token < size], np.int64)
        places = draws.rows[end_sets == end_set, None] * size + tokens
        scores.view(-1).index_fill_(0, upload(places.ravel(), scores.device), -torch.inf)


def _add_biases(scores: torch.Tensor, draws: Draws, sequences: SequenceTable) -> None:
    size = scores.shape[1]
    places: list[int] = []
    biases: list[float] = []
    for sequence_id, row in zip(draws.ids.tolist(), draws.rows.tolist(), strict=True):
        for token, bias in sequences[sequence_id].group.decoding.logit_bias:
            if token < size:  # an assistant may have fewer
                places.append(row * size + token)
                biases.append(bias)
    if places:
        scores.view(-1).index_add_(0, upload(places, scores.device), upload(biases, scores.device, torch.float32))


def _penalise_repeats(scores: torch.Tensor, draws: Draws, penalties: Floats, sequences: SequenceTable) -> None:
    counts = np.where(penalties != 1, draws.history_lengths, 0)
    if counts.any():
        places, owners = _places_of_history(scores, draws, counts, sequences)
        seen, penalty = scores.take(places), upload(penalties.copy(), scores.device)[owners]
        scores.view(-1).scatter_(0, places, torch.where(seen < 0, seen * penalty, seen / penalty))


def _penalise_counts(
    scores: torch.Tensor, draws: Draws, presence: Floats, frequency: Floats, sequences: SequenceTable
) -> None:
    num_generated = draws.history_lengths - sequences.settings["prompt_length"][draws.ids]
    counts = np.where((presence != 0) | (frequency != 0), num_generated, 0)
    if counts.any():
        places, owners = _places_of_history(scores, draws, counts, sequences)
        uses = scores.new_zeros(scores.numel()).index_add_(0, places, scores.new_ones(len(places)))[places]
        for_presence, for_each_use = upload(np.stack([presence, frequency]), scores.device)[:, owners]
        scores.view(-1).scatter_(0, places, scores.take(places) - for_each_use * uses - for_presence)


def _places_of_history(
    scores: torch.Tensor, draws: Draws, counts: Ints, sequences: SequenceTable
) -> tuple[torch.Tensor, torch.Tensor]:
    """For the last `counts` tokens before each draw: the token's place in the flattened scores, and the draw."""
    tokens = sequences.tokens.read(draws.ids, draws.history_lengths - counts, counts)
    owners = np.arange(len(counts)).repeat(counts)
    pairs = np.stack([draws.rows[owners] * scores.shape[1] + tokens, owners])
    places, on_device = upload(pairs.compress(tokens < scores.shape[1], axis=1), scores.device)
    return places, on_device


def _ban_and_force(scores: torch.Tensor, draws: Draws, sequences: SequenceTable) -> None:
    size = scores.shape[1]
    banned: list[int] = []
    forced: list[int] = []
    forced_rows: list[int] = []
    for sequence_id, row, position, history_length in zip(*(column.tolist() for column in draws), strict=True):
        group = sequences[sequence_id].group
        if tokens := forced_tokens(group, position):
            forced_rows.append(row)
            forced += (row * size + token for token in tokens if 0 <= token < size)
        else:
            history = sequences.tokens.run(sequence_id, 0, history_length)
            bans = _banned(group.decoding, history, position - group.prompt_length)
            banned += (row * size + token for token in bans if 0 <= token < size)
    if banned:
        scores.view(-1).index_fill_(0, upload(banned, scores.device), -torch.inf)
    if forced_rows:
        scores.index_fill_(0, upload(forced_rows, scores.device), -torch.inf)
        scores.view(-1).index_fill_(0, upload(forced, scores.device, torch.long), 0)


def _banned(decoding: Decoding, history: Ints, num_generated: int) -> Iterator[int]:
    output = decoding.format
    yield from output.suppressed
    if num_generated == 0:
        yield from output.suppressed_first
    if num_generated < decoding.min_new_tokens:
        yield from output.end_tokens
    for *lead, last in output.banned_runs:
        if len(lead) <= len(history) and history[len(history) - len(lead) :].tolist() == lead:
            yield last
    if 0 < (size := decoding.no_repeat_ngram_size) <= len(history):
        ngrams = np.lib.stride_tricks.sliding_window_view(history, size)
        begins_alike = (ngrams[:, :-1] == history[len(history) - size + 1 :]).all(1)
        yield from ngrams[begins_alike, -1].tolist()
