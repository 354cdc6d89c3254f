"""`_job.json`: the job that an output holds, and whether another job may add to it."""

import itertools
import json
import uuid
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from importlib import metadata
from typing import Any, Self

import xxhash
from pydantic import BaseModel, Field, ValidationError, model_validator

from pipeline.errors import DamagedOutputError, JobError, url_without_credentials
from pipeline.output.fits import Fit
from pipeline.output.manifest import Manifest
from pipeline.output.names import JOB
from pipeline.spec.decoding import DecodingSpec
from pipeline.spec.explain import sections_of
from pipeline.spec.job import Job
from pipeline.spec.questions import QuestionSpec
from pipeline.spec.secrets import without_secrets
from pipeline.spec.section import MAX_COUNT
from pipeline.storage.store import Store, damaged, json_bytes

FORMAT_VERSION = 3
LIBRARIES = ("shardgen", "torch", "transformers", "tokenizers", "ray", "pyarrow")
LOCATIONS = (
    "output.path",
    "prompt.chat_template",
    "prompt.few_shot",
    "prompt.media_roots",
)
# These decide a row's answer, or where it is found. Files count by their fingerprint, not their path.
DECISIVE = (
    *("model.dtype", "input.id_column", "prompt.", "decoding.", "engine.cache_dtype", "output.prefix"),
    *("label.choices", "label.method", "eval.choices_column", "eval.choice_delimiter", "eval.window_tokens"),
    *("model.long_context", "label.multi", "embed.", "input.chunk"),
)
NOT_DECISIVE = ("prompt.chat_template", "prompt.few_shot", "prompt.media_roots")
MAX_CHARACTERS_SHOWN = 200


class QuestionRecord(BaseModel):
    settings: dict[str, Any]  # that decide its answers, without those at their defaults
    num_samples: int
    examples: str | None = None  # their fingerprint
    stored_as: str = ""  # the name that it was first asked under, made unique in its folder
    after: str | None = None
    follows: str | None = None  # changes when an answer before it would
    first_id: int | None = None  # which it keeps when its `max_new_tokens` is raised

    @classmethod
    def of(cls, question: QuestionSpec, alone: Job, examples: str | None, follows: str | None) -> "QuestionRecord":
        own = question.model_dump(include={"ask", "when"}, exclude_none=True)
        label = alone.label.model_dump(mode="json", exclude_defaults=True, include={"choices", "method", "multi"})
        decoding = alone.decoding.model_dump(mode="json", exclude_defaults=True, exclude={"n"})
        settings, after = own | label | decoding, question.after
        return cls(settings=settings, num_samples=alone.decoding.n, examples=examples, after=after, follows=follows)

    @property
    def id(self) -> int:
        """What its answers are stored under: part of the output format."""
        return self.first_id or self.id_as(self.stored_as)

    @property
    def limit(self) -> int:
        return int(self.settings.get("max_new_tokens", DecodingSpec().max_new_tokens))

    def id_as(self, name: str) -> int:
        described = [name, sorted(self.settings.items()), self.examples, *filter(None, [self.follows])]
        return xxhash.xxh3_64_intdigest(json.dumps(described).encode())

    def raises_limit_of(self, earlier: "QuestionRecord") -> bool:
        """Whether only `max_new_tokens` is higher. Never with beams, where that can change a finished answer."""
        before, after = (
            each.model_copy(update={"settings": each.settings | {"max_new_tokens": 0}}) for each in (earlier, self)
        )
        return self.limit > earlier.limit and "num_beams" not in self.settings and before.id_as("") == after.id_as("")

    def differences(self, later: "QuestionRecord", name: str) -> list[str]:
        """A line for each change. A change in a question that this one follows is reported for that question."""
        lines = []
        if later.after != self.after and later.follows != self.follows:
            lines.append(f"questions.{name}.after: {_change(self.after, later.after)}")
        for key, field in QuestionSpec.model_fields.items():
            if key == "max_new_tokens" and later.limit > self.limit and "num_beams" not in self.settings:
                continue
            before, after = self.settings.get(key, field.default), later.settings.get(key, field.default)
            if (key in self.settings or key in later.settings) and json.dumps(before) != json.dumps(after):
                lines.append(f"questions.{name}.{key}: {_change(before, after)}")
        if later.num_samples < self.num_samples:
            lines.append(f"questions.{name}.n: {_change(self.num_samples, later.num_samples)}")
        if later.examples != self.examples:
            lines.append(f"questions.{name}: its set of examples changed")
        return lines


def with_stored_names(
    questions: dict[str, QuestionRecord], known: Sequence[QuestionRecord]
) -> dict[str, QuestionRecord]:
    """A question that asks what a known one did, or only allows more tokens, takes its stored name and its id."""
    unclaimed: dict[int, list[str]] = {}
    for question in known:
        unclaimed.setdefault(question.id_as(""), []).append(question.stored_as)
    names: dict[str, str] = {}
    for name, question in questions.items():  # of equal questions, each keeps its own
        if name in (equal := unclaimed.get(question.id_as(""), [])):
            names[name] = equal.pop(equal.index(name))
    for name in (name for name in questions if name not in names):
        if equal := unclaimed.get(questions[name].id_as(""), []):
            names[name] = equal.pop(0)
    by_name = {question.stored_as: question for question in known}
    taken = set(by_name)
    for name in (name for name in questions if name not in names):
        free = (by_name[each] for each in by_name.keys() - names.values())
        lower = [each for each in free if questions[name].raises_limit_of(each)]
        if lower:
            names[name] = max(lower, key=lambda each: (each.stored_as == name, each.limit, each.stored_as)).stored_as
        else:
            candidates = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))
            taken.add(names.setdefault(name, next(itertools.filterfalse(taken.__contains__, candidates))))
    named = {name: question.model_copy(update={"stored_as": names[name]}) for name, question in questions.items()}
    for question in named.values():
        if (earlier := by_name.get(question.stored_as)) and earlier.id != question.id:
            question.first_id = earlier.id
    return named


class JobRecord(BaseModel):
    format_version: int
    results_id: str = Field(default_factory=lambda: uuid.uuid4().hex)  # new whenever an output starts afresh
    first_run_at: datetime  # local time, and the date that templates see
    job: dict[str, Any]
    fingerprint: dict[str, str | None]
    versions: dict[str, str | None]
    questions: dict[str, QuestionRecord] = {}
    other_questions: list[QuestionRecord] = []  # that the job does not ask, and whose answers are set aside
    is_trial: bool = False
    is_dtype_chosen_by_cpu: bool = False  # under `model.dtype: auto`. Before format 3, this was not recorded.
    fits: dict[int, Fit] = {}  # by a question's id
    earlier_limits: dict[int, tuple[int, ...]] = {}  # by a question's id: its earlier values of `max_new_tokens`

    @model_validator(mode="after")
    def _upgrade(self) -> Self:
        if self.format_version < 3:
            self.is_trial = any(self.job.get("input", {}).get(key) is not None for key in ("limit", "sample"))
            for name, question in self.questions.items():
                question.stored_as = name
        return self

    @property
    def known_questions(self) -> list[QuestionRecord]:
        return [*self.questions.values(), *self.other_questions]

    def knowing(self, questions: list[QuestionRecord]) -> "JobRecord":
        """A copy whose `other_questions` also has those of `questions` that this record lacks."""
        known = {question.stored_as for question in self.known_questions}
        others = [*self.other_questions, *(question for question in questions if question.stored_as not in known)]
        return self.model_copy(update={"format_version": FORMAT_VERSION, "other_questions": others})

    def with_history_of(self, others: Sequence["JobRecord"]) -> "JobRecord":
        """A copy that also knows the others' questions and limits, so their answers are found under the same ids."""
        record, limits = self, dict(self.earlier_limits)
        for other in others:
            record = record.knowing(other.known_questions)
            for id_ in [question.id for question in other.known_questions] or [0]:
                limits[id_] = tuple({*limits.get(id_, ()), *other.limits_below(id_, MAX_COUNT)})
        return record.model_copy(update={"earlier_limits": limits})

    def limits_below(self, question_id: int, limit: int) -> tuple[int, ...]:
        """The lower values of `max_new_tokens` that a question has had."""
        last = [question.limit for question in self.known_questions if question.id == question_id]
        last += [] if question_id else [_flat(self.job)["decoding.max_new_tokens"]]
        return tuple(sorted({each for each in (*self.earlier_limits.get(question_id, ()), *last) if each < limit}))

    def to_bytes(self) -> bytes:
        return json_bytes(self.model_dump(mode="json"))

    @classmethod
    def of(
        cls, job: Job, fingerprint: dict[str, str | None], questions: dict[str, QuestionRecord], now: datetime
    ) -> "JobRecord":
        settings = job.model_dump(mode="json")
        for section, _, key in (location.partition(".") for location in LOCATIONS):
            settings[section][key] = _scrubbed(settings[section][key])
        exports = settings["export"] if isinstance(settings["export"], list) else [settings["export"]]
        for keys in (settings["input"], *exports):
            keys["path"] = _scrubbed(keys["path"])
            keys["query"] = keys["query"] and without_secrets(keys["query"])
        versions = {name: _version(name) for name in LIBRARIES}
        return cls(
            format_version=FORMAT_VERSION,
            first_run_at=now,
            job=settings,
            fingerprint=fingerprint,
            versions=versions,
            questions=questions,
        )

    @classmethod
    def read(cls, store: Store) -> "JobRecord | None":
        """Reads the manifest's spare copy if `_job.json` is lost."""
        try:
            content = store.read_json(JOB)
        except DamagedOutputError:
            if (content := Manifest.read(store).job_record) is None:
                raise
        if content is None and (content := Manifest.read(store).job_record) is None:
            return None
        version = content.get("format_version") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise JobError(f"{store} has format version {version}, from a later shardgen; upgrade shardgen")
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise damaged(store, JOB, error) from None

    def pin(self, job: Job) -> Job:
        """The job with the revision, dtype and `prompt.always_reasons` that it leaves open taken from this record."""
        model, recorded = job.model, self.job["model"]
        revision = model.revision or (recorded["revision"] if recorded["name"] == model.name else None)
        dtype = recorded["dtype"] if model.dtype == "auto" else model.dtype
        if job.prompt.always_reasons == "auto":
            known = {"always_reasons": self.job["prompt"].get("always_reasons", "auto")}
            job = job.model_copy(update={"prompt": job.prompt.model_copy(update=known)})
        return job.model_copy(update={"model": model.model_copy(update={"revision": revision, "dtype": dtype})})

    def differences(self, later: "JobRecord") -> list[str]:
        """A line for each change that would make `later` answer a row differently. Questions have their own."""
        if bool(self.questions) != bool(later.questions):
            return [f"questions: {_change(list(self.questions), list(later.questions))}"]
        before, after = _flat(self.job), _flat(later.job)
        if self.questions:  # `decoding` is only their defaults
            before |= {key: value for key, value in after.items() if key.startswith("decoding.")}
        if before["prompt.always_reasons"] == "auto":  # the rows that it changes get other keys
            before["prompt.always_reasons"] = after["prompt.always_reasons"]
        if after["decoding.n"] > before["decoding.n"]:
            before["decoding.n"] = after["decoding.n"]
        lines = [
            f"{key}: {_change(before[key], value)}"
            for key, value in after.items()
            if key.startswith(DECISIVE) and not key.startswith(NOT_DECISIVE) and _differ(key, before[key], value)
        ]
        changed = [name for name, value in later.fingerprint.items() if value != self.fingerprint.get(name)]
        if "weights" in changed:
            keys = [key for key in ("model.name", "model.revision") if before[key] != after[key]]
            lines += (f"{key}: {_change(before[key], after[key])}" for key in keys)
        return lines + [f"the {name.replace('_', ' ')} changed" for name in changed]


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    """By dotted key. A key that the record lacks takes its default."""
    return {
        f"{name}.{key}": (settings.get(name) or {}).get(key, field.default)
        for name, section in sections_of(Job).items()
        for key, field in section.model_fields.items()
        if name != "export"  # it may be a list, and decides no answer
    }


def _differ(key: str, before: Any, after: Any) -> bool:
    is_ordered = key in ("decoding.json_schema", "prompt.tools")  # the model sees their properties in that order
    return json.dumps(before) != json.dumps(after) if is_ordered else bool(before != after)


def _change(before: Any, after: Any) -> str:
    """Describes a change. If the values are long, it shows only the place where they first differ."""
    old, new = (json.dumps(value, ensure_ascii=False) for value in (before, after))
    same = next((index for index, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), 0)
    start = max(0, same - MAX_CHARACTERS_SHOWN // 4) if max(len(old), len(new)) > MAX_CHARACTERS_SHOWN else 0
    end = start + MAX_CHARACTERS_SHOWN
    return f"was {_excerpt(old, start, end)}, is now {_excerpt(new, start, end)}"


def _excerpt(text: str, start: int, end: int) -> str:
    before = "..." if start else ""
    after = "..." if end < len(text) else ""
    return before + text[start:end] + after


def _scrubbed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _scrubbed(item) if key == "path" else item for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_scrubbed, value))
    return url_without_credentials(value) if isinstance(value, str) else value


@cache
def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:  # shardgen, run from a checkout
        return None
