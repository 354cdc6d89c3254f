"""All that it takes to build a job's prompts, in a form that can be sent to another node."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Self

import pyarrow as pa

from pipeline.models import Models
from pipeline.prompts.openai_batch import OpenAiPrompts
from pipeline.prompts.prompt import PromptNeeds, Prompts
from pipeline.prompts.questions import QuestionPrompts
from pipeline.prompts.side_files import SideFiles
from pipeline.prompts.speech import SpeechPrompts
from pipeline.prompts.text import TextPrompts
from pipeline.spec.prompt import PromptSpec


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
