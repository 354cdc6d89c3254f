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

    @cached_property
    def chat_template(self) -> str:
        assert self._spec.chat_template
        return read_text(self._spec.chat_template, "prompt.chat_template")

    def examples(self, columns: list[str], known_answer: Callable[[Values], str] | None) -> list[Example]:
        if self._examples is None:
            spec = self._spec.few_shot
            self._examples = read_examples(spec, columns, known_answer) if spec else []
        return self._examples
