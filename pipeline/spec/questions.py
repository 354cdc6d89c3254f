"""The keys of one of `questions`, and the plain job that they amount to."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from pipeline.errors import JobError
from pipeline.spec.decoding import DecodingSpec
from pipeline.spec.scoring import LabelSpec, WordTokenizer
from pipeline.spec.section import Names, Section, Text

log = logging.getLogger("shardgen")

QUESTION_NAME = re.compile(r"[^\W_][\w-]*")
TEXT_SCORING_KEYS = ("extract", "metrics", "tokenizer")
# Before the columns of a job that asks one question alone, so that none has the name of an input's column.
ALONE_PREFIX = "_answer."


class _OwnKeys(Section):
    ask: Text
    """The question, as a template over the row's columns and `choices`."""
    after: Text | None = None
    """The name of a question whose [conversation this one continues](questions.md#follow-up-questions)."""
    when: Text | None = None
    """A Jinja condition. Rows for which it is false are not asked."""
    few_shot_answer: Text | None = None
    """A column or a template that gives the answers of the examples in `prompt.few_shot`. By default it is the
    reference column."""
    extract: Text | None = None
    """As `eval.extract`, for free text with a reference."""
    metrics: Names = None
    """As `eval.metrics`, for free text with a reference."""
    tokenizer: WordTokenizer = "auto"
    """As `eval.tokenizer`, for free text with a reference."""


class QuestionSpec(DecodingSpec, LabelSpec, _OwnKeys):
    """Its `label`, `decoding` and `eval` keys are checked as those sections, once the job's defaults are under them."""

    reference_column: Text | Annotated[dict[Text, Text], Field(min_length=1)] | None = None  # type: ignore[assignment]
    """The column of right answers, for a [score](questions.md#scores). With a `json_schema`, it may name a column for
    each field."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        label_keys = (key for key in LabelSpec.model_fields if key not in ("choices", "reference_column"))
        if self.choices is None and (given := [key for key in label_keys if key in self.model_fields_set]):
            raise ValueError(f"{given[0]} needs choices")
        if self.after and self.few_shot_answer:
            raise ValueError("it follows a conversation that has its examples already; remove few_shot_answer")
        if "perplexity" in (self.metrics or ()):
            raise ValueError("perplexity scores the input's own text, so it needs a job of its own")
        return self

    @model_serializer(mode="wrap")
    def _given_keys(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A key that is left out takes the job's value, so it must stay left out."""
        return {key: value for key, value in serialize(self).items() if key in self.model_fields_set}

    @property
    def reference_columns(self) -> list[str]:
        if isinstance(self.reference_column, dict):
            return list(self.reference_column.values())
        return [self.reference_column] if self.reference_column else []

    def defaults_from(self, decoding: DecodingSpec) -> dict[str, Any]:
        """A label takes only those of the job's `decoding` keys that apply to it."""
        defaults = decoding.model_dump(exclude_defaults=True)
        if self.choices is None:
            return defaults
        keys = (self if "max_thinking_tokens" in self.model_fields_set else decoding).keys_for_choices
        return {key: value for key, value in defaults.items() if key in keys or (key == "stop" and not self.multi)}

    def sections(self, defaults: DecodingSpec, group_column: str | None) -> dict[str, Any]:
        """Those that differ in the job that asks it alone."""
        given, reference = self.model_dump(), self.reference_column

        def given_of(keys: Iterable[str]) -> dict[str, Any]:
            return {key: given[key] for key in keys if key in given}

        decoding = self.defaults_from(defaults) | given_of(DecodingSpec.model_fields)
        has_schema, text_scoring = decoding.get("json_schema") is not None, given_of(TEXT_SCORING_KEYS)
        if isinstance(reference, dict) and not has_schema:
            raise JobError("a reference_column for each field needs a json_schema; name one column")
        if text_scoring and (has_schema or self.choices is not None or not reference):
            raise JobError(f"{next(iter(text_scoring))} applies only to free text with a reference_column")
        scoring = {"group_column": group_column} if reference else {}
        sections = {"decoding": decoding, "output": {"prefix": ALONE_PREFIX}, "eval": scoring}
        if self.choices is not None:
            return sections | {"task": "label", "label": given_of(LabelSpec.model_fields)}
        if reference:
            scoring |= text_scoring | {"reference_column": self.reference_columns[0]}
            return sections | {"task": "eval"}
        return sections


@contextmanager
def naming_question(name: str) -> Iterator[None]:
    """What is said of the job that asks a question alone is said of that question."""
    if not name:
        yield
        return

    def reword(record: logging.LogRecord) -> bool:
        record.msg, record.args = about_question(name, record.getMessage()), ()
        return True

    log.addFilter(reword)
    try:
        yield
    except JobError as error:
        raise JobError(about_question(name, str(error))) from None
    finally:
        log.removeFilter(reword)


def about_question(name: str, message: str) -> str:
    if not name:
        return message
    keys = "|".join(QuestionSpec.model_fields)
    message = re.sub(rf"(?<![\w'/])(?:label|decoding|eval)\.({keys})\b", rf"questions.{name}.\1", message)
    message = re.sub(r"^(label|decoding|eval): ", "", message).replace("task 'label'", "a label")
    return message if f"questions.{name}" in message else f"questions.{name}: {message}"
