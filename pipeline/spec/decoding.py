"""The keys that say how tokens are chosen."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Field, JsonValue, model_validator

from pipeline.spec.section import MAX_COUNT, Auto, Count, Location, Section, Text, as_list
from workers.protocol.requests import MAX_TOP_LOGPROBS

# Logits are multiplied or divided by these in float32.
MIN_FACTOR, MAX_FACTOR = 1e-30, 1e30
# What a job that scores choices takes for the reasoning before them, if it has any.
REASONING_KEYS = (
    *("temperature", "top_p", "top_k", "min_p", "seed"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


def _schema_of_a_model(value: Any) -> Any:
    return value.model_json_schema() if isinstance(value, type) and issubclass(value, BaseModel) else value


class DecodingSpec(Section):
    max_new_tokens: Count = 256
    """The most tokens to generate, reasoning included. An answer also ends where the model's context does."""
    min_new_tokens: Annotated[int, Field(ge=0)] = 0
    """End tokens are ruled out until the answer has this many tokens."""
    temperature: Annotated[float, Field(ge=0, le=MAX_FACTOR)] = 0
    """The sampling temperature. 0 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    """Samples only from the likeliest tokens that together have this probability."""
    top_k: Count | None = None
    """Samples only from this many of the likeliest tokens."""
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    """Drops tokens that have less than this fraction of the likeliest token's probability."""
    repetition_penalty: Annotated[float, Field(ge=0.001, le=MAX_FACTOR)] = 1
    """As in transformers, over the prompt and the answer."""
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    """As in OpenAI's API, over the answer alone. It does not work with beams."""
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    """As in OpenAI's API, over the answer alone. It does not work with beams."""
    no_repeat_ngram_size: Annotated[int, Field(ge=0, le=1000)] = 0
    """As in transformers, over the prompt and the answer."""
    seed: int = 0
    """The seed for [sampling](job-file.md#sampling)."""
    n: Annotated[int, Field(ge=1, le=100_000)] = 1
    """How many samples, or best beams, to keep for each row. The prompt is computed once."""
    stop: Annotated[list[Text], Field(max_length=10_000), BeforeValidator(as_list)] = []
    """Strings that end the answer, and are cut from its text. A special token works too."""
    num_beams: Annotated[int, Field(ge=1, le=1024)] = 1
    """Above 1, runs transformers' beam search with `early_stopping=False`. Beams do not sample."""
    length_penalty: Annotated[float, Field(ge=-20, le=20)] = 1
    """A finished beam's score is its log-probability, divided by its length to this power."""
    logprobs: bool = False
    """Stores each generated token's log-probability under the model itself, before penalties, temperature and
    filters."""
    json_schema: Annotated[dict[str, JsonValue] | Location | None, BeforeValidator(_schema_of_a_model)] = None
    """A JSON schema that [every answer follows](labelling.md#structured-output), or the path of one. From Python, it
    may be a pydantic model."""
    regex: Text | None = None
    """A regular expression that [every answer follows](labelling.md#structured-output)."""
    tool_choice: Text = "auto"
    """Whether the model must [call a tool](tools.md): `auto`, `none`, `required` or a tool's name."""
    parallel_tool_calls: bool = True
    """Whether one answer may have several tool calls."""
    max_thinking_tokens: Annotated[int, Field(ge=0, le=MAX_COUNT)] | None = None
    """The [thinking budget](reasoning.md#the-thinking-budget): the reasoning is closed for the model at this length."""
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    """Also stores the log-probabilities of this many likeliest tokens at each position. It does not work with beams."""
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}
    """Token ids, each with a number from -100 to 100 that is added to its logit."""
    keep_special_tokens: bool = False
    """Keeps special tokens in `generated_text`."""
    leading_space: Auto | bool = "auto"
    """Whether an answer [keeps the space that it begins with](prompts.md#the-start-of-the-answer)."""

    @property
    def keys_for_choices(self) -> tuple[str, ...]:
        """Those that apply to a job that scores choices."""
        return ("max_thinking_tokens", *(REASONING_KEYS if self.max_thinking_tokens else ()))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(f"min_new_tokens ({self.min_new_tokens}) exceeds max_new_tokens ({self.max_new_tokens})")
        if 0 < self.temperature < MIN_FACTOR:
            raise ValueError(f"temperature should be 0, which is greedy, or at least {MIN_FACTOR}")
        if self.num_beams > 1 and self.temperature > 0:
            raise ValueError("beam search does not sample; remove num_beams or temperature")
        if self.num_beams > 1 and (self.presence_penalty or self.frequency_penalty):
            raise ValueError("beam search takes repetition_penalty, not presence_penalty or frequency_penalty")
        if self.num_beams > 1 and (self.max_thinking_tokens or self.top_logprobs):
            key = "max_thinking_tokens" if self.max_thinking_tokens else "top_logprobs"
            raise ValueError(f"{key} does not go with num_beams; remove one")
        if self.json_schema is not None and self.regex:
            raise ValueError("give json_schema or regex, not both")
        clashes = [key for key in ("min_new_tokens", "no_repeat_ngram_size") if getattr(self, key)]
        if (self.json_schema is not None or self.regex) and (clashes or self.num_beams > 1):
            raise ValueError(f"{next(iter(clashes), 'num_beams')} does not go with json_schema or regex; remove it")
        if 1 < self.num_beams < self.n:
            raise ValueError(f"n ({self.n}) is the number of best beams to keep, so it cannot exceed num_beams")
        return self
