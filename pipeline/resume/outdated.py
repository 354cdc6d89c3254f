"""Finds the stored answers that a job may not use, though they have its keys.

An answer is outdated if a lower `max_new_tokens` cut it off, or one that it follows; or if calibration needs
probabilities that it lacks. The answer itself shows that, so it does not matter which run wrote it. In memory it gets
another key, like the answer to a row that was edited since: its row still counts as finished, and is computed again.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.prompts.text import TextPrompts
from pipeline.resume.columns import OutputColumns
from pipeline.resume.keys import Mask, RowKeys, answer_keys, input_row_of, is_in, joined, places_of, sorted_digests
from pipeline.resume.stored import AnswerFile, Stored
from pipeline.task import EARLIER, Ask

CUT_OFF = "max_new_tokens was raised, and they had reached the lower limit"
LACKING = "label.calibrate needs the probabilities of labels that were skipped"


class OutdatedAnswers:
    def __init__(self, asks: tuple[Ask, ...], columns: OutputColumns, forces_last_token: bool) -> None:
        self._asks, self._columns, self._forces_last_token = asks, columns, forces_last_token
        self._by_reason: dict[str, list[RowKeys]] = defaultdict(list)

    def set_apart(self, stored: Stored) -> Stored:
        if not any(
            ask.earlier_limits or (ask.task.calibration and ask.task.calibration.corrected) for ask in self._asks
        ):
            return stored
        kinds = ("answer_files", "removed", "set_aside", "borrowed")
        marked: dict[str, Any] = {kind: list(map(self._marked, getattr(stored, kind))) for kind in kinds}
        outdated = [_with_other_key(keys) for arrays in self._by_reason.values() for keys in arrays]
        return replace(stored, **marked, outdated=joined(outdated))

    def reasons(self, input_keys: RowKeys, is_new: Mask) -> dict[str, int]:
        """Why finished rows are computed again, and how many for each reason."""
        counts = {}
        for reason, arrays in self._by_reason.items():
            is_outdated = is_new & is_in(sorted_digests(map(answer_keys, arrays)), answer_keys(input_keys))
            counts[reason] = len(np.unique(input_row_of(input_keys)[is_outdated]))
        return {reason: count for reason, count in counts.items() if count}

    def _marked(self, file: AnswerFile) -> AnswerFile:
        # The layout changes with a limit and with calibration, so a part that has it was checked as it was written.
        if not len(file.keys) or (file.part and file.part.layout == self._columns.layout):
            return file
        answers, keys = self._columns.read_answers(file), file.keys.copy()
        for ask in self._asks:
            places = places_of(ask, keys)
            samples = ask.unmixed(answers)
            samples = samples.select([name for name in samples.column_names if _is_small(name)]).take(places)
            found = {CUT_OFF: self._is_cut_off(ask, samples) | self._follows_cut_off(ask, samples)}
            if ask.task.calibration:
                found[LACKING] = ask.task.calibration.lacks_probabilities(samples)
            for reason, is_outdated in found.items():
                if len(rows := places[is_outdated]):
                    self._by_reason[reason].append(file.keys[rows])
                    keys[rows] = _with_other_key(file.keys[rows])
        return replace(file, keys=keys)

    def _is_cut_off(self, ask: Ask, samples: pa.Table) -> Mask:
        is_cut_off = np.isin(np.asarray(samples["num_generated_tokens"].fill_null(0)), ask.earlier_limits)
        if not self._forces_last_token:
            is_cut_off &= np.asarray(pc.not_equal(samples["finish_reason"], "stop").fill_null(False))
        if ask.earlier_limits and ask.job.prompt.truncate and isinstance(ask.prompts, TextPrompts):
            is_cut_off |= np.asarray(samples["num_input_tokens"].fill_null(0)) > ask.prompts.max_prompt_tokens
        return is_cut_off

    def _follows_cut_off(self, ask: Ask, samples: pa.Table) -> Mask:
        found = np.zeros(len(samples), bool)
        for turn, index in enumerate(ask.earlier):
            lengths = pa.Table.from_struct_array(pc.list_element(samples[EARLIER.name], turn))
            found |= self._is_cut_off(self._asks[index], lengths) if len(samples) else False
        return found


def _is_small(column: str) -> bool:
    return column in ("label_probabilities", EARLIER.name, *(field.name for field in EARLIER.type.value_type))


def _with_other_key(keys: RowKeys) -> RowKeys:
    """Without touching what the row's identity, or another of its questions, is made from."""
    keys = keys.copy()
    words = keys["ask_content"] if "ask_content" in (keys.dtype.names or ()) else keys["content"][:, 0]
    words += np.uint64(0x9E3779B97F4A7C15)
    return keys
