"""What a job's chat template shows about its model. Tasks and prompts share one, so it is compiled and probed once."""

import re
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from pipeline.errors import BadRowError, JobError
from pipeline.prompts.chat.dialect import TOOL_PROBE, probe_with
from pipeline.prompts.chat.messages import Message
from pipeline.prompts.chat.reasoning import THINK_TAGS, ReasoningFormat, as_rendered, known_format
from pipeline.prompts.chat.template import ChatTemplate
from pipeline.spec.prompt import PromptSpec
from pipeline.storage.files import read_text


@dataclass(eq=False)
class ChatFormat:
    """Each property is computed on first use: a job on plain text must not fail for a template that it never uses."""

    spec: PromptSpec
    tokenizer: PreTrainedTokenizerBase
    now: datetime  # the date that the template sees

    def __getstate__(self) -> dict[str, Any]:
        """A prompt worker compiles the template again. It gets the text, since it may not reach the file."""
        return {name: value for name, value in vars(self).items() if name != "template"}

    @property
    def has_template(self) -> bool:
        return self.spec.chat is not False and bool(self.spec.chat_template or self.tokenizer.chat_template)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.spec, self.tokenizer, self._own_source, self.now)

    @cached_property
    def takes_tools(self) -> bool:
        if not self.has_template:
            return False
        try:
            self.template.check_shows_all(self.template.values(probe_with("user", "Hello"), [TOOL_PROBE]))
        except BadRowError:
            return False
        return True

    @cached_property
    def answer_gap(self) -> str:
        """White space that the template puts before an answer, and leaves for the model to write: "Assistant: Hi"."""
        question: list[Message] = [{"role": "user", "content": "Hello"}]
        turns = [*question, {"role": "assistant", "content": "Hi"}]
        try:
            opening = self.template.render(question)
            whole = self.template.render(turns, template_args={"add_generation_prompt": False})
        except BadRowError:
            return ""
        gap = re.match(rf"{re.escape(opening)}(\s*)Hi", whole)
        return gap[1] if gap else ""

    @cached_property
    def reasoning(self) -> ReasoningFormat | None:
        """None if the reasoning is not split off."""
        if self.spec.reasoning is False:
            return None
        source = str(self.tokenizer.chat_template or "") if self._own_source is None else self._own_source
        known = known_format(source, self.tokenizer) or (THINK_TAGS if self.spec.reasoning is True else None)
        if not (known and source):
            return known
        try:
            return as_rendered(known, self.template, self.spec)
        except (JobError, BadRowError):  # building the prompts reports it, if they use the template
            return known

    @cached_property
    def _own_source(self) -> str | None:
        return read_text(self.spec.chat_template, "prompt.chat_template") if self.spec.chat_template else None
