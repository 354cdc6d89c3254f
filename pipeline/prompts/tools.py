"""The tools that a row's prompt offers: its own, or the job's."""

import json
import re
from datetime import datetime
from typing import Any

import pyarrow as pa
from transformers import PreTrainedTokenizerBase

from pipeline.errors import BadRowError, JobError, missing_column
from pipeline.prompts.chat import ChatTemplate
from pipeline.prompts.columns import is_text
from pipeline.prompts.messages import without_nulls
from pipeline.prompts.prompt import ROW_TOOLS, Tool
from pipeline.prompts.side_files import SideFiles
from pipeline.sources.json_values import is_json
from pipeline.spec.prompt import PromptSpec

DEFAULT_COLUMN = "tools"


class RowTools:
    def __init__(
        self, spec: PromptSpec, schema: pa.Schema, tokenizer: PreTrainedTokenizerBase, files: SideFiles | None = None
    ) -> None:
        assert not isinstance(spec.tools, str), "the file has been inlined"
        try:
            self.of_job = clean_tools(spec.tools)
        except BadRowError as error:
            raise JobError(f"prompt.tools: {error}") from None
        self.column = spec.tools_column or None
        if self.column and self.column not in schema.names:
            raise missing_column("prompt.tools_column", self.column, schema.names)
        self._is_guessed = spec.tools_column is None and _may_hold_tools(schema) and not _shows_tools_itself(spec)
        self.is_left_out = False  # whether the input's tools go unused
        if self.is_given or self._is_guessed:
            has_chat = spec.chat is not False and bool(spec.chat_template or tokenizer.chat_template)
            if has_chat and ChatTemplate(spec, tokenizer, datetime.now(), files or SideFiles(spec)).takes_tools:
                self.column = DEFAULT_COLUMN if self._is_guessed else self.column
            elif self.is_given:
                raise JobError(
                    f"prompt.{'tools' if self.of_job else 'tools_column'} needs a chat template that shows tools; "
                    "use a model that was trained to call them, or give prompt.chat_template"
                )
            else:
                self.is_left_out = True

    @property
    def is_given(self) -> bool:
        return bool(self.of_job or self.column)

    def of(self, row: dict[str, Any]) -> list[Tool]:
        """Raises `BadRowError`."""
        if (given := row.get(ROW_TOOLS)) is not None:
            return clean_tools(given)
        value = row[self.column] if self.column else None
        if value is None or value == "" or (self._is_guessed and _is_prose(value)):
            return self.of_job
        try:
            return clean_tools(without_nulls(value))
        except BadRowError as error:
            advice = "; to leave the column out, set prompt.tools_column to false" if self._is_guessed else ""
            raise BadRowError(f"'{self.column}': {error}{advice}") from None


def clean_tools(value: Any) -> list[Tool]:
    """From a list of definitions, where the list or each of them may be JSON text."""
    tools = _parsed(value)
    if tools is None:
        return []
    if not isinstance(tools, list):
        raise BadRowError("expected a list of tools")
    tools = list(map(_parsed, tools))
    for number, tool in enumerate(tools, 1):
        function = function_of(tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRowError(f"tool {number} is not a function with a 'name'")
        if isinstance(function.get("parameters"), str):  # the usual way to keep a schema whole in parquet
            function = function | {"parameters": _parsed(function["parameters"])}
            tools[number - 1] = tool | {"function": function} if "function" in tool else function
    return tools


def function_of(tool: Tool) -> Any:
    """Its name, description and parameters, which OpenAI's layout wraps."""
    return tool.get("function", tool)


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRowError("the tools are not valid JSON") from None


def _may_hold_tools(schema: pa.Schema) -> bool:
    if DEFAULT_COLUMN not in schema.names:
        return False
    kind = schema.field(DEFAULT_COLUMN).type
    kind = getattr(kind, "value_type", kind)
    return is_text(kind) or is_json(kind) or pa.types.is_struct(kind)


def _shows_tools_itself(spec: PromptSpec) -> bool:
    is_printed = re.search(rf"\{{[{{%][^}}]*\b{DEFAULT_COLUMN}\b", f"{spec.template} {spec.system}")
    return bool(is_printed) or spec.column == DEFAULT_COLUMN or DEFAULT_COLUMN in spec.template_args


def _is_prose(value: Any) -> bool:
    """A column named `tools` may also hold "hammer, saw"."""
    if isinstance(value, list):
        return bool(value) and all(map(_is_prose, value))
    return isinstance(value, str) and "{" not in value and value.strip() != "[]"
