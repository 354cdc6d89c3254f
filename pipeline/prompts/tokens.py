"""Tokenises prompts and their continuations, so that a row's text cannot become a control token.

Prompts arrive *marked*: each control token that a template wrote has been replaced by a private
alias. Whatever still looks like a control token came from a row, and is encoded as ordinary text.
"""

import json
import re
import secrets
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase, TokenizersBackend

from cachelib.prefix import common_prefix_length
from pipeline.errors import BadRowError
from workers.protocol.requests import Options

ALIAS_START = "\ue000"
TAIL_CHARACTERS = 32  # of a prompt, that are tokenised again with each option


class Trusted(str):
    """A prompt that needs no marks, because every control token in it is a template's."""

    __slots__ = ()


class PromptEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, markup: str | None, image_id: int | None = None) -> None:
        """`markup` is the chat template's, or None if prompts are plain text."""
        self._tokenizer = tokenizer
        # Some tokenizers do not flag their turn delimiters as special; the chat template gives them away.
        added = tokenizer.added_tokens_decoder
        self.special_tokens = {token.content for number, token in added.items() if token.special or number == image_id}
        self._control_ids = {
            token.content: number
            for number, token in added.items()
            if token.content in self.special_tokens or (token.content.strip() and token.content in (markup or ""))
        }
        self.control_tokens = self._control_ids.keys()
        secret = secrets.token_hex(8)
        self._aliases = {token: f"{ALIAS_START}{secret}.{number}\ue001" for token, number in self._control_ids.items()}
        self.mark, self.unmark = replacers(self._aliases)
        self._control_pattern = any_of(self._aliases)
        self.has_control_token = self._control_pattern.search
        self._backend: Tokenizer | None = None
        self._tokenize(["a"])  # transformers switches off the truncation and padding that a checkpoint may set
        if type(tokenizer).__call__ is PreTrainedTokenizerBase.__call__ and isinstance(tokenizer, TokenizersBackend):
            self._backend = (
                tokenizer.backend_tokenizer if type(tokenizer)._encode_plus is TokenizersBackend._encode_plus else None
            )
        self._before, self._after = ([], []) if markup is not None else _wrapping(tokenizer)

    def encode(self, marked: list[str], *, start: bool = True, end: bool = True) -> list["array[int] | BadRowError"]:
        """`start` and `end` say whether to add the tokens that the tokenizer puts there."""
        texts = [text if isinstance(text, Trusted) else self.unmark(text) for text in marked]
        head, tails = self._tokenize_sharing_head(texts) if texts else ([], [])
        before = self._before if start else []
        after = array("i", self._after if end else [])
        shared = array("i", head)
        encoded: list[array[int] | BadRowError] = []
        for text, tail in zip(marked, tails, strict=True):
            try:
                is_plain = isinstance(text, Trusted) or not self.has_control_token(text)
                tokens = shared + array("i", tail) if is_plain else array("i", self._encode_guarded(text))
            except BadRowError as error:
                encoded.append(error)
                continue
            if before and tokens[: len(before)].tolist() != before:
                tokens = array("i", before) + tokens
            encoded.append(tokens + after if after else tokens)
        return encoded

    def _tokenize_sharing_head(self, texts: list[str]) -> tuple[list[int], list[list[int]]]:
        """No token spans a control token, so what all texts have before one is tokenised once."""
        common = texts[0][: common_prefix_length(min(texts), max(texts))] if len(texts) > 2 else ""
        if cut := max((match.start() for match in self._control_pattern.finditer(common)), default=0):
            whole, head, *tails = self._tokenize([texts[0], common[:cut], *(text[cut:] for text in texts)])
            if whole == head + tails[0]:  # not so where a control token swallows the space before it
                return head, tails
        return [], self._tokenize(texts)

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        if self._backend:  # several times faster: it works out no offsets, and builds no dicts
            return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        return list(
            self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
        )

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
        return tokenizer, {
            alias_id: real_ids[token.content] for alias_id, token in tokenizer.get_added_tokens_decoder().items()
        }


def _wrapping(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before and after a text."""
    bare, wrapped = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    start = wrapped.index(bare[0])
    return wrapped[:start], wrapped[start + len(bare) :]


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest first, and nothing if there are none. It is one group, so that `split` keeps them."""
    alternatives = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    return re.compile(f"({alternatives or '(?!)'})")


def replacers(mapping: dict[str, str]) -> tuple[Callable[[str], str], Callable[[str], str]]:
    """Functions that apply the mapping to a text, and undo it."""

    def replacer(table: dict[str, str]) -> Callable[[str], str]:
        pattern = any_of(table)
        return lambda text: pattern.sub(lambda match: table[match[0]], text)

    return replacer(mapping), replacer({new: old for old, new in mapping.items()})


class OptionEncoder:
    """Tokenises the texts that are scored after a prompt.

    A token may span the join, as " yes" does after "Answer: ". So each text is tokenised together with
    the prompt's end, and the prompt gives up the tokens that any of them changes.
    """

    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder
        self._split_tail = lru_cache(64)(self._split)

    def encode(self, marked: str, tokens: Sequence[int], texts: tuple[str, ...]) -> tuple[Sequence[int], Options]:
        """The prompt's tokens that stand, and what follows them for each text."""
        # No token spans a control token, so the last one is the best place to start.
        last_control = marked.rfind(ALIAS_START, -3 * TAIL_CHARACTERS)
        head, kept, options = self._split_tail(
            marked[last_control if last_control >= 0 else -TAIL_CHARACTERS :], texts, False
        )
        if kept and list(tokens[kept - len(head) - 1 :]) == head[kept - 1 :]:
            return tokens[: len(tokens) - len(head) + kept], options
        head, kept, options = self._split(marked, texts, True)
        if not kept:
            raise BadRowError("the prompt is so short that a choice's first token takes all of it")
        return head[:kept], options

    def alone(self, texts: tuple[str, ...]) -> Options:
        """After a prompt whose text is not known."""
        return self._split_tail("", texts, False)[2]

    def _split(self, marked: str, texts: tuple[str, ...], is_whole: bool) -> tuple[list[int], int, Options]:
        encoded = self._encoder.encode([marked + text for text in ("", *texts)], start=is_whole, end=False)
        if errors := [tokens for tokens in encoded if isinstance(tokens, BadRowError)]:
            raise errors[0]
        head, *wholes = (list(tokens) for tokens in encoded if not isinstance(tokens, BadRowError))
        kept = min(common_prefix_length(head, whole) for whole in wholes)
        return head, kept, tuple(tuple(whole[kept:]) for whole in wholes)
