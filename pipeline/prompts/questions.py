"""Several prompts for a row: for each question, the one that a job with it alone would have."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

import pyarrow as pa

from pipeline.errors import JobError
from pipeline.models import Models
from pipeline.prompts.builder import ASK_KEY
from pipeline.prompts.few_shot import SideFiles
from pipeline.prompts.media.images import ImageReader
from pipeline.prompts.prompt import ROW_QUESTIONS, BuiltPrompt, PromptNeeds
from pipeline.prompts.text import TextPrompts
from pipeline.spec.prompt import PromptSpec


class QuestionPrompts:
    def __init__(
        self, spec: PromptSpec, schema: pa.Schema, models: Models, now: datetime, needs: PromptNeeds, files: SideFiles
    ) -> None:
        images = ImageReader(models)
        self.by_question: dict[str, TextPrompts] = {}
        for name, question in needs.questions.items():
            try:
                self.by_question[name] = TextPrompts(
                    spec, schema, models, now, question, files.of_question(name, question.example_answer), images
                )
            except JobError as error:
                message = str(error).replace(ASK_KEY, f"questions.{name}.ask")
                raise JobError(message.replace("prompt.few_shot.answer", f"questions.{name}.few_shot_answer")) from None
        self._first = next(iter(self.by_question.values()))
        self.columns = sorted({column for prompts in self.by_question.values() for column in prompts.columns})
        self.row_columns = self._first.row_columns
        self.names_files, self.chat_template = self._first.names_files, self._first.chat_template
        self.examples: list[tuple[Any, str]] = []  # each question has its own

    def media_references(self, row: dict[str, Any]) -> list[str]:
        return self._first.media_references(row)

    def build(self, rows: list[dict[str, Any]]) -> Iterator[BuiltPrompt]:
        """Row by row, a prompt for each question that the row is asked."""
        asked = [row.get(ROW_QUESTIONS, self.by_question) for row in rows]
        built = {
            name: prompts.build([row for row, names in zip(rows, asked, strict=True) if name in names])
            for name, prompts in self.by_question.items()
        }
        for names in asked:
            for name in names:
                yield next(built[name])
