"""Finds the calls in an answer, and says whether they are good ones."""

import re
from collections.abc import Collection
from datetime import datetime
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from jobs.tools.formats import CallFormat, HarmonyFormat, Reply
from jobs.tools.learning import learn_format
from jobs.tools.markup import any_of
from jobs.tools.response_template import ResponseTemplateReader
from jobs.tools.toolbox import toolbox_for
from pipeline.errors import BadRowError, JobError, first_line
from pipeline.prompts.chat import ChatTemplate
from pipeline.prompts.side_files import SideFiles
from pipeline.spec.prompt import PromptSpec
from workers.protocol.requests import Decoding, Sample, Tools

CALL_CUT_OFF = "the answer was cut off before its tool calls were complete; raise decoding.max_new_tokens"


class CallReader:
    """Looks at the checkpoint only once a row has tools."""

    def __init__(self, spec: PromptSpec, tokenizer: PreTrainedTokenizerBase, end_tokens: Collection[int]) -> None:
        self._spec, self._tokenizer, self._end_tokens = spec, tokenizer, end_tokens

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
        chat = ChatTemplate(self._spec, self._tokenizer, datetime.now(), SideFiles(self._spec))
        arguments = {"add_generation_prompt": False}
        end_markers = [marker for token in self._end_tokens if (marker := self._decode([token]))]
        return learn_format(lambda messages, tools: chat.render(messages, tools, arguments), end_markers)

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
