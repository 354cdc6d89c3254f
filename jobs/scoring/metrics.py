"""Metrics that compare a prediction with its references. Each takes the best reference."""

import importlib
import inspect
import math
import os
import re
import string
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import xxhash

from jobs.scoring.statistics import Numbers, ratio
from pipeline.errors import JobError, first_line, require_extra

NUMBER = re.compile(
    r"(?:(?<![\w)])[-\u2212][$\u20ac\u00a3]?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
)
WORD = re.compile(r"[^\W_]+")
WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
ROUGES = {"rouge": "rougeL", "rouge1": "rouge1", "rouge2": "rouge2", "rougeL": "rougeL"}
Compare = Callable[[str, list[str]], float]


@dataclass(frozen=True)
class Metric:
    score: Compare  # of one row
    # A metric that is not a mean of rows' scores has counts to sum, and a way to combine the sums.
    counts: Callable[[str, list[str]], Sequence[float]] | None = None
    combine: Callable[[Numbers], float] = ratio
    is_match: bool = False  # 1 is right, and 0 wrong
    version: str = ""


def built_in(name: str) -> Metric | None:
    if name in ("exact_match", "numeric_match", "token_f1"):
        compare = {"exact_match": _is_equal, "numeric_match": _is_same_number, "token_f1": _token_f1}[name]
        return Metric(partial(_best, compare), is_match=name != "token_f1")
    if name in ("bleu", "chrf"):
        return _translation_metric(name)
    if name in ROUGES:
        return _rouge(ROUGES[name])
    return _word_error_rate() if name == "wer" else None


BUILT_IN = ("exact_match", "numeric_match", "token_f1", "bleu", "chrf", *ROUGES, "wer")


@cache
def users_function(path: str) -> Callable[..., Any]:
    module, _, name = path.rpartition(":" if ":" in path else ".")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        function = getattr(importlib.import_module(module), name)
        inspect.signature(function).bind("prediction", "reference")
    except Exception as error:  # importing runs the user's code
        raise JobError(
            f"eval.metrics: cannot use {path} ({type(error).__name__}: {first_line(error)}); "
            "name a function of (prediction, reference) as module:function"
        ) from None
    return function  # type: ignore[no-any-return]


def users_metric(path: str, *, to_run: bool) -> Metric:
    """Its stored scores can be read without the function."""

    def score(prediction: str, reference: str) -> float:
        try:
            if math.isfinite(value := float(users_function(path)(prediction, reference))):
                return value
            raise ValueError(f"it returned {value}")
        except Exception as error:
            raise JobError(
                f"eval.metrics: {path} failed on {prediction[:80]!r} ({type(error).__name__}: {first_line(error)}); "
                "mend it and run again, which generates nothing twice"
            ) from None

    source = getattr(inspect.getmodule(users_function(path)), "__file__", None) if to_run else None
    version = xxhash.xxh3_64_hexdigest(Path(source).read_bytes()) if source else ""
    return Metric(partial(_best, score), is_match=True, version=version)


def last_number(text: str) -> float | None:
    found = NUMBER.findall(text)
    return float(re.sub(r"[^-\d.]", "", found[-1].replace("\u2212", "-"))) if found else None


def _best(compare: Callable[[str, str], float], prediction: str, references: list[str]) -> float:
    return float(max(compare(prediction, reference) for reference in references))


def _is_equal(prediction: str, reference: str) -> float:
    return prediction == reference


def _is_same_number(prediction: str, reference: str) -> float:
    ours, theirs = last_number(prediction), last_number(reference)
    return ours is not None and theirs is not None and math.isclose(ours, theirs, rel_tol=1e-12)


def _token_f1(prediction: str, reference: str) -> float:
    """As SQuAD defines it."""
    ours, theirs = (
        Counter(word for word in text.lower().translate(WITHOUT_PUNCTUATION).split() if word not in ("a", "an", "the"))
        for text in (prediction, reference)
    )
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total()) if ours and theirs else float(ours == theirs)


def _translation_metric(name: str) -> Metric:
    require_extra("eval", "BLEU and chrF", "sacrebleu")
    import sacrebleu

    # sacrebleu's own significance tests use these two methods, but it does not export them.
    corpus: Any = sacrebleu.BLEU() if name == "bleu" else sacrebleu.CHRF()
    sentence: Any = sacrebleu.BLEU(effective_order=True) if name == "bleu" else corpus

    def counts(prediction: str, references: list[str]) -> Any:
        return corpus._extract_corpus_statistics([prediction], [[reference] for reference in references])[0]

    return Metric(
        lambda prediction, references: float(sentence.sentence_score(prediction, references).score),
        counts,
        lambda sums: float(corpus._compute_score_from_stats(sums.tolist()).score),
    )


def _rouge(kind: str) -> Metric:
    require_extra("eval", "ROUGE scores", "rouge_score")
    from rouge_score.rouge_scorer import RougeScorer

    class AnyScript:
        """The library's own tokenizer drops every letter that is not ASCII."""

        @staticmethod
        def tokenize(text: str) -> list[str]:
            return WORD.findall(text.lower())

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
