"""The files that a job's prompts are made with: its chat template and its worked examples."""

from collections.abc import Callable
from functools import cached_property

from pipeline.prompts.few_shot import Example, read_examples
from pipeline.sources.source import Values
from pipeline.spec.prompt import PromptSpec
from pipeline.storage.files import read_text


class SideFiles:
    """Reads each once, and keeps it. So a copy works on a node that cannot reach the files."""

    def __init__(self, spec: PromptSpec) -> None:
        self._spec = spec
        self._examples: list[Example] | None = None
        self._by_question: dict[str, SideFiles] = {}

    @cached_property
    def chat_template(self) -> str:
        assert self._spec.chat_template
        return read_text(self._spec.chat_template, "prompt.chat_template")

    def of_question(self, name: str, example_answer: str | None) -> "SideFiles":
        """Each question has its own answers to the examples."""
        spec = self._spec
        if spec.few_shot and example_answer:
            spec = spec.model_copy(update={"few_shot": spec.few_shot.model_copy(update={"answer": example_answer})})
        return self._by_question.setdefault(name, SideFiles(spec))

    def examples(
        self,
        columns: list[str],
        known_answer: Callable[[Values], str] | None,
        media_references: Callable[[Values], list[str]],
    ) -> list[Example]:
        if self._examples is None:
            spec = self._spec.few_shot
            self._examples = read_examples(spec, columns, known_answer, media_references) if spec else []
        return self._examples
