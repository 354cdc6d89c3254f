"""Replaces the paths of a schema, a list of choices and a list of tools by what the files hold."""

import json
from typing import Any

from pipeline.errors import JobError
from pipeline.spec.job import Job
from pipeline.spec.parsing import parse_json
from pipeline.spec.questions import naming_question
from pipeline.storage.files import read_text


def with_files_inlined(job: Job) -> Job:
    settings: dict[str, Any] = job.model_dump()
    _inline_schema(settings["decoding"])
    _inline_choices(settings["label"])
    for name, question in settings["questions"].items():
        with naming_question(name):
            _inline_schema(question)
            _inline_choices(question)
    if isinstance(path := job.prompt.tools, str):
        settings["prompt"]["tools"] = _parse(read_text(path, "prompt.tools"), "prompt.tools", list)
    return Job(**settings)


def _inline_schema(keys: dict[str, Any]) -> None:
    if isinstance(source := keys.get("json_schema"), str):
        text = source if source.lstrip().startswith("{") else read_text(source, "decoding.json_schema")
        keys["json_schema"] = _parse(text, "decoding.json_schema", dict)


def _inline_choices(keys: dict[str, Any]) -> None:
    if isinstance(path := keys.get("choices"), str):
        text = read_text(path, "label.choices (a list such as [a, b], or the file)")
        is_json = path.lower().endswith(".json") or text.lstrip().startswith('["')
        lines = [line.strip() for line in text.split("\n") if line.strip()]
        keys["choices"] = _parse(text, "label.choices", list) if is_json else lines


def _parse(text: str, key: str, kind: type) -> Any:
    try:
        value = parse_json(text, key)
    except json.JSONDecodeError as error:
        raise JobError(f"{key} is not valid JSON: {error}") from None
    if not isinstance(value, kind):
        raise JobError(f"{key} should be a JSON {'object' if kind is dict else 'list'}")
    return value
