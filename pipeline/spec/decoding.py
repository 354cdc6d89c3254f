"""The keys that say how tokens are chosen."""

from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    JsonValue,
    model_validator,
)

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
    min_new_tokens: Annotated[int, Field(ge=0)] = 0
    temperature: Annotated[float, Field(ge=0, le=MAX_FACTOR)] = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    top_k: Count | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    repetition_penalty: Annotated[float, Field(ge=0.001, le=MAX_FACTOR)] = 1
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    no_repeat_ngram_size: Annotated[int, Field(ge=0, le=1000)] = 0
    seed: int = 0
    n: Annotated[int, Field(ge=1, le=100_000)] = 1
    stop: Annotated[list[Text], Field(max_length=10_000), BeforeValidator(as_list)] = []
    num_beams: Annotated[int, Field(ge=1, le=1024)] = 1
    length_penalty: Annotated[float, Field(ge=-20, le=20)] = 1
    logprobs: bool = False
    json_schema: Annotated[dict[str, JsonValue] | Location | None, BeforeValidator(_schema_of_a_model)] = None
    regex: Text | None = None
    tool_choice: Text = "auto"
    parallel_tool_calls: bool = True
    max_thinking_tokens: Annotated[int, Field(ge=0, le=MAX_COUNT)] | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}
    keep_special_tokens: bool = False
    leading_space: Auto | bool = "auto"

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
