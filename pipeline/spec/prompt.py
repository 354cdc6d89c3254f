"""The keys that turn a row into a prompt."""

from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    JsonValue,
    model_validator,
)

from pipeline.spec.input import ReadingSpec
from pipeline.spec.section import Auto, Count, Location, Section, Text, as_list

# In YAML, the code for Norwegian is `false`.
Language = Annotated[Text, BeforeValidator(lambda value: "no" if value is False else value)]


class FewShotSpec(ReadingSpec):
    path: Location
    count: Count | None = None
    answer: Text | None = None


class PromptSpec(Section):
    template: Text | None = None
    column: Text | None = None
    pair_column: Text | None = None
    audio_column: Text | None = None
    image_column: Text | None = None
    max_pixels: Count | None = None
    media_roots: Annotated[list[Location], BeforeValidator(as_list)] | None = None
    system: str | None = None
    chat: Auto | bool = "auto"
    chat_template: Location | None = None
    template_args: dict[str, JsonValue] = {}
    tools: list[dict[str, JsonValue]] | Location | None = None
    tools_column: Literal[False] | Text | None = None
    reasoning: Auto | bool = "auto"
    always_reasons: Auto | bool = "auto"
    answer_prefix: str | None = None
    few_shot: FewShotSpec | None = None
    truncate: Text | None = None
    language: Language | None = None
    source_language: Language | None = None
    task: Literal["transcribe", "translate"] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.template and self.column:
            raise ValueError("give template or column, not both")
        if self.chat is False and (self.chat_template or self.template_args):
            raise ValueError("chat_template and template_args need the chat template, but chat is false")
        if self.chat is False and (self.tools or self.tools_column):
            raise ValueError("tools and tools_column need the chat template, but chat is false")
        return self
