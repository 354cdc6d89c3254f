"""Prompts for Whisper: a recording for the encoder, and the language and task for the decoder."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from transformers import AutoFeatureExtractor
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from pipeline.errors import BadRowError, JobError, first_line, missing_column, require_extra, suggestion
from pipeline.models import Models
from pipeline.prompts.prompt import BuiltPrompt, Prompt
from pipeline.spec.prompt import PromptSpec
from pipeline.spec.section import refuse_keys
from workers.messages import DetectedPrefix, EncoderInput

AUDIO_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), pa.null())


class SpeechPrompts:
    chat_template = None

    def __init__(self, spec: PromptSpec, schema: pa.Schema, models: Models) -> None:
        others = PromptSpec.model_fields.keys() - {"audio_column", "language", "task"}
        refuse_keys("prompt", spec, "a speech model, which takes prompt.audio_column", *sorted(others))
        require_extra("audio", "speech models", "soundfile", "soxr")
        self.columns = [_audio_column(spec, schema)]
        self.media_columns = tuple(self.columns)
        self._start, self._detected_prefix = _decoder_start(spec, models.generation)
        self._positions: int = models.config.max_source_positions
        self.examples: list[tuple[Any, str]] = []
        try:
            self._features = AutoFeatureExtractor.from_pretrained(models.target.name, **models.target.options)
        except OSError as error:
            raise JobError(
                f"model.name: {models.target.name} needs its preprocessor_config.json: {first_line(error)}"
            ) from None

    def build(self, rows: list[dict[str, Any]]) -> Iterator[BuiltPrompt]:
        from pipeline.prompts.audio import read_waveform, split_at_pauses

        rate, window = self._features.sampling_rate, self._features.n_samples
        for row in rows:
            try:
                pieces = split_at_pauses(read_waveform(row[self.columns[0]], rate), window, rate)
            except BadRowError as error:
                yield error.row_error(), 0
            else:
                sources = tuple(EncoderInput.of_speech(piece, self._positions) for piece in pieces)
                yield Prompt(self._start, sources, self._detected_prefix), len(sources) * self._positions


def _audio_column(spec: PromptSpec, schema: pa.Schema) -> str:
    name = spec.audio_column or "audio"
    if name not in schema.names:
        raise missing_column("prompt.audio_column", name, schema.names)
    kind = schema.field(name).type
    if kind not in AUDIO_TYPES and not (pa.types.is_struct(kind) and {"bytes", "path", "array"} & set(kind.names)):
        raise JobError(f"the column '{name}' has type {kind}; audio is a path, bytes, or the Audio type of datasets")
    return name


def _decoder_start(spec: PromptSpec, config: Any) -> tuple[list[int], DetectedPrefix | None]:
    start, plain = [config.decoder_start_token_id], getattr(config, "no_timestamps_token_id", None)
    ending = [] if plain is None else [plain]
    languages = {token.strip("<|>"): number for token, number in (getattr(config, "lang_to_id", None) or {}).items()}
    language = spec.language and TO_LANGUAGE_CODE.get(spec.language.lower(), spec.language.lower())
    if not languages or getattr(config, "is_multilingual", True) is False:
        if language not in (None, "en") or spec.task == "translate":
            raise JobError("this Whisper checkpoint knows only English; remove prompt.language and prompt.task")
        return start + ending, None
    rest = [config.task_to_id[spec.task or "transcribe"], *ending]
    if not language:
        return start, DetectedPrefix(tuple(languages.values()), tuple(rest))
    if language not in languages:
        hint = suggestion(language, [*languages, *TO_LANGUAGE_CODE])
        raise JobError(f"prompt.language: Whisper has no '{spec.language}'{hint}; use a code such as en, or a name")
    return [*start, languages[language], *rest], None
