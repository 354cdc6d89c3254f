"""Which tokens a grammar allows next, from llguidance."""

from functools import lru_cache
from typing import Any

import llguidance
import llguidance.hf
from llguidance import LLMatcher

from cachelib.prefix import common_prefix_length
from workers.protocol.requests import Decoding, Grammar

# Enough for indented JSON, but no room to loop. What llguidance cannot enforce, the driver checks afterwards.
JSON_OPTIONS: Any = {"whitespace_flexible": True, "whitespace_pattern": r"[\x20\x0A]{1,24}", "lenient": True}


def compile_grammar(grammar: Grammar) -> str:
    if grammar.kind == "regex":
        return LLMatcher.grammar_from_regex(grammar.source)
    if grammar.kind == "json":
        return LLMatcher.grammar_from_json_schema(grammar.source, overrides=JSON_OPTIONS)
    return LLMatcher.grammar_from_lark(grammar.source)


class Guide:
    """Follows one sequence. It rolls back to the common prefix of each answer and the one it saw last."""

    def __init__(self, start: LLMatcher, end_tokens: frozenset[int]) -> None:
        self._start, self._end_tokens = start, end_tokens
        self._matcher = start.deep_copy()
        self._consumed: list[int] = []

    def allowed(self, answer: list[int]) -> bytes:
        """Returns a bit for each token. At a dead end only end tokens are allowed, and the driver reports it."""
        if answer and answer[-1] in self._end_tokens:  # the end of a draft; what follows is never used
            answer = answer[:-1]
        consumed = self._consumed
        same = len(consumed) if answer[: len(consumed)] == consumed else common_prefix_length(consumed, answer)
        if same < len(consumed) and not self._matcher.rollback(len(consumed) - same):
            self._matcher, same = self._start.deep_copy(), 0
        self._matcher.consume_tokens(answer[same:])
        self._consumed = answer
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            return sum(1 << token for token in self._end_tokens).to_bytes(len(mask), "little")
        return mask


class Guides:
    def __init__(self, tokenizer: Any, vocabulary_size: int) -> None:
        self._tokenizer, self._vocabulary_size = tokenizer, vocabulary_size
        self._start = lru_cache(64)(self._make_start)

    def for_sequence(self, decoding: Decoding) -> Guide | None:
        ends = decoding.format.end_tokens
        return Guide(self._start(decoding.grammar, ends), ends) if decoding.grammar else None

    def _make_start(self, grammar: Grammar, end_tokens: frozenset[int]) -> LLMatcher:
        vocabulary = _vocabulary(self._tokenizer, self._vocabulary_size, end_tokens)
        return LLMatcher(vocabulary, compile_grammar(grammar), log_level=0)


@lru_cache(4)  # it takes seconds, and a session's jobs share their tokenizer
def _vocabulary(tokenizer: Any, vocabulary_size: int, end_tokens: frozenset[int]) -> llguidance.LLTokenizer:
    return llguidance.hf.from_tokenizer(tokenizer, max(vocabulary_size, len(tokenizer)), sorted(end_tokens) or None)
