"""What it takes to build a job's prompts on another node."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa

from pipeline.errors import JobError
from pipeline.models import Models
from pipeline.prompts.builder import ASK_KEY
from pipeline.prompts.chat.format import ChatFormat
from pipeline.prompts.few_shot import FewShot
from pipeline.prompts.media.images import ImageReader
from pipeline.prompts.media.speech import SpeechPrompts
from pipeline.prompts.openai_batch import OpenAiPrompts
from pipeline.prompts.openai_embeddings import OpenAiEmbeddingPrompts
from pipeline.prompts.pooled import PooledPrompts
from pipeline.prompts.prompt import BuiltPrompt, PromptNeeds, Prompts
from pipeline.prompts.text import TextPrompts
from pipeline.sources.source import Values
from pipeline.spec.prompt import PromptSpec

AskedRow = tuple[int, Values]  # the index of a question among the job's, and the row that it is about


@dataclass(frozen=True)
class PromptRecipe:
    """For one of a job's questions."""

    spec: PromptSpec
    schema: pa.Schema
    is_openai_batch: bool
    models: Models
    chat: ChatFormat
    needs: PromptNeeds
    few_shot: FewShot
    name: str = ""  # of the question

    def make(self, images: ImageReader | None = None) -> Prompts:
        if self.models.kind == "speech":
            return SpeechPrompts(self.spec, self.schema, self.models)
        if self.models.target.head and self.is_openai_batch:
            return OpenAiEmbeddingPrompts(self.spec, self.models, self.chat, self.needs.instruction)
        if self.models.target.head:
            return PooledPrompts(self.spec, self.schema, self.models, self.chat, self.needs.instruction)
        if self.is_openai_batch:
            return OpenAiPrompts(self.spec, self.models, self.chat)
        try:
            return TextPrompts(self.spec, self.schema, self.models, self.chat, self.needs, self.few_shot, images)
        except JobError as error:
            if not self.name:
                raise
            key = f"questions.{self.name}"
            message = str(error).replace(ASK_KEY, f"{key}.ask")
            raise JobError(message.replace("prompt.few_shot.answer", f"{key}.few_shot_answer")) from None

    def portable(self) -> Self:
        """Call after `make`: `few_shot` then holds the examples' answers, and the task's scorer can stay behind."""
        return replace(self, needs=replace(self.needs, known_answer=None))


def make_prompts(recipes: Sequence[PromptRecipe]) -> list[Prompts]:
    # Shared, so that a row's image is decoded once.
    images = ImageReader(recipes[0].models, recipes[0].spec.max_pixels)
    return [recipe.make(images) for recipe in recipes]


def build_prompts(prompts: Sequence[Prompts], rows: list[AskedRow]) -> Iterator[BuiltPrompt]:
    """`prompts` has an entry for each question."""
    by_question = defaultdict(list)
    for index, values in rows:
        by_question[index].append(values)
    built = {index: prompts[index].build(values) for index, values in by_question.items()}
    return (next(built[index]) for index, _ in rows)
