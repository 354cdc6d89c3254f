"""How a model writes its thoughts, as its chat template and its tokenizer show."""

import re
from dataclasses import dataclass, replace
from datetime import datetime
from enum import Enum, auto
from typing import Any

from pipeline.errors import BadRowError, JobError
from pipeline.models import Models
from pipeline.prompts.chat import TAG, ChatTemplate
from pipeline.prompts.messages import Message, with_system
from pipeline.prompts.side_files import SideFiles
from pipeline.spec.prompt import PromptSpec
from workers.protocol.requests import ReasoningDelimiters

QUESTION, THOUGHT, ANSWER = "aQuestion", "aThought", "anAnswer"


class Place(Enum):
    """Where a prompt ends."""

    BEFORE_THOUGHT = auto()
    IN_THOUGHT = auto()
    AFTER_THOUGHT = auto()


@dataclass(frozen=True)
class ThoughtFormat:
    markers: ReasoningDelimiters
    closing: str  # the closing marker, with what the model was trained to see on both sides of it
    empty_thought: str = ""  # what the template adds to `turn_start` if it is told that the model must not think
    turn_start: str | None = None  # the last word of the template's prompt, where the model opens its thought itself
    template_place: Place | None = None  # with the job's own arguments

    def place_of(self, prompt_end: str) -> Place:
        text, markers = prompt_end.rstrip(), self.markers
        if text.endswith(markers.opening):
            return Place.IN_THOUGHT
        if text.endswith(markers.answer_header or markers.closing):
            return Place.AFTER_THOUGHT
        return Place.BEFORE_THOUGHT

    def place_in(self, prefix: str) -> Place | None:
        """Where an answer's prefix ends, if it opens or closes the thought itself."""
        opened_at = prefix.rfind(self.markers.opening)
        closed_at = prefix.rfind(self.markers.answer_header or self.markers.closing)
        if opened_at == closed_at:
            return None
        return Place.IN_THOUGHT if opened_at > closed_at else Place.AFTER_THOUGHT

    def without_thought(self, prompt_end: str, header: str) -> str:
        """What to add to a prompt so that the answer comes next."""
        place = self.place_of(prompt_end)
        if place is Place.IN_THOUGHT:
            return self.closing + header
        if place is Place.BEFORE_THOUGHT and self.turn_start and prompt_end.endswith(self.turn_start):
            return self.empty_thought + header
        return ""


THINK_TAGS = ThoughtFormat(ReasoningDelimiters("<think>", "</think>"), "\n</think>\n\n")
FORMATS = (
    THINK_TAGS,
    ThoughtFormat(ReasoningDelimiters("[THINK]", "[/THINK]"), "[/THINK]"),  # Mistral
    ThoughtFormat(ReasoningDelimiters("<|channel>thought", "<channel|>"), "\n<channel|>"),  # Gemma 4
    ThoughtFormat(  # gpt-oss
        ReasoningDelimiters(
            "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>"
        ),
        "<|end|><|start|>assistant",
        turn_start="<|start|>assistant",
    ),
)


def thought_format(spec: PromptSpec, models: Models) -> ThoughtFormat | None:
    """None if thoughts are not split off."""
    if spec.reasoning is False:
        return None
    if models.kind != "decoder" or models.tokenizer.eos_token is None:
        if spec.reasoning is True:
            raise JobError("prompt.reasoning needs a decoder-only model with an end token; remove it")
        return None
    files = SideFiles(spec)
    source = files.chat_template if spec.chat_template else str(models.tokenizer.chat_template or "")
    added_tokens = {token.content for token in models.tokenizer.added_tokens_decoder.values()}
    candidates = [known for known in FORMATS if _is_in_template(known.markers, source)]
    candidates += [known for known in FORMATS if _are_tokens(known.markers, added_tokens)]
    if spec.reasoning is True:
        candidates.append(THINK_TAGS)
    if not candidates:
        return None
    if not source:
        return candidates[0]
    try:
        return _as_rendered(candidates[0], ChatTemplate(spec, models.tokenizer, datetime.now(), files), spec)
    except (JobError, BadRowError):  # building the prompts reports it, if they use the template
        return candidates[0]


def _is_in_template(markers: ReasoningDelimiters, source: str) -> bool:
    """Some templates name only the closing marker, to cut earlier thoughts off. That of a message says nothing."""
    return markers.opening in source or (markers.closing in source and not markers.separator)


def _are_tokens(markers: ReasoningDelimiters, added_tokens: set[str]) -> bool:
    return added_tokens.issuperset(TAG.findall(markers.opening + markers.closing))


def _as_rendered(known: ThoughtFormat, template: ChatTemplate, spec: PromptSpec) -> ThoughtFormat:
    def after_question(*replies: Message, system: str | None = None, **arguments: Any) -> str:
        messages = with_system([{"role": "user", "content": QUESTION}, *replies], system)
        return template.render(messages, template_args=arguments).rpartition(QUESTION)[2]

    if spec.chat is not False:
        known = replace(known, template_place=known.place_of(after_question(system=spec.system)))
    if known.markers.separator:
        return known
    thinking, not_thinking = after_question(enable_thinking=True), after_question(enable_thinking=False)
    marker = re.escape(known.markers.closing)
    thoughts = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), THOUGHT)
    earlier_turn = after_question({"role": "assistant", "content": ANSWER, **thoughts}, enable_thinking=True)
    if found := re.search(rf"{THOUGHT}(\s*{marker}\s*){ANSWER}", earlier_turn) or re.search(
        rf"(\n?{marker}\s*)\Z", not_thinking
    ):
        known = replace(known, closing=found[1])
    last_word = re.search(r"\S+\s*\Z", thinking)
    if last_word and last_word[0] in not_thinking and known.place_of(thinking) is Place.BEFORE_THOUGHT:
        known = replace(known, empty_thought=not_thinking.rpartition(last_word[0])[2], turn_start=last_word[0])
    return known
