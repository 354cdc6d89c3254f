"""Prompts for Whisper: a recording for the encoder, and the language and task for the decoder."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from transformers import AutoFeatureExtractor

from pipeline.errors import BadRowError, JobError, first_line, missing_column, require_extra
from pipeline.models import Models
from pipeline.prompts.media import fetched, references_in
from pipeline.prompts.prompt import BuiltPrompt, Prompt
from pipeline.prompts.whisper_start import decoder_start
from pipeline.spec.prompt import PromptSpec
from pipeline.spec.section import refuse_keys
from workers.protocol.requests import EncoderInput

AUDIO_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), pa.null())


class SpeechPrompts:
    chat_template = None
    names_files = True

    def __init__(self, spec: PromptSpec, schema: pa.Schema, models: Models) -> None:
        others = PromptSpec.model_fields.keys() - {"audio_column", "language", "task"}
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

    def media_references(self, row: dict[str, Any]) -> list[str]:
        return references_in([row[self.columns[0]]])

    def build(self, rows: list[dict[str, Any]]) -> Iterator[BuiltPrompt]:
        from pipeline.prompts.audio import is_silent, read_waveform, split_at_pauses

        rate, window = self._features.sampling_rate, self._features.n_samples
        for row in rows:
            try:
                waveform = read_waveform(fetched(row[self.columns[0]], row), rate)
            except BadRowError as error:
                yield error.row_error(), 0
            else:
                pieces = [piece for piece in split_at_pauses(waveform, window, rate) if not is_silent(piece, rate)]
                encoder_inputs = tuple(
                    EncoderInput.of_speech(piece, self._positions) for piece in pieces or [waveform[:0]]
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
