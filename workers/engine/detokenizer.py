"""Turns generated tokens into text, and finds the token that completes a text such as a stop string."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import numpy as np
from transformers import PreTrainedTokenizerBase

from cachelib.arrays import Bools, Ints

# Characters at the start of a decoded tail that may differ from the whole text's: the remains of a split character.
UNRELIABLE_CHARACTERS = 4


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
        """Leaves out special tokens, except those that occur in a text in `naming`.

        With `continues`, the tokens follow other text, so a leading space is kept.
        """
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


class Endings:
    """Watches for texts such as stop strings. A table by token rules out most picks without decoding them."""

    def __init__(self, vocabulary_size: int) -> None:
        self._last_characters: set[str] = set()  # of all watched texts
        self._may_end = np.ones(vocabulary_size, np.bool_)  # cleared as tokens are seen not to

    def watch(self, texts: Iterable[str]) -> None:
        if new_characters := {text[-1] for text in texts} - self._last_characters:
            self._last_characters |= new_characters
            self._may_end[:] = True

    def may_end(self, tokens: Ints) -> Bools:
        """False where the token is sure to complete no watched text."""
        return self._may_end[tokens]

    def is_in_tail(self, texts: tuple[str, ...], tokens: Ints, decode: Callable[[list[int]], str]) -> bool:
        """Looks only at the tail that a text ending in the newest token could span."""
        token = tokens.item(-1)
        if not self._may_end[token]:
            return False
        newest = decode([token])
        # Alone, a token may lose a leading space, or show only part of a character.
        if newest and "\ufffd" not in newest and self._last_characters.isdisjoint(f" {newest}"):
            self._may_end[token] = False
            return False
        count = needed = max(map(len, texts)) + len(newest) + UNRELIABLE_CHARACTERS
        while True:
            tail = decode(tokens[-count:].tolist())
            if len(tail) >= needed or count >= len(tokens):
                return any(text in tail for text in texts)
            count *= 2
