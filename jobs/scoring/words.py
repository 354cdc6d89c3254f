"""Where words end, for the metrics that count them. Some scripts put no space there."""

from collections.abc import Callable
from functools import cache
from typing import Any

import regex

from pipeline.errors import JobError, require_extra

WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{N}\p{M}]*")  # vowel signs and accents belong to their word
UNSPACED_CHARACTER = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]\p{M}*"
)
PUNCTUATION = regex.compile(r"[\p{P}--\p{ASCII}]", regex.VERSION1)
AT_SPACES = ("13a", "none")

Split = Callable[[str], str]  # puts spaces between the words


def is_unspaced(references: list[str]) -> bool:
    return any(not text.isascii() and UNSPACED_CHARACTER.search(text) for text in references)


def by_character(text: str) -> str:
    return str(UNSPACED_CHARACTER.sub(r" \g<0> ", text))


def splitter_for(tokenizer: str, references: list[str]) -> Split:
    """For the metrics that ignore punctuation. The references decide, so that all answers to a row are split alike."""
    if tokenizer in AT_SPACES or (tokenizer == "auto" and not is_unspaced(references)):
        return str
    split = by_character if tokenizer == "auto" else bleu_with(tokenizer).tokenizer
    return lambda text: split(PUNCTUATION.sub(" ", text.replace("\u2019", "'")))


@cache
def bleu_with(tokenizer: str) -> Any:
    require_extra("eval", "BLEU and eval.tokenizer", "sacrebleu")
    import sacrebleu

    try:
        # Without `effective_order`, equal texts of under four words would score 0.
        return sacrebleu.BLEU(tokenize=tokenizer, effective_order=True)
    except RuntimeError:
        raise JobError(
            f"eval.tokenizer: {tokenizer} needs MeCab; run `pip install 'sacrebleu[{tokenizer[:2]}]'`"
        ) from None
