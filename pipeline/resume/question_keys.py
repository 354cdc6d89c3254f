"""The keys of a job with questions: a row has one for each sample of each question."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from pipeline.resume.keys import QUESTION_KEY, RETRY, UNREADABLE, RowKeys, as_words, digest, row_starts
from pipeline.sources.source import Values


@dataclass(frozen=True)
class KeyedQuestion:
    name: str
    id: int  # changes when its answers would
    columns: list[str]  # that its `ask` reads, and the row's prompt does not
    num_samples: int
    is_sampled: bool


class QuestionKeys:
    def __init__(self, questions: list[KeyedQuestion]) -> None:
        self.questions = questions
        self.columns = sorted({name for question in questions for name in question.columns})
        counts = [question.num_samples for question in questions]
        self.pattern = np.zeros(sum(counts), QUESTION_KEY)  # what the keys of all rows have in common
        self.pattern["question_index"] = np.arange(len(questions)).repeat(counts)
        self.pattern["question"] = np.array([question.id for question in questions], np.uint64).repeat(counts)
        self.pattern["is_sampled"] = np.repeat([question.is_sampled for question in questions], counts)
        self.pattern["sample"] = np.concatenate([np.arange(count) for count in counts])

    def spread(self, row_keys: RowKeys, rows: list[Values | str]) -> RowKeys:
        """From one key for each row."""
        keys = self._for_rows(row_keys)
        for question in self.questions:
            digests = [digest({}, []) if isinstance(row, str) else digest(row, question.columns) for row in rows]
            keys["ask_content"][:, self.pattern["question"] == question.id] = as_words(digests)[:, :1]
        return keys.reshape(-1)

    def adopt(self, earlier: RowKeys) -> tuple[RowKeys, npt.NDArray[np.intp]]:
        """This job's keys for rows that another set of questions was asked of, and where each was, or -1."""
        starts = row_starts(earlier)
        earlier_pattern = earlier[: len(earlier) // len(starts)]
        offsets = {pair: offset for offset, pair in enumerate(earlier_pattern[["question", "sample"]].tolist())}
        keys = self._for_rows(earlier[starts])
        keys["state"] = np.where(keys["state"] == UNREADABLE, UNREADABLE, RETRY)
        sources = np.full(keys.shape, -1)
        for offset, pair in enumerate(self.pattern[["question", "sample"]].tolist()):
            if pair in offsets:
                sources[:, offset] = starts + offsets[pair]
                for name in ("ask_content", "state"):
                    keys[name][:, offset] = earlier[name][sources[:, offset]]
        return keys.reshape(-1), sources.reshape(-1)

    def _for_rows(self, row_keys: RowKeys) -> RowKeys:
        keys = np.tile(self.pattern, (len(row_keys), 1))  # [rows, keys of a row]
        for name in ("content", "identity", "state"):
            keys[name] = row_keys[name][:, None]
        return keys
