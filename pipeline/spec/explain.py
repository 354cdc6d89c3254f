"""Turns pydantic's errors into one line for each wrong key."""

from typing import get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from pipeline.errors import suggestion
from pipeline.spec.output import ONE, SEVERAL, ExportSpec
from pipeline.spec.questions import QuestionSpec

MAX_CHARACTERS_SHOWN = 200


def sections_of(job: type[BaseModel]) -> dict[str, type[BaseModel]]:
    kinds = {name: field.annotation for name, field in job.model_fields.items()} | {"export": ExportSpec}  # or a list
    return {name: kind for name, kind in kinds.items() if isinstance(kind, type) and issubclass(kind, BaseModel)}


def _sections(job: type[BaseModel]) -> dict[str, type[BaseModel]]:
    """Also those within a section."""
    found = sections_of(job)
    for name, section in list(found.items()):
        for key, field in section.model_fields.items():
            kinds = (kind for kind in get_args(field.annotation) if isinstance(kind, type))
            found |= {f"{name}.{key}": kind for kind in kinds if issubclass(kind, BaseModel)}
    return found


def _section_at(key: str, job: type[BaseModel]) -> type[BaseModel]:
    if key.startswith("questions."):
        return QuestionSpec
    return _sections(job)[key] if key else job


def explain(error: ValidationError, job: type[BaseModel]) -> str:
    by_key: dict[str, list[ErrorDetails]] = {}
    for detail in error.errors():
        if detail["loc"][1:2] in ((ONE,), (SEVERAL,)):
            detail["loc"] = detail["loc"][:1] + detail["loc"][2 if detail["loc"][1] == ONE else 3 :]
        # Deeper parts of a location name the members of a union, not keys.
        is_inner = ".".join(map(str, detail["loc"][:2])) in _sections(job) or detail["loc"][:1] == ("questions",)
        depth = 3 if is_inner else 2
        by_key.setdefault(".".join(map(str, detail["loc"][:depth])), []).append(detail)
    return "\n".join(_line(key, details, job) for key, details in by_key.items())


def _line(key: str, details: list[ErrorDetails], job: type[BaseModel]) -> str:
    first = details[0]
    match first["type"]:
        case "extra_forbidden" | "invalid_key":
            return _unknown(key, job)
        case "missing":
            return f"{key} is required"
        case "value_error":
            return (f"{key}: " if key else "") + first["msg"].removeprefix("Value error, ")
        case "model_type":
            example = next(iter(_section_at(key, job).model_fields))
            return f"{key} is a section of keys, such as {key}.{example}, but it is {_shown(first['input'])}"
    wanted = " or ".join(dict.fromkeys(map(_expectation, details)))
    quote = " (put text in quotes)" if first["type"] == "string_type" and first["input"] is not None else ""
    return f"{key} should be {wanted}, but it is {_shown(first['input'])}{quote}"


def _shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= MAX_CHARACTERS_SHOWN else f"{text[:MAX_CHARACTERS_SHOWN]}..."


def _expectation(detail: ErrorDetails) -> str:
    if detail["type"].startswith("byte_size"):
        return "a size such as 2GiB"
    if detail["type"] == "too_long":
        return f"a list of at most {detail['ctx']['max_length']:,} items"
    if detail["type"].endswith("too_short"):
        return "non-empty"
    return detail["msg"].removeprefix("Input should be ").partition(", unable")[0]


def _unknown(key: str, job: type[BaseModel]) -> str:
    sections = _sections(job)
    section, _, name = key.rpartition(".")
    known = list(_section_at(section, job).model_fields)
    homes = [f"{other}.{name}" for other, kind in sections.items() if name in kind.model_fields]
    hint = f" (did you mean '{homes[0]}'?)" if homes else suggestion(name, known)
    return f"unknown key '{key}'{hint}. The keys {f'of {section} ' if section else ''}are: {', '.join(known)}"
