"""How a model writes its reasoning, as its chat template and its tokenizer show."""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from transformers import PreTrainedTokenizerBase

from pipeline.prompts.chat.messages import Message, with_system
from pipeline.prompts.chat.template import TAG, ChatTemplate
from pipeline.spec.prompt import PromptSpec
from workers.protocol.requests import ReasoningDelimiters

QUESTION, REASONING, ANSWER = "aQuestion", "aReasoning", "anAnswer"
# Not `thinking`, which templates of models without a switch also name, as a field of earlier messages.
SWITCHES = ("enable_thinking", "reasoning_effort")


class Place(Enum):
    """Where a prompt ends."""

    BEFORE_REASONING = auto()
    IN_REASONING = auto()
    AFTER_REASONING = auto()


@dataclass(frozen=True)
class ReasoningFormat:
    delimiters: ReasoningDelimiters
    closing: str  # the closing delimiter, with what the model was trained to see on both sides of it
    empty_reasoning: str = ""  # what the template adds to `turn_start` if it is told that the model must not think
    turn_start: str | None = None  # the last word of the template's prompt, where the model starts to reason by itself
    template_place: Place | None = None  # with the job's own arguments
    is_left_to_model: bool = False  # the template neither opens nor closes it, and has no empty reasoning to write
    has_switch: bool = False  # the template takes an argument that tells the model to reason

    @property
    def is_opened_by_model(self) -> bool:
        """Whether the model begins to reason after a prompt that leaves it free to.

        Some models that never reason have the delimiters all the same.
        """
        return bool(self.empty_reasoning or self.delimiters.answer_header)

    def place_of(self, prompt_end: str) -> Place:
        text, delimiters = prompt_end.rstrip(), self.delimiters
        if text.endswith(delimiters.opening):
            return Place.IN_REASONING
        if text.endswith(delimiters.answer_header or delimiters.closing):
            return Place.AFTER_REASONING
        return Place.BEFORE_REASONING

    def place_in(self, prefix: str) -> Place | None:
        """Where an answer's prefix ends, if it opens or closes the reasoning itself."""
        opened_at = prefix.rfind(self.delimiters.opening)
        closed_at = prefix.rfind(self.delimiters.answer_header or self.delimiters.closing)
        if opened_at == closed_at:
            return None
        return Place.IN_REASONING if opened_at > closed_at else Place.AFTER_REASONING

    def without_reasoning(self, prompt_end: str, header: str) -> str:
        """What to add to a prompt so that the answer comes next."""
        place = self.place_of(prompt_end)
        if place is Place.IN_REASONING:
            return self.closing + header
        if place is Place.BEFORE_REASONING and self.turn_start and prompt_end.endswith(self.turn_start):
            return self.empty_reasoning + header
        return ""


THINK_TAGS = ReasoningFormat(ReasoningDelimiters("<think>", "</think>"), "\n</think>\n\n")
FORMATS = (
    THINK_TAGS,
    ReasoningFormat(ReasoningDelimiters("[THINK]", "[/THINK]"), "[/THINK]"),  # Mistral
    ReasoningFormat(ReasoningDelimiters("<|channel>thought", "<channel|>"), "\n<channel|>"),  # Gemma 4
    ReasoningFormat(  # gpt-oss
        ReasoningDelimiters(
            "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>"
        ),
        "<|end|><|start|>assistant",
        turn_start="<|start|>assistant",
    ),
)


def known_format(source: str, tokenizer: PreTrainedTokenizerBase) -> ReasoningFormat | None:
    """The first whose delimiters are in the chat template's `source`, or else among the tokenizer's added tokens."""
    added_tokens = {token.content for token in tokenizer.added_tokens_decoder.values()}
    candidates = [known for known in FORMATS if _is_in_template(known.delimiters, source)]
    candidates += [known for known in FORMATS if _are_tokens(known.delimiters, added_tokens)]
    return next(iter(candidates), None)


def _is_in_template(delimiters: ReasoningDelimiters, source: str) -> bool:
    """Some templates name only the closing delimiter, to cut off earlier reasoning.

    Where the reasoning is a message of its own, that delimiter ends every message and so proves nothing.
    """
    return delimiters.opening in source or (delimiters.closing in source and not delimiters.separator)


def _are_tokens(delimiters: ReasoningDelimiters, added_tokens: set[str]) -> bool:
    return added_tokens.issuperset(TAG.findall(delimiters.opening + delimiters.closing))


def as_rendered(known: ReasoningFormat, template: ChatTemplate, spec: PromptSpec) -> ReasoningFormat:
    """With the white space and the empty reasoning that this template writes."""

    def after_question(*replies: Message, system: str | None = None, **arguments: Any) -> str:
        messages = with_system([{"role": "user", "content": QUESTION}, *replies], system)
        return template.render(messages, template_args=arguments).rpartition(QUESTION)[2]

    if spec.chat is not False:
        place = known.place_of(after_question(system=spec.system))
        known = replace(known, template_place=place, has_switch=any(map(template.reads, SWITCHES)))
    if known.delimiters.separator:
        return known
    thinking, not_thinking = after_question(enable_thinking=True), after_question(enable_thinking=False)
    delimiter = re.escape(known.delimiters.closing)
    reasoning = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), REASONING)
    earlier_turn = after_question({"role": "assistant", "content": ANSWER, **reasoning}, enable_thinking=True)
    if found := re.search(rf"{REASONING}(\s*{delimiter}\s*){ANSWER}", earlier_turn) or re.search(
        rf"(\n?{delimiter}\s*)\Z", not_thinking
    ):
        known = replace(known, closing=found[1])
    last_word = re.search(r"\S+\s*\Z", thinking)
    if last_word and last_word[0] in not_thinking and known.place_of(thinking) is Place.BEFORE_REASONING:
        known = replace(known, empty_reasoning=not_thinking.rpartition(last_word[0])[2], turn_start=last_word[0])
    if known.turn_start and not known.empty_reasoning and known.template_place in (None, Place.BEFORE_REASONING):
        empty = known.delimiters.opening + ("\n" if known.closing == THINK_TAGS.closing else "") + known.closing
        known = replace(known, is_left_to_model=True, empty_reasoning=empty if spec.always_reasons is True else "")
    return known
