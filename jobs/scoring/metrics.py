"""Metrics that compare a prediction with its references. Each takes the best reference."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import regex

from jobs.scoring.checkers import Checker
from jobs.scoring.maths import is_same_number, math_verifier
from jobs.scoring.statistics import Numbers, ratio
from pipeline.errors import JobError, require_extra

WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{N}\p{M}]*")  # vowel signs and accents belong to their word
UNSPACED_CHARACTER = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]\p{M}*"
)
PUNCTUATION = regex.compile(r"[\p{P}--\p{ASCII}]", regex.VERSION1)
AT_SPACES = ("13a", "none")

Split = Callable[[str], str]  # puts spaces between the words
WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
ROUGES = {"rouge": "rougeL", "rouge1": "rouge1", "rouge2": "rouge2", "rougeL": "rougeL"}
Compare = Callable[[str, list[str]], float]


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


@dataclass(frozen=True)
class Metric:
    score: Compare  # of one row
    # A metric that is not a mean of rows' scores has counts to sum, and a way to combine the sums.
    counts: Callable[[str, list[str]], Sequence[float]] | None = None
    combine: Callable[[Numbers], float] = ratio
    is_match: bool = False  # 1 is right, and 0 wrong
    version: str = ""
    checker: Checker | None = None  # of a user's own metric


EXACT_MATCH = Metric(lambda prediction, references: float(prediction in references), is_match=True)


def built_in(name: str, tokenizer: str = "auto") -> Metric | None:
    if name == "exact_match":
        return EXACT_MATCH
    if name == "numeric_match":
        return Metric(partial(_best, is_same_number), is_match=True)
    if name == "math_equal":
        return Metric(partial(_best, math_verifier()), is_match=True)
    if name == "chrf":
        return _chrf()
    if name == "bleu":
        return _bleu(tokenizer)
    if name == "token_f1":
        return _on_words(Metric(partial(_best, _token_f1)), tokenizer)
    if name in ROUGES:
        return _on_words(_rouge(ROUGES[name]), tokenizer)
    return _on_words(_word_error_rate(), tokenizer) if name == "wer" else None


BUILT_IN = ("exact_match", "numeric_match", "math_equal", "token_f1", "bleu", "chrf", *ROUGES, "wer")


def users_metric(path: str) -> Metric:
    checker = Checker(path)
    return Metric(checker.score, is_match=True, version=checker.version, checker=checker)


def _best(compare: Callable[[str, str], float], prediction: str, references: list[str]) -> float:
    return float(max(compare(prediction, reference) for reference in references))


def _token_f1(prediction: str, reference: str) -> float:
    """As SQuAD defines it."""
    ours, theirs = (
        Counter(word for word in text.lower().translate(WITHOUT_PUNCTUATION).split() if word not in ("a", "an", "the"))
        for text in (prediction, reference)
    )
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total()) if ours and theirs else float(ours == theirs)


def _on_words(metric: Metric, tokenizer: str) -> Metric:
    splitter_for(tokenizer, [])  # a tokenizer that is not installed fails before the job

    def after_splitting(function: Callable[[str, list[str]], Any], prediction: str, references: list[str]) -> Any:
        split = splitter_for(tokenizer, references)
        return function(split(prediction), list(map(split, references)))

    counts = partial(after_splitting, metric.counts) if metric.counts else None
    return replace(metric, score=partial(after_splitting, metric.score), counts=counts, version=tokenizer)


def _bleu(tokenizer: str) -> Metric:
    usual = _from_sacrebleu(bleu_with("13a" if tokenizer == "auto" else tokenizer))
    unspaced = _from_sacrebleu(bleu_with("zh"))

    def counts(prediction: str, references: list[str]) -> Sequence[float]:
        assert usual.counts
        assert unspaced.counts
        if tokenizer == "auto" and is_unspaced(references):  # `zh` alone would leave kana and Thai unsplit
            return unspaced.counts(by_character(prediction), list(map(by_character, references)))
        return usual.counts(prediction, references)

    return Metric(lambda *texts: usual.combine(np.array(counts(*texts))), counts, usual.combine, version=tokenizer)


def _chrf() -> Metric:
    require_extra("eval", "chrF scores", "sacrebleu")
    import sacrebleu

    return _from_sacrebleu(sacrebleu.CHRF())


def _from_sacrebleu(metric: Any) -> Metric:
    # sacrebleu's own significance tests use these two methods, but it does not export them.
    return Metric(
        lambda prediction, references: float(metric.sentence_score(prediction, references).score),
        lambda prediction, references: metric._extract_corpus_statistics([prediction], [[r] for r in references])[0],
        lambda sums: float(metric._compute_score_from_stats(sums.tolist()).score),
    )


def _rouge(kind: str) -> Metric:
    require_extra("eval", "ROUGE scores", "rouge_score")
    from rouge_score.rouge_scorer import RougeScorer

    class AnyScript:
        """The library's own tokenizer drops every letter that is not ASCII."""

        @staticmethod
        def tokenize(text: str) -> list[str]:
            return list(WORD.findall(text.lower()))

    scorer = RougeScorer([kind], tokenizer=AnyScript)
    return Metric(lambda prediction, references: float(scorer.score_multi(references, prediction)[kind].fmeasure))


def _word_error_rate() -> Metric:
    require_extra("eval", "word error rates", "jiwer")
    import jiwer

    def against(prediction: str, reference: str) -> tuple[int, int]:
        ours, theirs = (WORD.findall(re.sub("['\u2019]", "", text.lower())) for text in (prediction, reference))
        if not ours or not theirs:
            return len(ours) + len(theirs), len(theirs)
        found = jiwer.process_words(" ".join(theirs), " ".join(ours))
        return found.substitutions + found.deletions + found.insertions, len(theirs)

    def counts(prediction: str, references: list[str]) -> tuple[int, int]:
        return min((against(prediction, reference) for reference in references), key=_rate)

    return Metric(lambda prediction, references: _rate(counts(prediction, references)), counts)


def _rate(counts: tuple[int, int]) -> float:
    return counts[0] / max(counts[1], 1)
