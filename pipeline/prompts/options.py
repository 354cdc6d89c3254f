"""Tokenises texts as continuations of a prompt.

A token may span the join, as " yes" does after "Answer: ". So each text is tokenised together with
the prompt's end, and the prompt gives up the tokens that any of them changes.
"""

from collections.abc import Sequence
from functools import lru_cache

from cachelib.prefix import common_prefix_length
from pipeline.errors import BadRowError
from pipeline.prompts.encoder import ALIAS_START, PromptEncoder
from workers.protocol.requests import Options

TAIL_CHARACTERS = 32


class OptionEncoder:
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
