"""Finds the token that completes a text, such as a stop string, while looking at few of them."""

from collections.abc import Callable, Iterable

import numpy as np

from cachelib.arrays import Bools, Ints

# Characters at the start of a decoded tail that may differ from the whole text's: the remains of a split character.
UNRELIABLE_CHARACTERS = 4


class Endings:
    """A table by token, for all requests together, leaves few picks that `is_in_tail` has to look at."""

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
