"""Sets up a request's reasoning: unlimited, with a thinking budget, or none."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

import pyarrow as pa

from pipeline.errors import BadRowError, JobError
from pipeline.models import Models
from pipeline.prompts.chat.format import ChatFormat
from pipeline.prompts.chat.reasoning import Place, ReasoningFormat
from pipeline.prompts.prompt import PromptNeeds
from pipeline.spec.job import Job
from workers.protocol.requests import Request, Thinking

log = logging.getLogger("shardgen")

COLUMN = "reasoning"
TAIL_TOKENS = 32  # enough for any delimiter, even at a token for each byte
TOOL_CALL_HEADER = "<|channel|>"  # gpt-oss: a grammar with tools goes on to choose the channel
PREFIX_WITH_BEAMS = (
    "decoding.num_beams does not go with a prompt.answer_prefix that follows reasoning; "
    "remove one, or set decoding.max_thinking_tokens to 0"
)


class Reasoning:
    def __init__(
        self, job: Job, models: Models, chat: ChatFormat, schema: pa.Schema | None, *, has_choices: bool = False
    ) -> None:
        """`schema` is the input's."""
        has_grammar = job.decoding.json_schema is not None or job.decoding.regex is not None
        is_constrained = has_choices or has_grammar or job.decoding.tool_choice not in ("auto", "none")
        self._format = reasoning_format(models, chat)
        self._tokenizer, self._context = models.tokenizer, models.context_length
        self._prefix, self._has_choices = job.prompt.answer_prefix or "", has_choices
        self._budget = _budget(job.decoding.max_thinking_tokens, is_constrained)
        self._encode, self._steered = lru_cache(64)(self._tokens_of), lru_cache(64)(self._make_steered)
        self._prefix_place = self._format.place_in(self._prefix) if self._format else None
        self._check(job)
        if self._stops_at_closing(job.decoding.stop):
            self._format = None
        self.may_reason = self._format is not None and self._budget != 0
        self.is_left_to_model = bool(self._format and self._format.is_left_to_model and not self._prefix_place)
        # Whether a model that always reasons must be given empty reasoning.
        self.is_skipped = self._budget == 0 or (self._budget is None and bool(self._prefix))
        self.max_added_tokens = 0  # the tokens that are forced around the reasoning
        if form := self._format:
            added = form.delimiters.opening + form.closing + form.delimiters.answer_header + self._prefix
            self.max_added_tokens = len(self._encode(added)) + TAIL_TOKENS
            self._warn(job, form)
        self.column = COLUMN
        if self.may_reason and schema and job.output.prefix + COLUMN in schema.names:
            self.column = f"generated_{COLUMN}"
            log.warning("the input has a column '%s', so the model's reasoning is in '%s'", COLUMN, self.column)

    @property
    def columns(self) -> dict[str, pa.DataType]:
        return {self.column: pa.string()} if self.may_reason else {}

    def added_to(self, needs: PromptNeeds) -> PromptNeeds:
        """Choices and an answer's prefix are tokenised after the closing delimiter, so the prompt includes it."""
        if self._format is None or self._prefix_place or not (self._prefix or self._has_choices):
            return needs
        opening = partial(_answer_opening, self._format, self._budget, str(self._tokenizer.eos_token))
        reasoning_room = self._budget + self.max_added_tokens if self._has_choices and self._budget else 0
        return replace(needs, answer_opening=opening, answer_room=needs.answer_room + reasoning_room)

    def applied(self, request: Request) -> Request:
        """Raises `BadRowError` if the context has no room."""
        if self._format is None or (self._stops_at_closing(request.decoding.stop) and not self._prefix):
            return request
        if request.choices and self._budget == 0 and not self._prefix_place:  # `_answer_opening` has seen to it
            return request
        prompt, thinking = self._planned(self._format, request)
        if thinking and thinking.answer_lead is not None and request.decoding.num_beams > 1:
            raise BadRowError(PREFIX_WITH_BEAMS)
        room = self._context - len(prompt) - 1
        if request.choices:
            room += 2 - max(map(len, request.choices.options))  # an option's last token is scored, but not run
        if request.choices and thinking:
            room -= max(len(thinking.forced_closing), len(thinking.answer_lead or ())) + 1
            thinking = replace(thinking, max_tokens=min(room, thinking.max_tokens or 0))
        if room < 0:
            raise BadRowError(
                f"the prompt has {len(prompt)} tokens, which leaves no room for the reasoning delimiters and an "
                f"answer in the model's context of {self._context}; shorten it, or set prompt.truncate",
                "too_long",
            )
        return replace(request, prompt=prompt, thinking=thinking)

    def _planned(self, form: ReasoningFormat, request: Request) -> tuple[Sequence[int], Thinking | None]:
        prompt, decoding = request.prompt, request.decoding
        is_constrained = bool(decoding.grammar or request.choices)
        budget = _budget(decoding.max_thinking_tokens, is_constrained)
        if self._prefix_place is None and (self._prefix or (request.choices and budget)):
            if (cut := self._reasoning_position(form, prompt)) is not None:
                return prompt[:cut], self._steered(form, tuple(prompt[cut + 1 :]), budget)
            if self._prefix:
                return prompt, None

        prompt_end = self._decode(prompt[-TAIL_TOKENS:])
        place, header = self._prefix_place or form.place_of(prompt_end), form.delimiters.answer_header
        if place is Place.AFTER_REASONING:
            return prompt, None
        if header and decoding.tools and decoding.grammar and decoding.grammar.kind == "lark":
            header = TOOL_CALL_HEADER
        elif decoding.tools and not is_constrained:
            header = ""
        if budget == 0:
            text = form.closing + header if self._prefix_place else form.without_reasoning(prompt_end, header)
            if text or is_constrained or decoding.num_beams > 1:
                return self._extended(prompt, text), None
        closing = self._encode(form.closing + header)
        if not is_constrained:
            return prompt, Thinking(form.delimiters, place is Place.IN_REASONING, budget, closing)
        opening = form.delimiters.opening if place is Place.BEFORE_REASONING else ""
        return self._extended(prompt, opening), self._steered(form, closing, budget)

    def _reasoning_position(self, form: ReasoningFormat, prompt: Sequence[int]) -> int | None:
        """The position of the end token that `_answer_opening` wrote in place of the reasoning, if it wrote one."""
        end_token, positions = self._tokenizer.eos_token_id, range(len(prompt))[::-1][: self.max_added_tokens]
        position = next((position for position in positions if prompt[position] == end_token), None)
        if position is None:
            return None
        closing, text = form.delimiters.closing, self._decode(prompt[position + 1 :]).lstrip()
        if text.startswith(closing):
            return position
        if text and closing.startswith(text):
            raise BadRowError(f"a choice's first token would hold the end of {closing}; set prompt.answer_prefix")
        return None

    def _make_steered(self, form: ReasoningFormat, closing: tuple[int, ...], budget: int | None) -> Thinking:
        """Open reasoning. `closing` is forced after it, less the delimiter if the model writes that itself."""
        lengths = range(1, len(closing) + 1)
        delimiter_end = next(length for length in lengths if form.delimiters.closing in self._decode(closing[:length]))
        return Thinking(form.delimiters, True, budget, closing, closing[delimiter_end:])

    def _extended(self, prompt: Sequence[int], text: str) -> Sequence[int]:
        if text[:1].isspace() and (last := self._decode(prompt[-1:])).isspace():  # two line ends are often one token
            return [*prompt[:-1], *self._encode(last + text)]
        return [*prompt, *self._encode(text)] if text else prompt

    def _stops_at_closing(self, stops: Sequence[str]) -> bool:
        """Such a stop string can only be meant for the reasoning, which is then not split off."""
        return self._format is not None and any(self._format.delimiters.closing in stop for stop in stops)

    def _tokens_of(self, text: str) -> tuple[int, ...]:
        """After another token, since some tokenizers put a space before a text."""
        return tuple(self._tokenizer.encode(f"{self._tokenizer.eos_token}{text}", add_special_tokens=False)[1:])

    def _decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def _check(self, job: Job) -> None:
        decoding, key = job.decoding, "decoding.max_thinking_tokens"
        if decoding.max_thinking_tokens is not None and job.prompt.reasoning is False:
            raise JobError(
                f"{key} needs the reasoning to be split off, which it is not with prompt.reasoning: false, or in an "
                "output that was begun so; remove one of the two, or name another output.path"
            )
        if self._format is None:
            if job.prompt.always_reasons is True:
                raise JobError(
                    "prompt.always_reasons needs the reasoning to be split off; remove it, or set "
                    "prompt.reasoning: true if the model writes <think> and </think>"
                )
            if decoding.max_thinking_tokens:
                raise JobError(
                    f"{key}: neither the chat template nor the tokenizer has reasoning delimiters; remove it, or set "
                    "prompt.reasoning: true if the model writes <think> and </think>"
                )
            return
        is_prefix_after_reasoning = self._prefix and not self._prefix_place and self._budget is None
        if is_prefix_after_reasoning and self._format.template_place is Place.IN_REASONING and decoding.num_beams > 1:
            raise JobError(PREFIX_WITH_BEAMS)
        if self._stops_at_closing(decoding.stop) and (self._budget or job.prompt.reasoning is True):
            closing = self._format.delimiters.closing
            raise JobError(f"decoding.stop applies to the answer, which comes after {closing}; remove that stop")

    def _warn(self, job: Job, form: ReasoningFormat) -> None:
        place = self._prefix_place or form.template_place
        would_reason = place is Place.IN_REASONING or (place is Place.BEFORE_REASONING and form.is_opened_by_model)
        if would_reason and self._budget == 0 and job.decoding.max_thinking_tokens is None:
            log.warning(
                "the model's reasoning (%s) is closed at once, so that the answer comes next; set "
                "decoding.max_thinking_tokens to let it think first, or to 0 to silence this",
                form.delimiters.opening,
            )
        if job.prompt.always_reasons != "auto" and not form.is_left_to_model:
            log.warning("prompt.always_reasons: no effect, because the chat template decides that")
        if self._budget and place is Place.AFTER_REASONING:
            log.warning(
                "decoding.max_thinking_tokens: no effect, because the prompt closes the reasoning; "
                "prompt.template_args may open it, as with enable_thinking: true"
            )


def reasoning_format(models: Models, chat: ChatFormat) -> ReasoningFormat | None:
    """None if the reasoning is not split off."""
    if models.kind == "decoder" and models.tokenizer.eos_token is not None:
        return chat.reasoning
    if chat.spec.reasoning is True:
        raise JobError("prompt.reasoning needs a decoder-only model with an end token; remove it")
    return None


def _budget(max_thinking_tokens: int | None, is_constrained: bool) -> int | None:
    return 0 if is_constrained and max_thinking_tokens is None else max_thinking_tokens


def _answer_opening(form: ReasoningFormat, budget: int | None, end_token: str, prompt_end: str) -> str:
    """The end token stands for the reasoning: no other token spans it, so the prompt can be cut there."""
    place, header = form.place_of(prompt_end), form.delimiters.answer_header
    if place is Place.IN_REASONING and budget != 0:
        return end_token + form.closing + header
    if place is Place.BEFORE_REASONING and budget:
        return form.delimiters.opening + end_token + form.closing + header
    return form.without_reasoning(prompt_end, header)
