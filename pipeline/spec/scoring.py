"""The keys of the tasks `label`, `eval` and `embed`."""

from collections import Counter
from typing import Annotated, Literal, Self

import regex
from pydantic import Field, model_validator

from pipeline.spec.section import Auto, Count, Location, Names, Section, Text
from workers.protocol.requests import PoolingMode

MAX_CHOICES = 100_000
MAX_CALIBRATED_CHOICES = 1000
MAX_PATTERN_SECONDS = 2  # for one regular expression on one text
DEFAULT_REFERENCE = "answer"
WORD_METRICS = ("token_f1", "bleu", "rouge", "rouge1", "rouge2", "rougeL", "wer")
WordTokenizer = Literal["auto", "13a", "none", "intl", "zh", "char", "ja-mecab", "ko-mecab"]
Share = Annotated[float, Field(gt=0, lt=1)]


class LabelSpec(Section):
    choices: list[Text] | Location | None = None
    """The labels, which `task: label` requires: a list, or a file that has a JSON list or one label on each line."""
    method: Literal["exact", "greedy"] = "exact"
    """[`exact`](labelling.md#exact-or-greedy) scores every choice. `greedy` is faster, and may pick another label."""
    reference_column: Text | None = None
    """The column of [known labels](labelling.md#known-labels), which the run is scored against."""
    multi: bool = False
    """Lets any number of the choices apply to a row, as [tags](labelling.md#tags)."""
    skip_unlikely: bool = False
    """[Skips the choices](labelling.md#exact-or-greedy) that hold almost no probability."""
    calibrate: Literal["none", "prior", "references"] = "none"
    """How to [remove the model's bias](calibration.md#removing-a-bias) towards some labels."""
    prior: dict[Text, Share] | list[Share] | None = None
    """Each label's expected share of the rows, for `calibrate: prior`. By default the shares are equal."""
    target_precision: Share | None = None
    """The precision that accepted labels must have. The other rows are [marked for
    review](calibration.md#which-rows-need-review)."""

    @property
    def is_fitted(self) -> bool:
        return self.calibrate != "none" or self.target_precision is not None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.method == "greedy" and (self.multi or self.skip_unlikely or self.calibrate != "none"):
            raise ValueError("multi, skip_unlikely and calibrate need method exact; remove method")
        if self.skip_unlikely and (self.multi or self.calibrate != "none"):
            raise ValueError("multi and calibrate need every label's probability; remove skip_unlikely")
        if self.prior is not None and self.calibrate != "prior":
            raise ValueError("prior applies only with calibrate: prior; set that, or remove it")
        if not self.reference_column and (self.calibrate == "references" or self.target_precision):
            key = "target_precision" if self.target_precision else "calibrate: references"
            raise ValueError(f"{key} needs a reference_column, with the right labels of some rows")
        if isinstance(choices := self.choices, list):
            if len(choices) < (1 if self.multi else 2):
                raise ValueError("give at least two choices")
            if len(choices) > MAX_CHOICES:
                raise ValueError(f"there are {len(choices):,} choices, over the limit of {MAX_CHOICES:,}")
            if len(set(choices)) < len(choices):
                raise ValueError(f"the choice {Counter(choices).most_common(1)[0][0]!r} is given twice")
        return self


class EmbedSpec(Section):
    pooling: Auto | PoolingMode | Literal["last"] = "auto"
    """How the tokens' states become one vector. A decoder without sentence-transformers files needs this key."""
    normalize: Auto | bool = "auto"
    """Whether each vector is scaled to length 1."""
    dimensions: Count | None = None
    """Keeps only this many leading dimensions, before normalizing. It suits models that were trained for that."""
    prompt_name: Text | None = None
    """One of the checkpoint's named prompts, such as `query`, to put before each text in place of its default
    prompt."""


class EvalSpec(Section):
    reference_column: Text | None = None
    """The column of right answers; `answer` by default. If a row has a list of them, the best match counts."""
    prediction_column: Text | None = None
    """A column of [existing predictions](eval.md#scoring-existing-predictions) to score, in place of running a
    model."""
    choices_column: Text | None = None
    """The column that lists each row's options, for [multiple choice](eval.md#multiple-choice). In a CSV file, write
    the list as JSON."""
    first_choice_index: Annotated[int, Field(ge=0, le=1)] | None = None
    """The index that references give the first option. By default it is 0, [with one
    exception](eval.md#multiple-choice)."""
    choice_delimiter: str = " "
    """The text between a plain prompt, or an `answer_prefix`, and each option."""
    group_column: Text | None = None
    """Also gives scores for each value of this column, which may have up to 1,000 values."""
    extract: Text | None = None
    """A regular expression that [finds the answer](eval.md#extracting-the-answer) in the output and in the
    reference."""
    metrics: Names = None
    """The [metrics](eval.md#metrics) to compute. The default is `exact_match`, or `accuracy` and `accuracy_norm` for
    multiple choice."""
    window_tokens: Count | None = None
    """The length of a window for [perplexity](eval.md#perplexity). By default it is the model's context, up to
    8,192."""
    tokenizer: WordTokenizer = "auto"
    """How BLEU, ROUGE, WER and `token_f1` split text into [words](eval.md#words)."""

    @property
    def is_perplexity(self) -> bool:
        return "perplexity" in (self.metrics or ())

    @model_validator(mode="after")
    def _check(self) -> Self:
        try:
            regex.compile(self.extract or "")
        except (regex.error, OverflowError, RecursionError) as error:
            raise ValueError(f"extract is not a regular expression: {error}") from None
        if self.tokenizer != "auto" and not any(name in WORD_METRICS for name in self.metrics or ()):
            raise ValueError(f"tokenizer applies only to the metrics {', '.join(WORD_METRICS)}; remove it")
        if self.first_choice_index is not None and not self.choices_column:
            raise ValueError("first_choice_index applies only with choices_column; remove it")
        if self.is_perplexity and self.metrics != ["perplexity"]:
            raise ValueError("perplexity scores the input's own text, so it needs a job of its own")
        return self
