"""Decodes a row's audio to mono at the model's rate, and cuts it into windows that the model takes."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import soundfile
import soxr

from pipeline.errors import BadRowError
from pipeline.prompts.media.files import MediaFile
from pipeline.prompts.media.mp3 import with_length

Waveform = npt.NDArray[np.float32]
PAUSE_SECONDS = 0.2
CUT_WITHIN = 1 / 3  # the last part of a window, where its end may fall
FRAME_SECONDS = 0.02
MAX_SILENCE_LEVEL = 10 ** (-80 / 20)  # of full scale: three steps of a 16-bit sample
MAX_NOISE_LEVEL = 10 ** (-45 / 20)
MIN_SPEECH_CONTRAST = 2.0  # 6 dB between the loudest frame and the usual one


def read_waveform(value: Any, rate: int) -> Waveform:
    """`value` is a `MediaFile`, or a struct of `datasets` with decoded samples."""
    if isinstance(value, dict) and value.get("array") is not None and value.get("sampling_rate"):
        samples, source_rate = np.asarray(value["array"], np.float32), value["sampling_rate"]
        samples = samples.T if samples.ndim == 2 and len(samples) < samples.shape[1] else samples
    else:
        samples, source_rate = _decode(value)
    mono: Waveform = samples.mean(axis=1) if samples.ndim == 2 else samples
    if len(mono) and source_rate != rate:
        mono = soxr.resample(mono, source_rate, rate)
    if len(mono) == 0 or not np.isfinite(mono).all():
        raise BadRowError("the audio has no samples, or some that are not numbers")
    return mono


def split_at_pauses(waveform: Waveform, window: int, rate: int) -> Iterator[Waveform]:
    """Every sample is in exactly one segment. Each cut is at the quietest moment, so as not to split a word."""
    pause, earliest = max(1, int(PAUSE_SECONDS * rate)), int(window * (1 - CUT_WITHIN))
    while len(waveform) > window:
        # A very short last segment would invite the model to invent words.
        latest = min(window, max(len(waveform) - window // 10, earliest + 2 * pause))
        energy = np.cumsum(np.square(waveform[earliest:latest], dtype=np.float64))
        cut = earliest + int(np.argmin(energy[pause:] - energy[:-pause])) + pause // 2
        yield waveform[:cut]
        waveform = waveform[cut:]
    yield waveform


def is_silent(waveform: Waveform, rate: int) -> bool:
    """Whether nothing can be heard, or only a faint and steady noise. Whisper would invent words for either."""
    frame = max(1, min(int(FRAME_SECONDS * rate), len(waveform)))
    levels = waveform[: len(waveform) // frame * frame].reshape(-1, frame).std(axis=1)  # an offset is no sound
    loudest = levels.max()
    is_steady = loudest < MIN_SPEECH_CONTRAST * np.median(levels)
    return bool(loudest < MAX_SILENCE_LEVEL or (is_steady and loudest < MAX_NOISE_LEVEL))


def _decode(file: Any) -> tuple[Any, int]:
    if not isinstance(file, MediaFile) or not file.content:
        raise BadRowError("the audio is null or empty")
    try:
        samples, rate = soundfile.read(io.BytesIO(with_length(file.content)), dtype="float32")
    except soundfile.LibsndfileError as error:
        raise file.fault(f"cannot decode {file.name}: {error.error_string} Use WAV, FLAC, MP3 or Ogg.") from None
    return samples, rate
