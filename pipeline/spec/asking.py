"""A job with questions, as the plain jobs that ask one of them each."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from pipeline.errors import JobError, suggestion
from pipeline.spec.decoding import DecodingSpec
from pipeline.spec.questions import ALONE_PREFIX, QUESTION_NAME, TEXT_SCORING_KEYS, QuestionSpec
from pipeline.spec.scoring import EvalSpec, LabelSpec
from pipeline.spec.section import refuse_keys

if TYPE_CHECKING:
    from pipeline.spec.job import Job


def sections_asking(job: "Job", question: QuestionSpec) -> dict[str, Any]:
    given, reference = question.model_dump(), question.reference_column

    def given_of(keys: Iterable[str]) -> dict[str, Any]:
        return {key: given[key] for key in keys if key in given}

    decoding = _defaults_for(job, question) | given_of(DecodingSpec.model_fields)
    has_schema, text_scoring = decoding.get("json_schema") is not None, given_of(TEXT_SCORING_KEYS)
    if isinstance(reference, dict) and not has_schema:
        raise JobError("a reference_column for each field needs a json_schema; name one column")
    if text_scoring and (has_schema or question.choices is not None or not reference):
        raise JobError(f"{next(iter(text_scoring))} applies only to free text with a reference_column")
    sections = job.model_dump(exclude={"questions"}) | {"decoding": decoding, "output": {"prefix": ALONE_PREFIX}}
    sections["eval"] = {"group_column": job.eval.group_column} if reference else {}
    if question.choices is not None:
        sections |= {"task": "label", "label": given_of(LabelSpec.model_fields)}
    elif reference:
        sections["task"] = "eval"
        sections["eval"] |= text_scoring | {"reference_column": question.reference_columns[0]}
    return sections


def check_keys_beside_questions(job: "Job") -> None:
    what, few_shot = "a job with questions", job.prompt.few_shot
    if job.task != "generate":
        raise JobError("questions stand in place of task; remove task")
    if unknown := [name for name in job.output.redo if name not in job.questions]:
        raise JobError(f"output.redo: there is no question '{unknown[0]}'{suggestion(unknown[0], job.questions)}")
    if few_shot and few_shot.answer:
        raise JobError("prompt.few_shot.answer would answer every question; give each its own few_shot_answer")
    for name, question in job.questions.items():
        if not QUESTION_NAME.fullmatch(name):
            raise JobError(f"questions: {name!r} names columns, so use letters and digits, with _ or - between them")
        if question.few_shot_answer and not few_shot:
            raise JobError(f"questions.{name}.few_shot_answer needs prompt.few_shot")
    refuse_keys("label", job.label, f"{what}, each of which has its own", *LabelSpec.model_fields)
    refuse_keys("output", job.output, what, "openai_jsonl")
    keys = (key for key in EvalSpec.model_fields if key != "group_column")
    refuse_keys("eval", job.eval, f"{what}, each of which has its own reference and metrics", *keys)
    if not any(question.reference_column for question in job.questions.values()):
        refuse_keys("eval", job.eval, "questions without a reference_column", "group_column")
    taken = {key for question in job.questions.values() for key in _defaults_for(job, question)}
    keys = (key for key in DecodingSpec.model_fields if key not in taken)
    refuse_keys("decoding", job.decoding, "questions with choices, which generate nothing", *keys)


def _defaults_for(job: "Job", question: QuestionSpec) -> dict[str, Any]:
    """A label takes only those of the job's `decoding` keys that apply to it."""
    defaults = job.decoding.model_dump(exclude_defaults=True)
    if question.choices is None:
        return defaults
    decoding = question if "max_thinking_tokens" in question.model_fields_set else job.decoding
    return {key: value for key, value in defaults.items() if key in ("stop", *decoding.keys_for_choices)}
