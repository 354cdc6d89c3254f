"""Prompts for Whisper: a recording for the encoder, and the language and task for the decoder."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from transformers import AutoFeatureExtractor
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from pipeline.errors import BadRowError, JobError, first_line, missing_column, require_extra, suggestion
from pipeline.models import Models
from pipeline.prompts.media.files import fetched, references_in
from pipeline.prompts.prompt import BuiltPrompt, Prompt
from pipeline.spec.prompt import PromptSpec
from pipeline.spec.section import refuse_keys
from workers.protocol.requests import DetectedPrefix, EncoderInput

TASKS = ("transcribe", "translate")
MIN_MULTILINGUAL_VOCABULARY = 51865  # the English-only tokenizer has language tokens too, but one token fewer
AUDIO_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), pa.null())


def decoder_start(spec: PromptSpec, models: Models) -> tuple[list[int], DetectedPrefix | None]:
    # Generation configs of before 2024 lack the tables, and the tokenizer has the same tokens.
    config, vocabulary = models.generation, models.tokenizer.get_vocab()
    language_tokens = getattr(config, "lang_to_id", None)
    is_multilingual = bool(language_tokens) or models.vocabulary_size >= MIN_MULTILINGUAL_VOCABULARY
    language_tokens = language_tokens or vocabulary
    languages = {code: language_tokens[f"<|{code}|>"] for code in LANGUAGES if f"<|{code}|>" in language_tokens}
    no_timestamps = getattr(config, "no_timestamps_token_id", None) or vocabulary.get("<|notimestamps|>")
    start = [config.decoder_start_token_id]
    ending = [] if no_timestamps is None else [no_timestamps]

    if not languages or not getattr(config, "is_multilingual", is_multilingual):
        if _code(spec.language) not in (None, "en") or spec.task == "translate":
            raise JobError("this Whisper checkpoint knows only English; remove prompt.language and prompt.task")
        return start + ending, None

    tasks = getattr(config, "task_to_id", None) or {task: vocabulary[f"<|{task}|>"] for task in TASKS}
    saved_language, saved_task = _saved_choices(models, languages, tasks)
    rest = [tasks[spec.task or saved_task or "transcribe"], *ending]
    language = spec.language or saved_language
    if not (code := _code(language)):
        return start, DetectedPrefix(tuple(languages.values()), tuple(rest))
    if code not in languages:
        hint = suggestion(code, [*languages, *TO_LANGUAGE_CODE])
        raise JobError(f"prompt.language: Whisper has no '{language}'{hint}; use a code such as en, or a name")
    return [*start, languages[code], *rest], None


def _saved_choices(models: Models, languages: dict[str, int], tasks: dict[str, int]) -> tuple[str | None, str | None]:
    """In transformers' order: `language` and `task`, then either config's `forced_decoder_ids`."""
    language, task = getattr(models.generation, "language", None), getattr(models.generation, "task", None)
    if language or task:
        return language, task
    places = getattr(models.generation, "forced_decoder_ids", None) or getattr(
        models.config, "forced_decoder_ids", None
    )
    forced = {token for _, token in places or ()}
    language = next((code for code, token in languages.items() if token in forced), None)
    return language, next((name for name, token in tasks.items() if token in forced), None)


def _code(language: str | None) -> str | None:
    """Of a name, a code or a token."""
    if not language:
        return None
    name = language.lower().strip("<|>")
    code: str = TO_LANGUAGE_CODE.get(name, name)
    return code


class SpeechPrompts:
    chat_template = None
    names_files = True

    def __init__(self, spec: PromptSpec, schema: pa.Schema, models: Models) -> None:
        others = PromptSpec.model_fields.keys() - {"audio_column", "media_roots", "language", "task"}
        refuse_keys("prompt", spec, "a speech model, which takes prompt.audio_column", *sorted(others))
        require_extra("audio", "speech models", "soundfile", "soxr")
        self.columns = [_audio_column(spec, schema)]
        self._start, self._detected_prefix = decoder_start(spec, models)
        self._positions: int = models.config.max_source_positions
        self.examples: list[tuple[Any, str]] = []
        try:
            self._features = AutoFeatureExtractor.from_pretrained(models.target.name, **models.target.options)
        except OSError as error:
            raise JobError(
                f"model.name: {models.target.name} needs its preprocessor_config.json: {first_line(error)}"
            ) from None

    def media_references(self, row: dict[str, Any]) -> list[str | bytes]:
        return references_in([row[self.columns[0]]])

    def build(self, rows: list[dict[str, Any]]) -> Iterator[BuiltPrompt]:
        from pipeline.prompts.media.audio import is_silent, read_waveform, split_at_pauses

        rate, window = self._features.sampling_rate, self._features.n_samples
        for row in rows:
            try:
                waveform = read_waveform(fetched(row[self.columns[0]], row, "the audio"), rate)
            except BadRowError as error:
                yield error.row_error(), 0
            else:
                segments = [
                    segment for segment in split_at_pauses(waveform, window, rate) if not is_silent(segment, rate)
                ]
                encoder_inputs = tuple(
                    EncoderInput.of_speech(segment, self._positions) for segment in segments or [waveform[:0]]
                )
                yield Prompt(self._start, encoder_inputs, self._detected_prefix), len(encoder_inputs) * self._positions


def has_no_sound(prompt: Prompt) -> bool:
    """Silent windows are left out, so a recording of nothing else is one window without samples."""
    return len(prompt.encoder_inputs) == 1 and len(prompt.encoder_inputs[0].data) == 0


def _audio_column(spec: PromptSpec, schema: pa.Schema) -> str:
    name = spec.audio_column or "audio"
    if name not in schema.names:
        raise missing_column("prompt.audio_column", name, schema.names)
    kind = schema.field(name).type
    if kind not in AUDIO_TYPES and not (pa.types.is_struct(kind) and {"bytes", "path", "array"} & set(kind.names)):
        raise JobError(f"the column '{name}' has type {kind}; audio is a path, bytes, or the Audio type of datasets")
    return name
