"""What the sections of a job have in common."""

import os
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from pipeline.errors import JobError

# Where a larger value only means "no limit", it must still fit the engine's 64-bit sums.
MAX_COUNT = 10**18

Auto = Literal["auto"]
Count = Annotated[int, Field(ge=1, le=MAX_COUNT)]
Text = Annotated[str, Field(min_length=1)]
AsPath = BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)
Location = Annotated[Text, AsPath]


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Names = Annotated[Annotated[list[Text], Field(min_length=1)] | None, BeforeValidator(as_list)]


class Section(BaseModel):
    """The docstring under a key is its entry in the manual and in the JSON Schema. `make docs` writes both."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


def refuse_keys(name: str, section: Section, what: str, *keys: str) -> None:
    """A key that is given is never ignored."""
    for key in keys:
        if getattr(section, key) != type(section).model_fields[key].default:
            raise JobError(f"{name}.{key} does not apply to {what}; remove it")
