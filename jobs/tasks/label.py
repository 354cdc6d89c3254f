"""The `label` task: choose one of the given labels for each row, or any number of them."""

from collections import Counter
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jobs.scoring.calibration import calibration_for
from jobs.scoring.labels import MIN_PROBABILITY
from jobs.scoring.ratings import label_scorer
from jobs.scoring.statistics import Numbers
from jobs.scoring.tags import TagScorer, verdict
from jobs.tasks.generate import end_tokens
from jobs.tasks.scored import ChoiceTask
from pipeline.errors import BadRowError, JobError
from pipeline.models import Models
from pipeline.prompts.chat.format import ChatFormat
from pipeline.prompts.prompt import Prompt, PromptNeeds
from pipeline.sources.combined import Input
from pipeline.sources.source import Values, take_rows
from pipeline.spec.job import Job
from pipeline.spec.scoring import MAX_CALIBRATED_CHOICES
from pipeline.task import ANSWER_COLUMNS, Columns
from workers.protocol.requests import Choices, Options, Request
from workers.protocol.wire import Shard

# With `skip_unlikely`, options that hold this share of all options' probability between them may go unscored.
TOLERANCE = 5e-4


class LabelTask(ChoiceTask):
    def __init__(self, job: Job, models: Models, chat: ChatFormat, data: Input) -> None:
        assert isinstance(job.label.choices, list)
        self._labels, self._is_greedy = job.label.choices, job.label.method == "greedy"
        self._label_scorer = scorer = label_scorer(job, data.schema)
        scorer.check_references(data)
        super().__init__(job, models, chat, data.schema, scorer, "labels")
        self.calibration = calibration_for(job.label, scorer)
        # Otherwise every label is scored, so that calibration can be turned on later without a model.
        skips_unlikely = job.label.skip_unlikely or len(self._labels) > MAX_CALIBRATED_CHOICES
        self._tolerance = TOLERANCE if skips_unlikely and not self._is_greedy else 0
        self._end_tokens, self._stops = sorted(end_tokens(models)), job.decoding.stop
        if not self._end_tokens and not self._stops:
            raise JobError("the model has no end token; set decoding.stop to the text that follows a label")
        texts = tuple(label + ending for label in self._labels for ending in ("", *self._stops))
        self._choices = lru_cache(64)(self._make_choices)
        self.answer_schema = pa.schema(
            ANSWER_COLUMNS
            | self._reasoning.columns
            | {"predicted_label": pa.string(), "confidence": pa.float32(), "label_mass": pa.float32()}
            | scorer.answer_columns
        )
        encoded = models.tokenizer([f" {label}" for label in self._labels], add_special_tokens=False)["input_ids"]
        by_tokens: dict[tuple[int, ...], str] = {}
        for label, tokens in zip(self._labels, encoded, strict=True):
            if (twin := by_tokens.setdefault(tuple(tokens), label)) != label:
                raise JobError(f"label.choices: the tokenizer cannot tell {twin!r} from {label!r}; rename one")
        needs = PromptNeeds(
            answer_room=max(map(len, encoded)) + 2 + max(map(len, self._stops), default=0),
            known_answer=scorer.known_answer if job.label.reference_column else None,
            constants={"choices": self._labels},
            continuations=texts,
        )
        self.needs = self._reasoning.added_to(needs)

    def request(self, row: int, prompt: Prompt, values: Values, identity: bytes, first_sample: int) -> Request:
        return self._chooser.request(row, prompt, self._choices(prompt.options), identity)

    def _columns(self, requests: Shard, logprobs: pa.ListArray) -> Columns:
        tables, places = [], []
        for request, rows in requests.by_settings():
            assert request.choices
            tables.append(self._labels_from(_as_matrix(logprobs.take(rows)), request.choices))
            places.append(rows)
        table = take_rows(pa.concat_tables(tables), np.argsort(np.concatenate(places)))
        return dict(zip(table.column_names, table.columns, strict=True))

    def _labels_from(self, logprobs: Numbers, choices: Choices) -> pa.Table:
        """`logprobs` is [rows, options]. No row's numbers depend on the others."""
        owners, best = np.array(choices.labels), logprobs.max(1)
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        weights = np.add.reduceat(np.exp(logprobs - best[:, None]), starts, axis=1)
        totals, is_scored = weights.sum(1), np.logical_or.reduceat(np.isfinite(logprobs), starts, axis=1)
        shares = np.maximum(weights / totals[:, None], is_scored * MIN_PROBABILITY)
        columns = self._label_scorer.answers_from(shares)
        winning_options = np.where(owners == shares.argmax(1)[:, None], logprobs, -np.inf).argmax(1)
        tokens = pa.array([choices.options[option] for option in winning_options.tolist()], pa.list_(pa.int32()))
        if self._is_greedy:
            columns = {"predicted_label": columns["predicted_label"], "confidence": np.exp(best).astype(np.float32)}
        else:
            columns["label_mass"] = (np.exp(best) * totals).astype(np.float32)
        return pa.table(columns | {"generated_text": columns["predicted_label"], "generated_tokens": tokens})

    def _make_choices(self, encoded: Options) -> Choices:
        """An option for each way in which each label can end."""
        width, options, owners = 1 + len(self._stops), [], []
        prefixes = Counter(bare[:end] for bare in encoded[::width] if self._is_greedy for end in range(len(bare) + 1))
        for owner in range(len(self._labels)):
            bare, *stopped = encoded[owner * width : (owner + 1) * width]
            endings = [*((*bare, token) for token in self._end_tokens), *stopped]
            # Greedy decoding need not ask how a label ends, unless another goes on from there.
            if self._is_greedy and prefixes[bare] == 1:
                endings = endings[:1]
            # What follows one ending must not count again under a longer one.
            endings = [ending for ending in dict.fromkeys(endings) if not _extends_any(ending, endings)]
            options += endings
            owners += [owner] * len(endings)
        if len(set(options)) < len(options):
            raise BadRowError("after this prompt, two labels have the same tokens")
        return Choices(tuple(options), self._tolerance, self._is_greedy, tuple(owners))


class TagTask(ChoiceTask):
    """Scores `TAG: yes` against `TAG: no` as the answer, for each tag by itself. The prompt is computed once."""

    def __init__(self, job: Job, models: Models, chat: ChatFormat, data: Input) -> None:
        self._tags = scorer = TagScorer(job, data.schema)
        scorer.check_references(data)
        super().__init__(job, models, chat, data.schema, scorer, "tags")
        self.calibration = calibration_for(job.label, scorer)
        self.answer_schema = pa.schema(ANSWER_COLUMNS | self._reasoning.columns | scorer.answer_columns)
        texts = tuple(verdict(tag, applies) for tag in scorer.labels for applies in (False, True))
        needs = PromptNeeds(
            answer_room=max(map(len, models.tokenizer(list(texts), add_special_tokens=False)["input_ids"])) + 2,
            known_answer=scorer.known_answer if job.label.reference_column else None,
            constants={"choices": scorer.labels},
            continuations=texts,
        )
        self.needs = self._reasoning.added_to(needs)

    def request(self, row: int, prompt: Prompt, values: Values, identity: bytes, first_sample: int) -> Request:
        if len(set(prompt.options)) < len(prompt.options):
            raise BadRowError("after this prompt, two tags have the same tokens")
        return self._chooser.request(row, prompt, Choices(prompt.options), identity)

    def _columns(self, requests: Shard, logprobs: pa.ListArray) -> Columns:
        verdicts = _as_matrix(logprobs)
        no, yes = verdicts[:, 0::2], verdicts[:, 1::2]
        columns = self._tags.answers_from(np.exp(yes - np.logaddexp(no, yes)))
        return columns | {"generated_text": pc.binary_join(columns["predicted_labels"], ", ")}


def _as_matrix(logprobs: pa.ListArray) -> Numbers:
    """[rows, options]"""
    return np.asarray(logprobs.flatten()).reshape(len(logprobs), -1)


def _extends_any(tokens: tuple[int, ...], others: list[tuple[int, ...]]) -> bool:
    return any(len(other) < len(tokens) and tokens[: len(other)] == other for other in others)
