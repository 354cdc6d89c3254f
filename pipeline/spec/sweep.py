"""`sweep`: the combinations of its values, the name of each one's folder, and its settings."""

import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.errors import JobError, suggestion, url_without_credentials, without_credentials
from pipeline.spec.secrets import without_secrets
from pipeline.spec.section import Section

Settings = dict[str, Any]

MAX_COMBINATIONS = 1000
RUN_NAME = "{run}"  # in `export.path`
MAX_WORDS_CHARACTERS = 32
MAX_NAME_CHARACTERS = 150
# No capitals, which some disks do not tell apart, and no `=`, which readers of parquet take for a partition.
# A separator never comes twice, so `__` and `--` in a name are always ours.
PLAIN = re.compile(r"[a-z0-9]+([._-][a-z0-9]+)*")
NOT_TEXT = re.compile(r"null|true|false|[\d.e-]+")


class _Value(NamedTuple):
    key: str
    value: Any
    name: str | None  # if the job gives it one

    @property
    def identity(self) -> str:
        """Decides the folder, so it is part of the output format."""
        return json.dumps(_canonical(self.value if self.name is None else self.name), default=str)

    @property
    def shown(self) -> str:
        return self.name or _shown(self.key, self.value)

    @property
    def words(self) -> str:
        text = self.shown
        if self.name is None and isinstance(self.value, str | os.PathLike) and not re.search(r"\s", text):
            text = text.rstrip("/").rpartition("/")[2]  # models and files differ at their ends
        return f"{_as_words(self.key)}-{_as_words(text)[:MAX_WORDS_CHARACTERS]}".rstrip("-._")

    @property
    def is_plain(self) -> bool:
        """Whether its words say all of it."""
        is_other_type = isinstance(self.value, str) and not self.name and NOT_TEXT.fullmatch(self.value)
        is_whole = self.shown == self.identity.strip('"') and self.words == f"{self.key}-{self.shown}"
        return is_whole and bool(PLAIN.fullmatch(self.words)) and not is_other_type


@dataclass(frozen=True)
class Combination:
    _values: tuple[_Value, ...]

    @property
    def name(self) -> str:
        """Depends on nothing but its own keys and values, so it lasts while others are added or reordered."""
        values = sorted(self._values, key=lambda value: value.key)
        words = "__".join(value.words for value in values)
        if len(words) <= MAX_NAME_CHARACTERS and all(value.is_plain for value in values):
            return words
        digest = hashlib.sha256(json.dumps([(value.key, value.identity) for value in values]).encode())
        return f"{words[:MAX_NAME_CHARACTERS].rstrip('-._')}--{digest.hexdigest()[:10]}"

    @property
    def shown(self) -> dict[str, str]:
        """Each key's value for a reader, without what may be secret."""
        return {value.key: value.shown for value in self._values}

    def applied_to(self, settings: Settings) -> Settings:
        for key, value, _ in self._values:
            settings = _with_key(settings, key.split("."), value, _is_section(key))
        return settings


def combinations(sweep: Any, sections: Mapping[str, Any]) -> list[Combination]:
    """`sections` has the job's sections by name, each with its keys."""
    if not isinstance(sweep, Mapping):
        raise JobError("sweep gives job keys a list of values each, such as decoding.temperature: [0, 0.7]")
    for key, values in sweep.items():
        _check_key(key, values, sweep, sections)
    if (count := math.prod(map(len, sweep.values()))) > MAX_COMBINATIONS:
        amount = f"{count:,}" if count < 10**18 else "very many"
        raise JobError(f"sweep has {amount} combinations, over the limit of {MAX_COMBINATIONS:,}; give fewer values")
    return list(map(Combination, itertools.product(*itertools.starmap(_values_of, sweep.items()))))


def in_own_folder(settings: Settings, name: str) -> Settings:
    """The settings of a combination, with the paths that it writes to."""

    def with_path(section: Any, change: Callable[[str], str]) -> Any:
        if isinstance(section, list | tuple):
            return [with_path(each, change) for each in section]
        keys = _as_keys(section)
        if isinstance(keys, Mapping) and isinstance(path := keys.get("path"), str | os.PathLike) and path:
            return {**keys, "path": change(os.fspath(path))}
        return section

    return settings | {
        "output": with_path(settings.get("output"), lambda path: f"{path.rstrip('/')}/{name}"),
        "export": with_path(settings.get("export"), lambda path: path.replace(RUN_NAME, name)),
    }


def narrow(sweep: Settings, key: str, text: str, value: Any) -> bool:
    """Leaves a swept key only the value that an override gives it. False if the key is not swept."""
    if isinstance(named := sweep.get(key), Mapping):
        by_name = {str(name): each for name, each in named.items()}
        if text not in by_name:
            raise JobError(
                f"sweep gives the values of {key} names, and none is '{without_credentials(text)}'"
                f"{suggestion(text, by_name)}. Choose one of: {', '.join(by_name)}"
            )
        sweep[key] = {text: by_name[text]}
    elif key in sweep:
        sweep[key] = [value]
    for swept, values in sweep.items():
        if key.startswith(f"{swept}.") and isinstance(values, list | Mapping):
            inner = key.removeprefix(f"{swept}.").partition(".")[0]
            listed = values.values() if isinstance(values, Mapping) else values
            if not _is_section(swept) or any(isinstance(each, Mapping) and inner in each for each in listed):
                raise JobError(f"cannot set {key}: the values of {swept} in sweep decide it; change them instead")
    return key in sweep


def _check_key(key: Any, values: Any, sweep: Mapping[Any, Any], sections: Mapping[str, Any]) -> None:
    if not isinstance(key, str) or not all(key.split(".")):
        raise JobError(f"sweep: {key!r} is no job key; write one such as decoding.temperature")
    if key in ("output", "output.path") or key.partition(".")[0] == "sweep":
        raise JobError(f"sweep cannot vary {key}: each combination gets a folder of its own under output.path")
    if not isinstance(values, list | tuple | Mapping) or not values:
        raise JobError(f"sweep: {key} needs a list of values, such as [a, b], or values by name, such as {{short: a}}")
    if isinstance(values, Mapping) and (inner := next((name for name in values if name in sections.get(key, ())), "")):
        raise JobError(f"sweep: write a key with dots, as {key}.{inner}: [a, b]")
    parts = key.split(".")
    if outer := next((path for end in range(1, len(parts)) if (path := ".".join(parts[:end])) in sweep), None):
        raise JobError(f"sweep varies both {outer} and {key}, which is a part of it; keep one")


def _values_of(key: str, given: Any) -> list[_Value]:
    if isinstance(given, Mapping):
        if wrong := [name for name in given if name == "" or type(name) not in (str, int)]:
            raise JobError(f"sweep: {key} has a value that is named {wrong[0]!r}; give a word, in quotes")
        values = [_Value(key, value, str(name)) for name, value in given.items()]
    else:
        values = [_Value(key, value, None) for value in given]
    seen = set()
    for value in values:
        if value.identity in seen:
            raise JobError(f"sweep: {key} has the value {value.shown[:80]!r} twice; remove one")
        seen.add(value.identity)
    return values


def _is_section(key: str) -> bool:
    """A section's value adds to the keys that the job gives it. Any other value replaces the job's."""
    section, *rest = key.split(".")
    return len(rest) == 0 or (section == "questions" and len(rest) == 1)


def _with_key(settings: Any, path: list[str], value: Any, is_added: bool) -> Any:
    """Copies only what it changes."""
    settings = _as_keys(settings)
    if not path:
        can_add = is_added and isinstance(settings, Mapping) and isinstance(value, Mapping)
        return {**settings, **value} if can_add else value
    if not isinstance(settings, Mapping | None):
        raise JobError(f"sweep cannot set {path[0]} in a {type(settings).__name__}, which is not a section of keys")
    settings = settings or {}
    return {**settings, path[0]: _with_key(settings.get(path[0]), path[1:], value, is_added)}


def _as_keys(section: Any) -> Any:
    """From Python, a section may be another job's."""
    return section.model_dump(exclude_unset=True) if isinstance(section, Section) else section


def _canonical(value: Any) -> Any:
    """`1.0` is the same setting as `1`."""
    if isinstance(value, Mapping):
        return {str(name): _canonical(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_canonical, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _shown(key: str, value: Any) -> str:
    value = _scrubbed(key, _canonical(value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _scrubbed(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _scrubbed(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list):
        return [_scrubbed(key, item) for item in value]
    if not isinstance(value, str | os.PathLike):
        return value
    text = os.fspath(value)
    if key in ("input.query", "export.query"):
        return without_secrets(text)
    return url_without_credentials(text) if re.match(r"[\w:]+://", text) else without_credentials(text)


def _as_words(text: str) -> str:
    kept = re.sub(r"[^a-z0-9._-]+", "-", text.lower())
    return re.sub(r"[._-]{2,}", "-", kept).strip("-._")
