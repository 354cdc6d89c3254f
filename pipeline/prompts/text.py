"""Prompts for models that read text: all of it goes to the decoder, or to the encoder."""

import re
import sys
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import pyarrow as pa

from pipeline.errors import BadRowError, JobError, missing_column, suggestion
from pipeline.models import Models
from pipeline.prompts.builder import Draft, PromptBuilder
from pipeline.prompts.chat.format import ChatFormat
from pipeline.prompts.columns import is_text
from pipeline.prompts.few_shot import FewShot
from pipeline.prompts.media.images import ImageReader
from pipeline.prompts.prompt import BuiltPrompt, Prompt, PromptNeeds
from pipeline.sources.values import is_json
from pipeline.spec.prompt import PromptSpec
from pipeline.spec.section import refuse_keys
from workers.protocol.requests import EncoderInput, Options, RowError

MAX_UNUSED_SHARE = 0.005  # of its budget of tokens, that a truncated text may leave
# M2M100, mBART, NLLB and Marian, in that order.
LANGUAGE_TOKEN = re.compile(r"__(\w+)__|([a-z]{2}_[A-Z]{2})|([a-z]{3}_[A-Z][a-z]{3})|>>([\w-]+)<<")
MAX_CHARACTERS_PER_TOKEN = 64
MIN_CHARACTERS_REFUSED = 1 << 20


def max_characters_for(num_tokens: int) -> int:
    """A text with more cannot fit that many tokens, so it is refused without being tokenised."""
    return max(num_tokens * MAX_CHARACTERS_PER_TOKEN, MIN_CHARACTERS_REFUSED)


def longest_that_fits(length: int, count_tokens: Callable[[int], int], budget: int) -> int | None:
    """A number of characters, given that `length` of them are too many. None if even one is."""
    low, high = 1, length
    at_low, at_high = count_tokens(low), count_tokens(high)
    if at_low > budget:
        return None
    if at_high <= budget:
        return high
    while high - low > 1 and budget - at_low > MAX_UNUSED_SHARE * budget:
        # Tokens grow about evenly with characters; the margin bounds the steps where they do not.
        margin = max((high - low) // 16, 1)
        guess = min(max(low + (high - low) * (budget - at_low) // (at_high - at_low), low + margin), high - margin)
        if (count := count_tokens(guess)) <= budget:
            low, at_low = guess, count
        else:
            high, at_high = guess, count
    return low


@dataclass(frozen=True)
class Opening:
    """How an encoder-decoder model is told what to write, which for a translation model is the language."""

    start: int  # the decoder's first token
    forced: int | None = None  # its first generated token
    source_prefix: tuple[int, ...] = ()


def opening(spec: PromptSpec, models: Models) -> Opening:
    config, languages = models.generation, _language_tokens(models)
    start = next((token for token in (config.decoder_start_token_id, config.bos_token_id) if token is not None), None)
    if spec.language is None:
        is_told = config.forced_bos_token_id is not None or config.decoder_start_token_id in languages.values()
        if len(languages) > 1 and not is_told:
            raise JobError(
                f"{models.target.name} translates into several languages; set prompt.language to {_some(languages)}"
            )
    else:
        token = _find("prompt.language", spec.language, languages)
        if models.config.model_type == "marian" and start is not None:
            return Opening(start, None, (token,))
        # The first mBART starts with the language; later models, with a start token and then the language.
        is_first = config.decoder_start_token_id is None or start in languages.values()
        return Opening(token) if is_first or start is None else Opening(start, token)
    if start is None:
        raise JobError(f"{models.target.name} has no decoder_start_token_id; add it to its generation_config.json")
    return Opening(start, config.forced_bos_token_id)


def set_source_language(spec: PromptSpec, models: Models) -> None:
    if spec.source_language is None:
        return
    tokenizer: Any = models.tokenizer
    if not hasattr(tokenizer, "src_lang"):
        raise JobError("prompt.source_language: this model is not told the language of its input; remove it")
    _find("prompt.source_language", spec.source_language, _language_tokens(models))
    tokenizer.src_lang = spec.source_language


def _language_tokens(models: Models) -> dict[str, int]:
    tokenizer = models.tokenizer
    # Other vocabularies have ordinary pieces such as `__init__`.
    tokens = tokenizer.get_vocab() if models.config.model_type == "marian" else tokenizer.get_added_vocab()
    codes: dict[str, int] = getattr(tokenizer, "lang_code_to_id", None) or {}
    matches = ((LANGUAGE_TOKEN.fullmatch(token), number) for token, number in tokens.items())
    return codes or {"".join(match.groups("")): number for match, number in matches if match}


def _find(key: str, language: str, languages: dict[str, int]) -> int:
    if not languages:
        raise JobError(f"{key}: this model has no language tokens; remove it, or ask for the language in the template")
    if language not in languages:
        raise JobError(f"{key}: the model has no '{language}'{suggestion(language, languages)}; use {_some(languages)}")
    return languages[language]


def _some(languages: dict[str, int]) -> str:
    return f"one of {', '.join(sorted(languages))}"


class TextPrompts:
    def __init__(
        self,
        spec: PromptSpec,
        schema: pa.Schema,
        models: Models,
        chat: ChatFormat,
        needs: PromptNeeds,
        few_shot: FewShot | None = None,
        images: ImageReader | None = None,
    ) -> None:
        refuse_keys("prompt", spec, "a model that reads text", "audio_column", "task")
        self._images = images or ImageReader(models, spec.max_pixels)
        if spec.image_column:
            self._images.check_column(spec.image_column, schema)
        if not self._images.takes_images:
            refuse_keys("prompt", spec, "a model that takes no images", "media_roots")
        self._context = sys.maxsize if needs.is_whole_text else models.context_length
        self._target_options = lru_cache(64)(partial(_as_targets, models.tokenizer))
        self._continuations = needs.continuations
        self._forced: list[int] = []
        self._decoder_start: list[int] | None = None
        self._source_prefix: tuple[int, ...] = ()
        if models.kind == "text":
            set_source_language(spec, models)
            start = opening(spec, models)
            self._source_prefix, self._decoder_start = start.source_prefix, [start.start]
            self._forced = [] if start.forced is None or spec.answer_prefix else [start.forced]
            if spec.answer_prefix:
                prefix = models.tokenizer(text_target=spec.answer_prefix, add_special_tokens=False)["input_ids"]
                if start.forced is not None:
                    self._decoder_start.append(start.forced)
                self._decoder_start += prefix
                if len(self._decoder_start) >= self._context:
                    raise JobError("prompt.answer_prefix fills the model's context; shorten it")
            spec = spec.model_copy(update={"answer_prefix": None})
            self.max_prompt_tokens = self._context - len(self._source_prefix)
        else:
            refuse_keys(
                "prompt", spec, "a decoder-only model (ask for it in the template)", "language", "source_language"
            )
            self.max_prompt_tokens = self._context - min(needs.answer_room, self._context // 2)
        max_characters = max_characters_for(self._context)
        self._builder = PromptBuilder(
            spec, schema, chat, models.vocabulary_size, max_characters, needs, few_shot, self._images
        )
        self.columns, self.examples = self._builder.columns, self._builder.examples
        self.row_columns, self.check_input = self._builder.row_columns, self._builder.check_input
        self.templated_columns, self.chat_columns = self._builder.templated_columns, self._builder.chat_columns
        self.chat = template = self._builder.chat
        self.chat_template = template.source if template else None
        if template and self._builder.tools.is_given and template.tool_source != template.source:
            self.chat_template = template.source + template.tool_source
        has_parts = template is not None and self._builder.kind != "text"
        self.names_files = self._images.takes_images and (has_parts or bool(spec.image_column))
        spared = (spec.image_column, self._builder.tools.column)
        self._to_shorten = spec.truncate and self._check_column(spec.truncate, schema, spared)

    @property
    def has_answer_gap(self) -> bool:
        return self._decoder_start is None and self._builder.has_answer_gap

    def media_references(self, row: dict[str, Any]) -> list[str | bytes]:
        return self._builder.content.media_references(row)

    def build(self, rows: list[dict[str, Any]]) -> Iterator[BuiltPrompt]:
        drafts = list(map(self._builder.draft, rows))
        for row, draft, tokens in zip(rows, drafts, self._builder.encode(drafts), strict=True):
            shortened = self._shortened(row, self._to_shorten, tokens) if self._to_shorten else None
            if shortened:
                row, tokens = shortened
                draft = self._builder.draft(row)
            if isinstance(tokens, BadRowError):
                yield tokens.row_error(), 0
            elif not tokens:
                yield RowError("input", "the prompt has no tokens"), 0
            else:
                prompt = self._prompt(tokens, shortened is not None)
                if isinstance(prompt, Prompt) and isinstance(draft, Draft):
                    prompt = self._completed(prompt, draft, row)
                yield prompt, len(self._source_prefix) + len(tokens)

    def _completed(self, prompt: Prompt, draft: Draft, row: dict[str, Any]) -> Prompt | RowError:
        prompt.tools = tuple(draft.tools)
        try:
            if self._continuations:
                self._add_options(prompt, draft, row)
            if draft.pictures:
                prompt.images = self._images.placed(prompt.tokens, draft.pictures)
        except BadRowError as error:
            return error.row_error()
        return prompt

    def _add_options(self, prompt: Prompt, draft: Draft, row: dict[str, Any]) -> None:
        texts = self._continuations(row) if callable(self._continuations) else self._continuations
        if self._decoder_start is None:
            prompt.tokens, prompt.options = self._builder.continued(draft, prompt.tokens, texts)
        else:
            prompt.tokens, prompt.options = self._decoder_start + self._forced, self._target_options(texts)

    def _check_column(self, name: str, schema: pa.Schema, spared: Container[str | None]) -> str:
        if name not in schema.names:
            raise missing_column("prompt.truncate", name, schema.names)
        holds_text = (is_text(kind := schema.field(name).type) or is_json(kind)) and name not in spared
        if name not in self.columns or not holds_text or self._builder.kind not in ("text", "mixed"):
            raise JobError(f"prompt.truncate names '{name}', but it must name a column of text that the prompt uses")
        return name

    def _shortened(self, row: dict[str, Any], name: str, tokens: Any) -> Any:
        """The row and its tokens. None if the row fits as it is, or if shortening the column does not help."""
        is_too_long = (
            tokens.kind == "too_long" if isinstance(tokens, BadRowError) else len(tokens) > self.max_prompt_tokens
        )
        if not is_too_long or not row[name] or not isinstance(row[name], str):
            return None
        built: dict[int, Any] = {}

        def count_tokens(length: int) -> int:
            (built[length],) = self._builder.build([row | {name: row[name][:length]}])
            return 2 * self.max_prompt_tokens if isinstance(built[length], BadRowError) else len(built[length])

        max_length = min(len(row[name]), self.max_prompt_tokens * MAX_CHARACTERS_PER_TOKEN)
        length = longest_that_fits(max_length, count_tokens, self.max_prompt_tokens)
        return None if length is None else (row | {name: row[name][:length]}, built[length])

    def _prompt(self, tokens: Sequence[int], is_truncated: bool) -> Prompt | RowError:
        if self._decoder_start is None:
            if len(tokens) < self._context:
                return Prompt(tokens, is_truncated=is_truncated)
            problem = f"{len(tokens)} tokens, which leaves no room for an answer in the model's context of"
        else:
            source = EncoderInput.of_tokens([*self._source_prefix, *tokens])
            if source.length <= self._context:
                return Prompt(self._decoder_start, (source,), is_truncated=is_truncated)
            problem = f"{source.length} tokens, more than the model's context of"
        advice = (
            f"shortening '{self._to_shorten}' is not enough"
            if self._to_shorten
            else "shorten it, or set prompt.truncate"
        )
        return RowError("too_long", f"the prompt has {problem} {self._context}; {advice}")


def _as_targets(tokenizer: Any, texts: tuple[str, ...]) -> Options:
    return tuple(map(tuple, tokenizer(text_target=list(texts), add_special_tokens=False)["input_ids"]))
