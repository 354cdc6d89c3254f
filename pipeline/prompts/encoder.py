"""Tokenises prompts so that a row's text cannot become a control token.

Prompts arrive *marked*: each control token that a template wrote has been replaced by a private
alias. Whatever still looks like a control token came from a row, and is encoded as ordinary text.
"""

import json
import re
import secrets
from array import array
from collections.abc import Callable
from functools import cached_property

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from pipeline.errors import BadRowError


class PromptEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, chat_sample: str | None) -> None:
        """`chat_sample` is a rendered conversation, or None if prompts are plain text."""
        self._tokenizer = tokenizer
        # Some tokenizers do not flag their turn markers as special; the chat template gives them away.
        self._control_ids = {
            token.content: token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special or (token.content.strip() and token.content in (chat_sample or ""))
        }
        secret = secrets.token_hex(8)
        self._aliases = {token: f"\ue000{secret}.{number}\ue001" for token, number in self._control_ids.items()}
        disguises = {token: f"\ue002{secret}.{number}\ue003" for token, number in self._control_ids.items()}
        self.mark, self._unmark = _replacers(self._aliases)
        self.hide, self.reveal = _replacers(disguises)
        self._before, self._after = ([], []) if chat_sample is not None else _wrapping(tokenizer)

    def encode(self, marked: list[str]) -> list["array[int] | BadRowError"]:
        if not marked:
            return []
        plain = self._tokenizer(
            list(map(self._unmark, marked)), add_special_tokens=False, return_attention_mask=False, verbose=False
        )["input_ids"]
        encoded: list[array[int] | BadRowError] = []
        for text, tokens in zip(marked, plain, strict=True):
            try:
                encoded.append(self._wrap(tokens if self.mark(text) == text else self._encode_guarded(text)))
            except BadRowError as error:
                encoded.append(error)
        return encoded

    def _wrap(self, tokens: list[int]) -> "array[int]":
        has_start = tokens[: len(self._before)] == self._before
        return array("i", (tokens if has_start else self._before + tokens) + self._after)

    def _encode_guarded(self, marked: str) -> list[int]:
        if hasattr(self._tokenizer, "backend_tokenizer"):
            tokenizer, real_ids = self._aliased
            tokens = tokenizer.encode(marked, add_special_tokens=False).ids
            # A vocabulary may also hold a control token as an ordinary piece.
            forbidden = set(self._control_ids.values()) - {self._tokenizer.unk_token_id}
            if not forbidden.intersection(token for token in tokens if token not in real_ids):
                return [real_ids.get(token, token) for token in tokens]
        raise BadRowError("the text holds a control token that this tokenizer cannot encode as text; remove it")

    @cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[int, int]]:
        """A copy of the tokenizer that knows control tokens by their aliases only, and its ids' real values."""
        spec = json.loads(self._tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        for token in spec["added_tokens"]:
            if alias := self._aliases.get(token["content"]):
                token.update(content=alias, normalized=False)
        tokenizer = Tokenizer.from_str(json.dumps(spec))
        real_ids = {token["content"]: token["id"] for token in spec["added_tokens"]}
        return tokenizer, {own: real_ids[token.content] for own, token in tokenizer.get_added_tokens_decoder().items()}


def _wrapping(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before and after a text."""
    bare, wrapped = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    start = wrapped.index(bare[0])
    return wrapped[:start], wrapped[start + len(bare) :]


def _replacers(mapping: dict[str, str]) -> tuple[Callable[[str], str], Callable[[str], str]]:
    """Functions that apply the mapping to a text, and undo it."""

    def replacer(table: dict[str, str]) -> Callable[[str], str]:
        pattern = re.compile("|".join(map(re.escape, sorted(table, key=len, reverse=True))) or "(?!)")
        return lambda text: pattern.sub(lambda match: table[match[0]], text)

    return replacer(mapping), replacer({new: old for old, new in mapping.items()})
