"""Renders a conversation so that only the chat template writes the tokens that open and close turns."""

import re
import secrets
from collections.abc import Callable
from typing import Any

from pipeline.prompts.chat import Arguments, ChatTemplate
from pipeline.prompts.encoder import PromptEncoder, Trusted, any_of, replacers
from pipeline.prompts.messages import INSTRUCTING_ROLES, Message, map_text

# Tags that structure the text within a turn. System prompts name them, and templates look for them in earlier turns.
REASONING_TAG = re.compile(r"</?(?:\w+:)?think(?:ing)?>|\[/?THINK\]|<\|channel>|<channel\|>")
TOOL_TAG = re.compile(r"</?(?:tool\w*|function\w*|arg_\w+)>")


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
        self._find_turn_markers = any_of(controls - reasoning_tags - tool_tags).findall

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
            if len(self._find_turn_markers(text)) > len(self._find_turn_markers(inert_text)):
                text = inert_text
        return self._reveal(self._encoder.mark(text))

    def _hidden(self, message: Message) -> Message:
        hide_content = self._hide_by_role.get(message["role"], self._hide)
        return {
            key: map_text(value, hide_content if key == "content" else self._hide) for key, value in message.items()
        }
