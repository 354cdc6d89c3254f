"""What it takes to build a job's prompts on another node, and the prompt worker's service that does so."""

import pickle
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, fields, replace
from datetime import datetime
from operator import attrgetter
from typing import Self

import pyarrow as pa

from pipeline.models import Models
from pipeline.prompts.few_shot import SideFiles
from pipeline.prompts.media.speech import SpeechPrompts
from pipeline.prompts.openai_batch import OpenAiPrompts
from pipeline.prompts.prompt import BuiltPrompt, Prompt, PromptNeeds, Prompts
from pipeline.prompts.questions import QuestionPrompts
from pipeline.prompts.text import TextPrompts
from pipeline.sources.source import Values
from pipeline.spec.prompt import PromptSpec
from workers.protocol.requests import RowError
from workers.protocol.wire import front_code, front_decode

_fields_after_tokens = attrgetter(*(field.name for field in fields(Prompt)[1:]))


@dataclass(frozen=True)
class PromptRecipe:
    spec: PromptSpec
    schema: pa.Schema
    is_openai_batch: bool
    models: Models
    now: datetime  # the date that templates see
    needs: PromptNeeds
    files: SideFiles

    def make(self) -> Prompts:
        if self.models.kind == "speech":
            return SpeechPrompts(self.spec, self.schema, self.models)
        if self.needs.questions:
            return QuestionPrompts(self.spec, self.schema, self.models, self.now, self.needs, self.files)
        if self.is_openai_batch:
            return OpenAiPrompts(self.spec, self.models, self.now, self.files)
        return TextPrompts(self.spec, self.schema, self.models, self.now, self.needs, self.files)

    def portable(self) -> Self:
        """Call after `make`: `files` then holds the examples' answers, and the task's scorer can stay behind."""
        questions = {name: replace(needs, known_answer=None) for name, needs in self.needs.questions.items()}
        return replace(self, needs=replace(self.needs, known_answer=None, questions=questions))


class PromptService:
    def __init__(self, recipe: PromptRecipe, probe_rows: list[Values], expected: list[BuiltPrompt]) -> None:
        """Refuses to serve unless it builds the probe's rows as the driver did."""
        self._prompts = recipe.make()
        if list(map(_comparable, self._prompts.build(probe_rows))) != list(map(_comparable, expected)):
            raise ValueError("it builds other prompts than the driver. Install the same libraries on every node")

    def build(self, rows: list[Values]) -> bytes:
        return pack_prompts(self._prompts.build(rows))


def pack_prompts(built: Iterable[BuiltPrompt]) -> bytes:
    tokens, others = [], []
    for prompt, num_tokens in built:
        if isinstance(prompt, RowError):
            rest: object = prompt
        else:
            rest = _fields_after_tokens(prompt)
            tokens.append(prompt.tokens)
        others.append((rest, num_tokens))
    return pickle.dumps((list(front_code(tokens)), others))


def unpack_prompts(packed: bytes) -> list[BuiltPrompt]:
    coded, others = pickle.loads(packed)
    tokens = front_decode(coded)
    return [
        (rest if isinstance(rest, RowError) else Prompt(next(tokens), *rest), num_tokens) for rest, num_tokens in others
    ]


def _comparable(built: BuiltPrompt) -> Hashable:
    prompt, _ = built
    if isinstance(prompt, RowError):
        return prompt
    media_keys = tuple(source.key for source in prompt.encoder_inputs), tuple(image.key for image in prompt.images)
    return tuple(prompt.tokens), media_keys, prompt.options
