"""Questions with `after` or `when`: finds the answers that they follow, and holds them until those are there."""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from pipeline.errors import BadRowError
from pipeline.prompts.prompt import ROW_ANSWERS, EarlierAnswer
from pipeline.resume.diff import REQUEST, ResumePlan
from pipeline.resume.journal import MAX_FILES_IN_MEMORY, Destinations
from pipeline.resume.keys import Mask
from pipeline.resume.scan import Slice
from pipeline.resume.stored import split_by_file
from pipeline.run.prepare import PreparedJob
from pipeline.run.requests import WantedRow
from pipeline.sources.source import Values, take_rows
from pipeline.task import EARLIER, SKIPPED, Ask, Record
from workers.protocol.requests import NO_ROW, RowError

Positions = npt.NDArray[np.int64]


class Followed(NamedTuple):
    """What a later question needs of an earlier one."""

    outcome: EarlierAnswer | RowError | None  # None if it was not asked
    lengths: Record  # see `EARLIER`
    request: int = NO_ROW


@dataclass
class FollowUp:
    ask: Ask
    row: WantedRow
    values: Values
    earlier: list[Followed | int]  # for each turn before it: the answer, or the position of the key that will get it

    @property
    def awaited(self) -> list[int]:
        return [each for each in self.earlier if isinstance(each, int)]

    @property
    def lengths(self) -> list[Record]:
        return [each.lengths for each in self.earlier if isinstance(each, Followed)]

    def resolved(self) -> tuple[WantedRow, Values | RowError | None]:
        """The values for its prompt, or why it has none, or None if it is not asked."""
        earlier, row = [each for each in self.earlier if isinstance(each, Followed)], self.row
        row = row._replace(follows=earlier[-1].request) if earlier else row
        answers = []
        for outcome, _, _ in earlier:
            if not isinstance(outcome, EarlierAnswer):
                return row, outcome
            answers.append(outcome)
        variables = {name: value for answer in answers for name, value in answer.variables.items()}
        try:
            is_asked = self.ask.condition is None or self.ask.condition.holds(self.values | variables)
        except BadRowError as error:
            return row, error.row_error()
        return row, self.values | {ROW_ANSWERS: answers} if is_asked else None


class Conversations:
    """Knows where each earlier answer comes from. The input's thread reads the stored ones through it."""

    def __init__(self, prepared: PreparedJob, resume: ResumePlan) -> None:
        self.asks, self._resume = prepared.asks, resume
        self._offsets = np.cumsum([0, *(ask.num_samples for ask in self.asks)]).tolist()  # of keys within a row
        files, columns = resume.stored.all_files, prepared.output_columns()
        self._answers_in = lru_cache(MAX_FILES_IN_MEMORY)(lambda number: columns.read_answers(files[number]))

    def follow_up(self, row: WantedRow, values: Values, stored: dict[int, Followed]) -> FollowUp:
        row_start = row.position - row.position % self._offsets[-1]
        positions = (row_start + self._offsets[index] for index in self.asks[row.ask].earlier)
        return FollowUp(
            self.asks[row.ask],
            row,
            values,
            [stored.get(position) or int(self._source(position)) for position in positions],
        )

    def read_stored(self, input_slice: Slice) -> dict[int, Followed]:
        """By position: the stored answers that the slice's requests follow."""
        resume = self._resume
        found: dict[int, Followed] = {}
        for index, positions in self._followed(input_slice.positions).items():
            ask, positions = self.asks[index], np.unique(positions)
            positions = positions[~resume.is_new[positions]]
            for number, places, rows in split_by_file(resume.file_starts, resume.origin[positions]):
                answers = take_rows(ask.unmixed(self._answers_in(number)), rows)
                answered = as_followed(ask, answers, [False] * len(rows), [NO_ROW] * len(rows))
                found.update(zip(positions[places].tolist(), answered, strict=True))
        return found

    def count_uses(self) -> npt.NDArray[np.int32]:
        """For each key, the number of requests that wait for this run's answer to it."""
        uses = np.zeros(len(self._resume.origin), np.int32)
        for positions in self._followed(slice(0, len(uses))).values():
            np.add.at(uses, self._source(positions[self._resume.is_new[positions]]), 1)
        return uses

    def _source(self, positions: Any) -> Any:
        """A row that repeats another gets that one's answer."""
        origins = self._resume.origin[positions]
        return np.where(origins == REQUEST, positions, origins - self._resume.num_stored)

    def _followed(self, keys: slice) -> dict[int, Positions]:
        """For each question: the positions of its keys, once for every request among `keys` that follows it."""
        offsets, found = self._offsets, defaultdict(list)
        is_requested = (self._resume.origin[keys] == REQUEST).reshape(-1, offsets[-1])
        for index, ask in enumerate(self.asks):
            rows = np.flatnonzero(is_requested[:, offsets[index] : offsets[index + 1]].any(1))
            for earlier in ask.earlier:
                found[earlier].append(keys.start + rows * offsets[-1] + offsets[earlier])
        return {index: np.concatenate(arrays) for index, arrays in found.items()}


class WaitingRoom:
    """Holds follow-ups for the answers that this run computes, and each such answer until its last follow-up has it."""

    def __init__(self, conversations: Conversations) -> None:
        self._conversations, self._uses = conversations, conversations.count_uses()
        self._answers: dict[int, Followed] = {}
        self._waiting: dict[int, list[FollowUp]] = defaultdict(list)
        self._unchecked: list[FollowUp] = []
        self._earlier: dict[int, list[Record]] = {}  # see `Chunk`

    def add(self, follow_ups: list[FollowUp], earlier: dict[int, list[Record]]) -> None:
        self._unchecked += follow_ups
        self._earlier |= earlier

    def note(
        self, index: int, destinations: Destinations, samples: pa.Table, are_retryable: Mask, requests: Positions
    ) -> pa.Table:
        """Takes a question's answers on their way to the journal, and returns them with what a follow-up stores."""
        ask, positions = self._conversations.asks[index], destinations["position"]
        if ask.earlier:
            lengths = pa.array([self._earlier.pop(position, None) for position in positions.tolist()], EARLIER.type)
            column = lengths.take(np.arange(len(positions)).repeat(destinations["num_samples"]))
            samples = samples.set_column(samples.schema.get_field_index(EARLIER.name), EARLIER, column)
        if len(used := np.flatnonzero(self._uses[positions])):  # such a question has one sample
            name, lengths = "num_input_tokens", pa.array(destinations["num_input_tokens"], pa.int32())
            answers = take_rows(samples.set_column(samples.schema.get_field_index(name), name, lengths), used)
            followed = as_followed(ask, answers, are_retryable[used].tolist(), requests[used].tolist())
            for position, answer in zip(positions[used].tolist(), followed, strict=True):
                self._answers[position] = answer
                self._unchecked += self._waiting.pop(position, ())
        return samples

    def release(self) -> list[FollowUp]:
        """Those that now have all their earlier answers, in input order."""
        released = []
        for follow_up in self._unchecked:
            if missing := [position for position in follow_up.awaited if position not in self._answers]:
                self._waiting[missing[-1]].append(follow_up)
            else:
                follow_up.earlier = [self._take(each) if isinstance(each, int) else each for each in follow_up.earlier]
                released.append(follow_up)
        self._unchecked = []
        return sorted(released, key=lambda follow_up: follow_up.row.position)

    def _take(self, position: int) -> Followed:
        self._uses[position] -= 1
        return self._answers[position] if self._uses[position] else self._answers.pop(position)


def as_followed(ask: Ask, answers: pa.Table, are_retryable: list[bool], requests: list[int]) -> list[Followed]:
    if ask.job.task == "label":  # as calibrated, with its score; references play no part
        references = pa.table({name: pa.nulls(len(answers)) for name in ask.job.scored_columns})
        answers = ask.with_derived(references, answers)
    lengths = [field.name for field in EARLIER.type.value_type]
    wanted = {*lengths, *ask.variables.values(), "generated_text", "tool_calls", "error", "error_kind"}
    rows, found = answers.select([name for name in answers.column_names if name in wanted]).to_pylist(), []
    for row, is_retryable, request in zip(rows, are_retryable, requests, strict=True):
        found.append(Followed(_outcome(ask, row, is_retryable), {name: row[name] for name in lengths}, request))
    return found


def _outcome(ask: Ask, row: Record, is_retryable: bool) -> EarlierAnswer | RowError | None:
    follows = f"it follows '{ask.name}'"
    if row["finish_reason"] == SKIPPED:
        return None
    if row["error"] is not None:
        return RowError("input", f"{follows}, which failed", is_transient=is_retryable)
    if row.get("tool_calls"):
        return RowError("input", f"{follows}, which called a tool; no question can follow that")
    if row["generated_text"] is None:
        return RowError("input", f"{follows}, which was cut off in its reasoning; raise its max_new_tokens")
    variables = {variable: row[column] for variable, column in ask.variables.items()}
    text = row["generated_text"]
    if ask.job.task == "label":
        text = ", ".join(variables[ask.name]) if ask.job.label.multi else variables[ask.name]
    return EarlierAnswer(text, variables, is_choice=ask.job.task == "label")
