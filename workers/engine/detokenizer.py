"""Turns generated tokens into text."""

from collections.abc import Sequence
from functools import lru_cache

from transformers import PreTrainedTokenizerBase


class Detokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self._special = {number: token.content for number, token in added.items() if token.special}
        self._special |= {number: str(tokenizer.convert_ids_to_tokens(number)) for number in tokenizer.all_special_ids}
        self._named_in = lru_cache(256)(self._find_named)
        # Many tokenizers drop the space that a text begins with, so a continuation is decoded after a word.
        self._word: list[int] = tokenizer.encode("a", add_special_tokens=False)
        self._word_lengths = {keep: len(self._decode(self._word, keep)) for keep in (False, True)}

    def __call__(
        self, tokens: list[int], *, continues: bool = False, keep_special: bool = False, naming: tuple[str, ...] = ()
    ) -> str:
        """Special tokens are left out, but for those that a text in `naming` holds. `continues`: text comes before."""
        if not keep_special and naming and (named := self._named_in(naming)):
            tokens = [token for token in tokens if token in named or token not in self._special]
            keep_special = True
        if not continues:
            return self._decode(tokens, keep_special)
        return self._decode(self._word + tokens, keep_special)[self._word_lengths[keep_special] :]

    def has_text(self, tokens: Sequence[int]) -> bool:
        return any(token not in self._special for token in tokens)

    def _decode(self, tokens: list[int], keep_special: bool) -> str:
        text = self._tokenizer.decode(tokens, skip_special_tokens=not keep_special, clean_up_tokenization_spaces=False)
        return str(text)

    def _find_named(self, texts: tuple[str, ...]) -> frozenset[int]:
        joined = "\0".join(texts)
        return frozenset(number for number, content in self._special.items() if content in joined)
