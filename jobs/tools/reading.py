"""Finds the calls in an answer, and says whether they are good ones."""

import json
import re
from collections.abc import Collection
from functools import cached_property, lru_cache, partial
from typing import Any

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from jobs.structured.constraint import Constraint, constraint_for
from jobs.tools.formats import Call, CallFormat, HarmonyFormat, Reply, Signatures
from jobs.tools.learning import learn_format
from pipeline.errors import BadRowError, JobError, first_line
from pipeline.prompts.chat.format import ChatFormat
from pipeline.prompts.tokens import any_of
from workers.protocol.requests import Decoding, Grammar, Sample, Tools

NO_PARAMETERS: dict[str, Any] = {"properties": {}, "additionalProperties": False}
CALL_CUT_OFF = "the answer was cut off before its tool calls were complete; raise decoding.max_new_tokens"


class ResponseTemplateReader:
    def __init__(self, template: dict[str, Any]) -> None:
        self._template = load_response_template(template)
        self._calls = self._template.fields["tool_calls"]

    def read(self, text: str, tools: Signatures, max_calls: int | None) -> Reply:
        """`text` includes its end token, which may be what closes a call. Raises `ValueError`."""
        self._check_is_closed(text)
        functions = [{"name": name, "parameters": parameters} for name, parameters in tools.items()]
        try:
            message = parse_response(text, self._template, prefix="", tools=list(functions))
            calls = [Call(call["name"], call.get("arguments", {})) for call in _functions(message.get("tool_calls"))]
        except (KeyError, TypeError) as error:
            raise ValueError(f"it has no name, or no arguments ({error})") from None
        return Reply(str(message.get("content") or ""), calls[:max_calls])

    def _check_is_closed(self, text: str) -> None:
        """transformers closes an open call at the end of the text, with whatever arguments it has so far."""
        opening, closing = self._calls.open_re, self._calls.close_re
        begun = list(opening.finditer(text)) if opening and closing else []
        if begun and not closing.search(text, begun[-1].end()):
            raise ValueError("it is not closed")


def _functions(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, list):
        return [function for item in value for function in _functions(item)]
    if value is not None and not isinstance(value, dict):
        raise ValueError("it is not an object")
    return [] if value is None else [value.get("function", value)]


class Toolbox:
    def __init__(self, definitions: str) -> None:
        """From a JSON list of functions. Raises `BadRowError`."""
        self.signatures: Signatures = {}
        self.strict_names: list[str] = []
        for function in json.loads(definitions):
            name, parameters = function["name"], function.get("parameters") or NO_PARAMETERS
            if not isinstance(parameters, dict):
                raise BadRowError(f"the parameters of the tool '{name}' should be a JSON schema")
            self.signatures[name] = {"type": "object", **parameters}
            if function.get("strict"):
                self.strict_names.append(name)

    def constraint(self, name: str) -> Constraint:
        """Raises `BadRowError` if the tool's schema is not valid, or cannot be enforced."""
        try:
            schema = Grammar("json", json.dumps(self.signatures[name]))
            return constraint_for(schema, f"the parameters of the tool '{name}'")
        except JobError as error:
            raise BadRowError(str(error)) from None

    def checked(self, call: Call, is_enforced: bool) -> dict[str, str]:
        """As the output has it. Raises `ValueError` if it is malformed, and `BadRowError` if it is not allowed."""
        name, arguments = call
        if isinstance(arguments, str):  # as OpenAI's API has them, which some models have learnt
            arguments = json.loads(arguments)
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise ValueError("its name is not text, or its arguments are not an object")
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        text.encode()  # half of a surrogate pair cannot be stored
        if name not in self.signatures:
            raise BadRowError(f"the model called {name!r}, which is not among the tools it may call", "invalid_output")
        if (is_enforced or name in self.strict_names) and (fault := self.constraint(name).schema_fault(text)):
            raise BadRowError(f"in the call of '{name}', {fault}", "invalid_output")
        return {"name": name, "arguments": text}


toolbox_for = lru_cache(1024)(Toolbox)


class CallReader:
    """Looks at the checkpoint only once a row has tools."""

    def __init__(self, chat: ChatFormat, end_tokens: Collection[int]) -> None:
        self._chat, self._spec, self._tokenizer, self._end_tokens = chat, chat.spec, chat.tokenizer, end_tokens

    @property
    def can_read(self) -> bool:
        return bool(self.format or self._response_template)

    def read(self, sample: Sample, decoding: Decoding) -> tuple[str, list[dict[str, str]] | None]:
        """The text outside the calls, and the calls if they can be known. Raises `BadRowError` for a bad one."""
        tools = decoding.tools
        assert tools
        if tools.answer_grammar and not tools.may_call:
            return sample.text, []
        if not self.can_read:
            return sample.text, None
        toolbox, is_cut_off = toolbox_for(tools.definitions), sample.finish_reason == "length"
        try:
            reply = self._reply(sample, decoding, tools)
            calls = [toolbox.checked(call, is_enforced=bool(decoding.grammar)) for call in reply.calls]
        except (ValueError, RecursionError) as error:
            message = CALL_CUT_OFF if is_cut_off else f"a tool call is malformed: {first_line(error)}"
            raise BadRowError(message, "invalid_output") from None
        if is_cut_off and (calls or tools.must_call) and len(calls) != tools.max_calls:
            raise BadRowError(CALL_CUT_OFF, "invalid_output")
        if tools.must_call and not calls:
            raise BadRowError("the answer ended before its tool call", "invalid_output")
        if calls and not tools.may_call:
            raise BadRowError("the model called a tool, though tool_choice is none", "invalid_output")
        if calls:
            return self._plain(reply.text, decoding).strip(), calls
        has_headers = isinstance(self.format, HarmonyFormat)
        return self._plain(reply.text, decoding) if has_headers else sample.text, calls

    def _reply(self, sample: Sample, decoding: Decoding, tools: Tools) -> Reply:
        tokens = list(sample.tokens[sample.answer_start :]) if sample.answer_start is not None else []
        end = [tokens.pop()] if tokens and tokens[-1] in decoding.format.end_tokens else []
        text = self._decode(tokens)[sample.num_skipped_characters :]
        text = text[: min((text.index(stop) for stop in decoding.stop if stop in text), default=None)]
        prefix = self._spec.answer_prefix or ""
        if self.format and self.format.marker in prefix and not decoding.grammar:  # the job has begun the call
            text = prefix + text
        signatures = toolbox_for(tools.definitions).signatures
        # What our grammar has written, our format reads. It also sees calls too broken for a template to notice.
        if self._response_template and not (decoding.grammar and self.format):
            reply = self._response_template.read(text + self._decode(end), signatures, tools.max_calls)
            if reply.calls or not self.format:
                return reply
        assert self.format
        return self.format.read(text, signatures, tools.max_calls)

    @cached_property
    def format(self) -> CallFormat | HarmonyFormat | None:
        render = partial(self._chat.template.render, template_args={"add_generation_prompt": False})
        end_markers = [marker for token in self._end_tokens if (marker := self._decode([token]))]
        return learn_format(render, end_markers)

    @cached_property
    def _response_template(self) -> ResponseTemplateReader | None:
        """It describes the checkpoint's own chat template, and not the job's."""
        template = getattr(self._tokenizer, "response_template", None)
        if self._spec.chat_template or not template or "tool_calls" not in template.get("fields", ()):
            return None
        try:
            return ResponseTemplateReader(template)
        except ValueError as error:
            raise JobError(f"the tokenizer's response_template is not valid: {first_line(error)}") from None

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        return any_of(token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special)

    def _plain(self, text: str, decoding: Decoding) -> str:
        return text if decoding.keep_special_tokens else self._special_tokens.sub("", text)

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False))
