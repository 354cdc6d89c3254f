"""The keys of the tasks `label`, `eval` and `embed`."""

from collections import Counter
from typing import Annotated, Literal, Self

import regex
from pydantic import (
    BeforeValidator,
    Field,
    model_validator,
)

from pipeline.spec.section import Auto, Count, Location, Section, Text, as_list
from workers.protocol.requests import PoolingMode

MAX_CHOICES = 100_000
MAX_CALIBRATED_CHOICES = 1000
MAX_PATTERN_SECONDS = 2  # for one regular expression on one text
DEFAULT_REFERENCE = "answer"
WORD_METRICS = ("token_f1", "bleu", "rouge", "rouge1", "rouge2", "rougeL", "wer")
WordTokenizer = Literal["auto", "13a", "none", "intl", "zh", "char", "ja-mecab", "ko-mecab"]
Share = Annotated[float, Field(gt=0, lt=1)]
MetricNames = Annotated[Annotated[list[Text], Field(min_length=1)] | None, BeforeValidator(as_list)]


class LabelSpec(Section):
    choices: list[Text] | Location | None = None
    method: Literal["exact", "greedy"] = "exact"
    reference_column: Text | None = None
    multi: bool = False
    skip_unlikely: bool = False
    calibrate: Literal["none", "prior", "references"] = "none"
    prior: dict[Text, Share] | list[Share] | None = None
    target_precision: Share | None = None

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
    """`auto` is what the checkpoint's sentence-transformers files say."""

    pooling: Auto | PoolingMode | Literal["last"] = "auto"
    normalize: Auto | bool = "auto"
    dimensions: Count | None = None
    prompt_name: Text | None = None


class EvalSpec(Section):
    reference_column: Text | None = None
    prediction_column: Text | None = None
    choices_column: Text | None = None
    first_choice_index: Annotated[int, Field(ge=0, le=1)] | None = None
    choice_delimiter: str = " "
    group_column: Text | None = None
    extract: Text | None = None
    metrics: MetricNames = None
    window_tokens: Count | None = None
    tokenizer: WordTokenizer = "auto"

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
