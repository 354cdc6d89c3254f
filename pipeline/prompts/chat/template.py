"""The chat template, which turns messages into text. Only it may write the tokens that open and close turns."""

import re
import secrets
from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import _compile_jinja_template, _plain_template_data

from pipeline.errors import BadRowError, JobError, first_line
from pipeline.prompts.chat.dialect import TOOL_PROBE, Dialect, probe_with
from pipeline.prompts.chat.messages import INSTRUCTING_ROLES, Message, map_text, with_system
from pipeline.prompts.prompt import Tool
from pipeline.prompts.template import Render, renderer
from pipeline.prompts.tokens import PromptEncoder, Trusted, any_of, replacers
from pipeline.spec.prompt import PromptSpec

# Tags that structure the text within a turn. System prompts name them, and templates look for them in earlier turns.
REASONING_TAG = re.compile(r"</?(?:\w+:)?think(?:ing)?>|\[/?THINK\]|<\|channel>|<channel\|>")
TOOL_TAG = re.compile(r"</?(?:tool\w*|function\w*|arg_\w+)>")
TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")

Arguments = dict[str, Any]


class ChatTemplate:
    def __init__(self, spec: PromptSpec, tokenizer: PreTrainedTokenizerBase, source: str | None, now: datetime) -> None:
        """`source` is the job's own template, in place of the tokenizer's."""
        self._key = "prompt.chat_template" if spec.chat_template else "the model's chat template"
        if source is not None:
            self.source = self.tool_source = source
        elif isinstance(tokenizer.chat_template, dict) and "default" not in tokenizer.chat_template:
            raise JobError("the model has several chat templates and no default; set prompt.chat_template")
        else:  # a checkpoint may keep another template for conversations with tools
            self.source, self.tool_source = tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[])
        for name in spec.template_args:
            if not self.reads(name):
                raise JobError(f"prompt.template_args.{name} is not used by the chat template; remove it")
        self._arguments = {
            **tokenizer.special_tokens_map,
            "tools": None,
            "documents": None,
            "add_generation_prompt": True,
            "strftime_now": now.strftime,
            **spec.template_args,
        }
        try:
            self._dialect = self._compiled(self.source)
            sample = self.values(with_system(probe_with("user", "Hello"), spec.system))
            self.check_shows_all(sample)
            self.sample = self.render_values(sample)
        except (BadRowError, jinja2.TemplateError) as error:
            raise JobError(f"{error}; check prompt.system, prompt.chat_template and prompt.template_args") from None

    def reads(self, name: str) -> bool:
        return bool(re.search(rf"\b{re.escape(name)}\b", self.source + self.tool_source))

    @property
    def markup(self) -> str:
        """Holds every token that the template writes. The sample has those that it puts together."""
        return "\n".join([self.sample, *TAG.findall(self.source + self.tool_source)])

    def render(
        self, messages: list[Message], tools: list[Tool] | None = None, template_args: Arguments | None = None
    ) -> str:
        """Of clean messages. Raises `BadRowError`."""
        return self.render_values(self.values(messages, tools, template_args))

    def values(
        self, messages: list[Message], tools: list[Tool] | None = None, template_args: Arguments | None = None
    ) -> Arguments:
        """What the template is given for a conversation."""
        values = dict(template_args or ())
        if tools:
            values["tools"] = _plain_template_data(tools)
        values["messages"] = self._dialect_for(values).adapted(messages)
        return values

    def check_shows_all(self, values: Arguments) -> None:
        """Raises `BadRowError` if the template would leave out a message, a call or the tools."""
        self._dialect_for(values).check_shows_all(values)

    def render_values(self, values: Arguments) -> str:
        """As `apply_chat_template` does, which cannot be given a date and takes several times as long."""
        return self._dialect_for(values).render(values)

    def _dialect_for(self, values: Arguments) -> Dialect:
        return self._tool_dialect if values.get("tools") else self._dialect

    @cached_property
    def _tool_dialect(self) -> Dialect:
        return self._compiled(self.tool_source, tools=[TOOL_PROBE])

    def _compiled(self, source: str, **probe_values: Any) -> Dialect:
        render = renderer(self._key, _compile_jinja_template, source, self._arguments)
        has_developer = bool(re.search(r"""["']developer["']""", source))
        return Dialect(_failing_by_row(render), has_developer, probe_values)


class GuardedChat:
    """A row's control tokens are disguised while the template runs, and come back as unmarked text."""

    def __init__(self, chat: ChatTemplate, encoder: PromptEncoder) -> None:
        self._chat, self._encoder = chat, encoder
        controls, special = set(encoder.control_tokens), encoder.special_tokens
        reasoning_tags = set(filter(REASONING_TAG.fullmatch, controls))
        tool_tags = set(filter(TOOL_TAG.fullmatch, controls))
        openers = {token[0] for token in controls if not token[0].isalnum()}
        secret = f"{secrets.randbits(80):025}"  # of digits, which no filter or `repr` changes
        disguises = {text: f"{secret}{number:07}" for number, text in enumerate(controls | openers)}

        def hider(texts: set[str]) -> Callable[[str], str]:
            return replacers({text: disguises[text] for text in texts})[0]

        self._reveal = replacers(disguises)[1]
        self._hide = hider(controls - (reasoning_tags - special))
        self._hide_openers = hider(openers)
        self._hide_by_role = dict.fromkeys(
            (*INSTRUCTING_ROLES, "user"), hider(controls - ((reasoning_tags | tool_tags) - special))
        )
        self._hide_by_role["assistant"] = hider(controls - reasoning_tags - (tool_tags - special))
        self._has_opener = any_of(openers).search
        self._find_turn_delimiters = any_of(controls - reasoning_tags - tool_tags).findall

    def render(self, values: Arguments, row_texts: list[str] | None) -> str:
        """Marked, or `Trusted`. `row_texts` are all the texts that may hold control tokens, if they are known."""
        if row_texts is not None and not any(map(self._encoder.has_control_token, row_texts)):
            text = self._chat.render_values(values)
            if all(not self._has_opener(given) or given.strip() in text for given in row_texts):
                return Trusted(text)
        others = {name: value for name, value in values.items() if name != "messages"}
        hidden = map_text(others, self._hide) | {"messages": list(map(self._hidden, values["messages"]))}
        text = self._chat.render_values(hidden)
        # A template that joins or edits texts can put a token together, as from "<|im_/thinkstart|>".
        inert: Any = map_text(hidden, self._hide_openers)
        if inert != hidden:
            inert_text = self._chat.render_values(inert)
            if len(self._find_turn_delimiters(text)) > len(self._find_turn_delimiters(inert_text)):
                text = inert_text
        return self._reveal(self._encoder.mark(text))

    def _hidden(self, message: Message) -> Message:
        hide_content = self._hide_by_role.get(message["role"], self._hide)
        return {
            key: map_text(value, hide_content if key == "content" else self._hide) for key, value in message.items()
        }


def _failing_by_row(render: Render) -> Render:
    def guarded(values: Arguments) -> str:
        try:
            return render(values)
        except Exception as error:  # a template can raise anything
            raise BadRowError(f"the chat template failed: {first_line(error)}") from None

    return guarded
