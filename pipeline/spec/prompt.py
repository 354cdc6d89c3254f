"""The keys that turn a row into a prompt."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, JsonValue, model_validator

from pipeline.spec.input import ReadingSpec
from pipeline.spec.section import Auto, Count, Location, Section, Text, as_list

# In YAML, the code for Norwegian is `false`.
Language = Annotated[Text, BeforeValidator(lambda value: "no" if value is False else value)]


class FewShotSpec(ReadingSpec):
    path: Location
    """The file or dataset that has the examples."""
    count: Count | None = None
    """How many of its first rows to use. By default all are used."""
    answer: Text | None = None
    """A column or a template that gives each example's answer. By default it is the reference column."""


class PromptSpec(Section):
    template: Text | None = None
    """A [Jinja template](prompts.md#templates) over the row's columns."""
    column: Text | None = None
    """A column of text, [chat messages](prompts.md#messages) or token ids, in place of a template. By default it is
    `prompt` or `messages`."""
    pair_column: Text | None = None
    """The second text, for a [classifier](embeddings.md#classifiers) of pairs."""
    audio_column: Text | None = None
    """The column of recordings for a [speech model](models.md#speech); `audio` by default."""
    image_column: Text | None = None
    """The column that has each row's [images](images.md)."""
    max_pixels: Count | None = None
    """The most [pixels of one image](images.md#the-size-of-an-image) that the model gets. This bounds the image's
    tokens."""
    media_roots: Annotated[list[Location], BeforeValidator(as_list)] | None = None
    """The [folders and URL prefixes](images.md#where-files-may-be) in which rows may name images and recordings. By
    default they are the working folder and the input's folders."""
    system: str | None = None
    """The system prompt, also a Jinja template. It goes before a row's own system message, or before the text if there
    is no chat template."""
    chat: Auto | bool = "auto"
    """Whether to apply the chat template. `auto` applies it if the model has one."""
    chat_template: Location | None = None
    """A Jinja file to use in place of the tokenizer's chat template."""
    template_args: dict[str, JsonValue] = {}
    """Arguments for the chat template, such as `enable_thinking: false`."""
    tools: list[dict[str, JsonValue]] | Location | None = None
    """[Tool definitions](prompts.md#tool-definitions) for every row: a list, or a JSON file that holds one."""
    tools_column: Literal[False] | Text | None = None
    """The column that has each row's own tool definitions; `tools` by default. `false` reads none."""
    reasoning: Auto | bool = "auto"
    """Whether [reasoning](reasoning.md#reasoning-delimiters) is split from the answer."""
    always_reasons: Auto | bool = "auto"
    """Whether the model [reasons without being led to](reasoning.md#models-that-always-reason), where its chat template
    cannot tell. `auto` asks the model."""
    answer_prefix: str | None = None
    """Text that the answer starts with. It is part of the prompt, and not of `generated_text`."""
    few_shot: FewShotSpec | None = None
    """[Worked examples](eval.md#worked-examples) to put before every row."""
    truncate: Text | None = None
    """A text column to [cut at its end](prompts.md#prompts-that-are-too-long) when the prompt leaves no room for the
    answer."""
    language: Language | None = None
    """The language of the [speech](models.md#speech), or the one to [translate](models.md#translation) into."""
    source_language: Language | None = None
    """The language to translate from. By default it is the tokenizer's."""
    task: Literal["transcribe", "translate"] | None = None
    """What a speech model does: `transcribe`, the usual default, or `translate` into English."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.template and self.column:
            raise ValueError("give template or column, not both")
        if self.chat is False and (self.chat_template or self.template_args):
            raise ValueError("chat_template and template_args need the chat template, but chat is false")
        if self.chat is False and (self.tools or self.tools_column):
            raise ValueError("tools and tools_column need the chat template, but chat is false")
        return self
