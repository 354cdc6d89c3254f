"""Reads a job from a YAML or JSON file, and applies `key=value` overrides."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, get_args, get_origin

import yaml

from pipeline.errors import JobError
from pipeline.spec.explain import sections_of
from pipeline.spec.job import Job
from pipeline.spec.parsing import parse_json, parse_yaml
from pipeline.spec.questions import QuestionSpec
from pipeline.spec.sweep import Settings, narrow
from pipeline.storage.files import read_text

AnyJob = Job | Mapping[str, Any] | str | os.PathLike[str]


def as_job(job: AnyJob) -> Job:
    if isinstance(job, Job):
        return job
    if isinstance(job, str | os.PathLike):
        return Job(**read_settings(os.fspath(job)))
    if isinstance(job, Mapping):
        return Job(**{str(name): section for name, section in job.items()})
    raise JobError(f"a job is a Job, a dict of its sections or the path of a job file, not {type(job).__name__}")


def read_settings(path: str) -> Settings:
    text = read_text(path, "the job file")
    try:
        settings = parse_json(text, path) if path.lower().endswith(".json") else parse_yaml(text, path)
    except json.JSONDecodeError as error:
        raise JobError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        raise JobError(
            f"{path}{where}: not valid YAML: {getattr(error, 'problem', error)}. "
            "Indent with spaces, and put quotes around text that holds '{{' or ': '."
        ) from None
    if not isinstance(settings, dict):
        raise JobError(f"{path} should hold sections such as model, input and output")
    return {str(name): section for name, section in settings.items()}


def set_key(settings: Settings, key: str, value: Any) -> None:
    *sections, name = key.split(".", 1 if key.startswith("sweep.") else -1)  # a sweep's keys have dots
    for section in sections:
        if settings.get(section) is None:
            settings[section] = {}
        settings = settings[section]
        if isinstance(settings, list) and section == "export":
            raise JobError(
                f"cannot set {key}: the job has a list of exports; change its file, or set export=null first"
            )
        if not isinstance(settings, dict):
            raise JobError(f"cannot set {key}: {section} is {settings!r}, not a section of keys")
    settings[name] = value


def apply_overrides(settings: Settings, overrides: Iterable[str]) -> None:
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise JobError(f"'{override}' should have the form key=value, such as decoding.max_new_tokens=64")
        value, sweep = _parse_value(key, text), settings.get("sweep")
        if not (isinstance(sweep, dict) and narrow(sweep, key, text, value)):
            set_key(settings, key, value)


def _parse_value(key: str, text: str) -> Any:
    """Values are YAML, except that a key which takes text gets it as typed."""
    section, _, name = key.partition(".")
    if section == "sweep" and name.endswith(".choices"):  # [yes, no] are labels
        return _parse_yaml(key, text, all_text=True)
    kind = sections_of(Job).get(section)
    if section == "questions":
        kind, name = QuestionSpec, name.partition(".")[2]
    annotation = kind.model_fields[name].annotation if kind and name in kind.model_fields else None
    is_list = text.startswith("[") and text.endswith("]") and _accepts(annotation, list)
    is_text = _accepts(annotation, str) or key in (
        "prompt.few_shot.answer",
        "prompt.few_shot.path",
        "input.chunk.column",
    )
    is_by_field = section == "questions" and name == "reference_column" and text.startswith("{")
    is_off = text == "null" or (key, text) == ("prompt.tools_column", "false")
    if is_text and not (is_off or is_list or is_by_field):
        return text
    return _parse_yaml(key, text, all_text=is_list and key != "prompt.tools")


def _parse_yaml(key: str, text: str, all_text: bool) -> Any:
    try:
        return parse_yaml(text, f"the value of {key}", all_text=all_text)
    except yaml.YAMLError:
        raise JobError(f"the value of {key} is not valid YAML: {text}") from None


def _accepts(annotation: Any, kind: type) -> bool:
    if kind in (annotation, get_origin(annotation)):
        return True
    return get_origin(annotation) is not dict and any(_accepts(part, kind) for part in get_args(annotation))
