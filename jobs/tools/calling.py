"""What a row's tools, and the choice among them, ask of decoding."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal, Self

import pyarrow as pa

from jobs.structured.constraint import Notices
from jobs.tools.formats import CallFormat, HarmonyFormat
from jobs.tools.grammar import LarkWriter
from jobs.tools.reading import CallReader, toolbox_for
from pipeline.errors import BadRowError, JobError, suggestion
from pipeline.models import Models
from pipeline.prompts.chat.format import ChatFormat
from pipeline.prompts.content import RowTools, function_of
from pipeline.prompts.prompt import Tool
from pipeline.spec.decoding import DecodingSpec
from pipeline.spec.job import Job
from pipeline.spec.section import refuse_keys
from workers.protocol.requests import Decoding, Grammar, Tools

TOOL_CALLS = pa.list_(pa.struct({"name": pa.string(), "arguments": pa.string()}))
UNKNOWN_FORMAT = "the chat template does not show how this model writes a tool call, in a way that shardgen can follow"


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] = ()  # the only tools that may be called; if empty, all may
    is_parallel: bool = True

    @classmethod
    def of(cls, spec: DecodingSpec) -> Self:
        match spec.tool_choice:
            case "auto" | "none" | "required" as mode:
                return cls(mode, is_parallel=spec.parallel_tool_calls)
        return cls("required", (spec.tool_choice,), is_parallel=False)


class ToolCalling:
    def __init__(self, job: Job, models: Models, chat: ChatFormat, end_tokens: Collection[int]) -> None:
        self._job, self._models, self._tokenizer = job, models, models.tokenizer
        self._chat, self._end_tokens = chat, end_tokens
        self.reader = CallReader(chat, end_tokens)
        self._notices = Notices()
        # Rows with the same tools share one `Decoding`, by which the driver finds equal requests.
        self._decoding_for = lru_cache(1024)(self._make_decoding)

    def has_tools(self, schema: pa.Schema | None, decoding: Decoding) -> bool:
        """Whether the job or its input gives any. Raises `JobError` for a choice that no row could keep."""
        prompt, choice = self._job.prompt, ToolChoice.of(self._job.decoding)
        if not schema:  # an empty file, or lines that bring their own
            return bool(prompt.tools or prompt.tools_column)
        given = RowTools(prompt, schema, self._chat)
        if not given.is_given:
            refuse_keys("decoding", self._job.decoding, "a job without tools", "tool_choice", "parallel_tool_calls")
            return False
        if choice.mode == "required" and decoding.grammar:
            raise JobError("decoding.tool_choice leaves no answer for json_schema or regex to guide; remove one")
        try:
            any_tool = {"name": self._job.decoding.tool_choice}
            self.decoding(decoding, [any_tool] if given.column else given.of({}), choice)
        except BadRowError as error:
            raise JobError(str(error)) from None
        return True

    def decoding(self, decoding: Decoding, tools: Sequence[Tool], choice: ToolChoice) -> Decoding:
        """For a row with these tools. Raises `BadRowError`."""
        if tools:
            return self._decoding_for(decoding, json.dumps(list(map(function_of, tools)), default=str), choice)
        if choice.mode == "required":
            raise BadRowError("tool_choice asks for a call, but the row has no tools")
        return decoding

    def _make_decoding(self, decoding: Decoding, definitions: str, choice: ToolChoice) -> Decoding:
        if choice.names:
            functions = {function["name"]: function for function in json.loads(definitions)}
            if unknown := [name for name in choice.names if name not in functions]:
                hint = suggestion(unknown[0], [*functions, "auto", "none", "required"])
                raise BadRowError(f"tool_choice names '{unknown[0]}', which is not among the tools{hint}")
            definitions = json.dumps([functions[name] for name in choice.names])
        toolbox = toolbox_for(definitions)
        mode = choice.mode
        if mode == "auto" and decoding.grammar and not self.reader.format:
            self._notices.show([f"{UNKNOWN_FORMAT}. Answers follow their schema or regex, and cannot call a tool"])
            mode = "none"
        is_guided = mode == "required" or (mode == "auto" and decoding.grammar is not None)
        for name in toolbox.signatures if is_guided else toolbox.strict_names:
            self._notices.show(toolbox.constraint(name).notices)
        tools = Tools(
            definitions,
            may_call=mode != "none",
            max_calls=None if choice.is_parallel else 1,
            must_call=mode == "required",
            answer_grammar=decoding.grammar,
        )
        decoding = replace(decoding, tools=tools)
        if is_guided:
            return replace(decoding, grammar=self._grammar(decoding, tools))
        if decoding.grammar:
            return decoding
        if not tools.may_call:
            banned = (*decoding.format.banned_runs, self._tokens_of(self._known_format("tool_choice").marker))
            return replace(decoding, format=replace(decoding.format, banned_runs=banned))
        if not self.reader.can_read:
            if tools.max_calls:
                self._known_format("parallel_tool_calls")
            self._notices.show([f"{UNKNOWN_FORMAT}. tool_calls will be null, and calls stay in generated_text"])
        return decoding

    def _grammar(self, decoding: Decoding, tools: Tools) -> Grammar:
        call_format = self._known_format("tool_choice")
        if decoding.min_new_tokens or decoding.no_repeat_ngram_size or decoding.num_beams > 1:
            raise BadRowError("a required call does not go with min_new_tokens, no_repeat_ngram_size or num_beams")
        if self._models.kind != "decoder" or not hasattr(self._tokenizer, "backend_tokenizer") or not self._end_tokens:
            raise BadRowError("a required call needs a decoder-only model with a tokenizer.json and an end token")
        lark = LarkWriter(self._added_tokens)
        start = call_format.rule(toolbox_for(tools.definitions).signatures, tools.max_calls, lark)
        if decoding.grammar and not tools.must_call:
            start += f" | {lark.literal(call_format.answer_opening)} {lark.grammar(decoding.grammar)}"
        return Grammar("lark", lark.source(start))

    def _known_format(self, key: str) -> CallFormat | HarmonyFormat:
        if self.reader.format is None:
            raise BadRowError(f"{key} cannot be enforced: {UNKNOWN_FORMAT}")
        return self.reader.format

    @cached_property
    def _added_tokens(self) -> dict[str, int]:
        added = self._tokenizer.added_tokens_decoder.items()
        return {token.content: number for number, token in added if token.content.strip()}

    def _tokens_of(self, marker: str) -> tuple[int, ...]:
        if marker in self._added_tokens:  # some tokenizers would put a space before it
            return (self._added_tokens[marker],)
        return tuple(self._tokenizer.encode(marker, add_special_tokens=False))
