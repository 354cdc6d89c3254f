"""A job's few-shot examples."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pipeline.errors import BadRowError, JobError, missing_column
from pipeline.prompts.chat.messages import Message, parts_of
from pipeline.prompts.media.files import with_media
from pipeline.prompts.media.roots import MediaRoots
from pipeline.prompts.template import RowTemplate
from pipeline.sources.combined import Input
from pipeline.sources.discovery import open_input
from pipeline.sources.features import label_names, labelled
from pipeline.sources.source import Rows, Values
from pipeline.sources.values import values_as_written
from pipeline.spec.input import InputSpec
from pipeline.spec.prompt import FewShotSpec, PromptSpec


class Example(NamedTuple):
    place: str  # such as "row 2 of worked.csv"
    row: Values
    answer: str
    urls: frozenset[str]  # of the files that the examples come from


class FewShot:
    """Reads the examples once, and keeps them. So a copy works on a node that cannot reach their file."""

    def __init__(self, spec: PromptSpec, answer: str | None = None) -> None:
        """Each question has its own `answer`, in place of `prompt.few_shot.answer`."""
        self._spec, self._media_roots = spec.few_shot, spec.media_roots
        if self._spec and answer:
            self._spec = self._spec.model_copy(update={"answer": answer})
        self._examples: list[Example] = []

    def examples(
        self,
        columns: list[str],
        known_answer: Callable[[Values], str] | None,
        media_references: Callable[[Values], list[str | bytes]],
    ) -> list[Example]:
        if self._spec and not self._examples:
            self._examples = _read_examples(self._spec, self._media_roots, columns, known_answer, media_references)
        return self._examples


def _read_examples(
    spec: FewShotSpec,
    media_roots: list[str] | None,
    columns: list[str],
    known_answer: Callable[[Values], str] | None,
    media_references: Callable[[Values], list[str | bytes]],
) -> list[Example]:
    """The file's first rows, with the images that they name. `columns` are those that a question needs."""
    try:
        data = open_input(InputSpec(**spec.model_dump(exclude={"count", "answer"}), limit=spec.count))
        batches = [rows for source in data.sources for rows in data.read(source)]
    except JobError as error:
        raise JobError(str(error).replace("input.", "prompt.few_shot.")) from None
    if faults := [fault for batch in batches for fault in batch.faults.values()]:
        raise JobError(f"prompt.few_shot: {faults[0]}")
    names = data.schema.names
    rows = [row for batch in batches for row in _labelled_rows(batch, spec.path)]
    if len(rows) < (spec.count or 1):
        raise JobError(f"prompt.few_shot wants {spec.count or 'some'} examples, but {spec.path} has {len(rows)} rows")
    if lacking := [name for name in columns if name not in names]:
        raise JobError(f"prompt.few_shot: {spec.path} lacks the column '{lacking[0]}', which the prompt uses")
    answer = known_answer
    if spec.answer:
        if "{" not in spec.answer and spec.answer not in names:
            raise missing_column("prompt.few_shot.answer", spec.answer, names)
        source = f"{{{{ row[{spec.answer!r}] }}}}" if spec.answer in names else spec.answer
        if label_names(data.schema, spec.answer):
            source = f"{{{{ row[{spec.answer!r}].name }}}}"
        answer = RowTemplate("prompt.few_shot.answer", source, names).render
    if answer is None:
        raise JobError(f"set prompt.few_shot.answer to a column of {spec.path}, or to a template")
    urls = _urls(data)
    examples, roots = [], MediaRoots(media_roots, [spec.path], data.files)
    for number, row in enumerate(rows, 1):
        place = f"row {number} of {spec.path}"
        with naming_example(place):
            complete, _ = with_media(row, media_references(row), data.one_file_per_folder, roots)
            examples.append(Example(place, complete, answer(row), urls))
    return examples


def refuse_scored_examples(examples: list[Example], data: Input, columns: list[str], rows: Iterable[Values]) -> None:
    """The prompt of such a row would hold its own answer. `rows` are the input's, with the question's `columns`."""
    if not examples or examples[0].urls.isdisjoint(_urls(data)):
        return
    for row in rows:
        for example in examples:
            if all(row[name] == example.row[name] for name in columns):
                raise JobError(
                    f"prompt.few_shot: {example.place} is also scored, with its own answer in its prompt; take the "
                    "examples from another file or split, or leave them out with input.query"
                )


def _urls(data: Input) -> frozenset[str]:
    return frozenset(os.path.realpath(url) if url.startswith("/") else url for url in map(str, data.files))


def as_recorded(messages: list[Message]) -> list[Message]:
    """For the examples' fingerprint, which output folders hold. So this form never changes."""
    return [message | {"content": "".join(part.get("text", "") for part in parts_of(message))} for message in messages]


@contextmanager
def naming_example(place: str) -> Iterator[None]:
    """An example that cannot be used makes the job wrong."""
    try:
        yield
    except BadRowError as error:
        raise JobError(f"prompt.few_shot: {place}: {error}") from None


def _labelled_rows(batch: Rows, path: str) -> list[Values]:
    schema, rows = batch.table.schema, []
    names = {column: label_names(schema, column) for column in schema.names}
    for row in values_as_written(batch, schema.names):
        if isinstance(row, str):
            raise JobError(f"prompt.few_shot: {path}: {row}")
        rows.append(row | {column: labelled(value, names[column]) for column, value in row.items()})
    return rows
