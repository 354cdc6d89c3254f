"""What a Whisper checkpoint saved decides how its decoder starts, and silence never reaches it."""

import json
from pathlib import Path

import numpy as np
import pytest
from transformers import GenerationConfig, WhisperConfig, WhisperForConditionalGeneration
from transformers.utils import cached_file

from pipeline.prompts.media.audio import is_silent
from tests.pipeline.prompts.media.test_encoder_prompts import RATE, encoded, prepare, tone
from tests.support.models import downloaded

TABLES = ("lang_to_id", "task_to_id", "is_multilingual", "no_timestamps_token_id")
GERMAN_TRANSLATION = [[1, 50261], [2, 50358], [3, 50363]]


def saved_with(folder, generation, config=(), without=()):
    for file in Path(cached_file(downloaded("openai/whisper-tiny"), "config.json")).parent.iterdir():
        (folder / file.name).symlink_to(file)
    for name, changes in (("generation_config.json", generation), ("config.json", config)):
        settings = json.loads((folder / name).read_text())
        kept = {key: value for key, value in settings.items() if key not in (*without, "forced_decoder_ids")}
        (folder / name).unlink()
        (folder / name).write_text(json.dumps(kept | dict(changes)))
    return str(folder)


def start(path, **prompt):
    (request,), _, tokenizer = prepare(path, {"audio": [encoded(tone(RATE), RATE)]}, prompt)
    return request.prompt, tokenizer.decode(request.prompt)


@pytest.mark.parametrize(
    ("generation", "config", "without"),
    [
        ({"language": "german", "task": "translate"}, {}, ()),
        ({"language": "<|de|>"}, {"forced_decoder_ids": [[1, 50259]]}, ()),
        ({"forced_decoder_ids": GERMAN_TRANSLATION}, {}, ()),
        ({}, {"forced_decoder_ids": GERMAN_TRANSLATION}, TABLES),
    ],
)
def test_the_saved_language_and_task_are_transformers(tmp_path, generation, config, without):
    path = saved_with(tmp_path, generation, config, without)
    stock = WhisperForConditionalGeneration(WhisperConfig(encoder_layers=0, decoder_layers=0, d_model=6))
    settings = GenerationConfig.from_pretrained(path, return_timestamps=False)
    expected = stock._retrieve_init_tokens(None, 1, settings, WhisperConfig.from_pretrained(path), 3000, {})
    tokens, text = start(path)
    assert tokens == expected[0].tolist()
    assert "<|de|>" in text


def test_the_job_overrides_an_old_config(tmp_path):
    path = saved_with(tmp_path, {}, {"forced_decoder_ids": GERMAN_TRANSLATION}, TABLES)
    _, text = start(path, language="fr", task="transcribe")
    assert text == "<|startoftranscript|><|fr|><|transcribe|><|notimestamps|>"


def test_faint_speech_is_not_silence():
    noise = np.random.default_rng(0).normal(size=3 * RATE)
    burst = np.concatenate([np.zeros(2 * RATE), tone(RATE)])
    silent = [np.zeros(5), np.full(RATE, 0.3), noise * 1e-5, noise * 1e-3]
    audible = [burst * 1e-3, burst * 0.01 + noise * 1e-3, tone(RATE), noise * 0.05]
    assert [is_silent(waveform, RATE) for waveform in silent + audible] == [True] * 4 + [False] * 4


def test_a_long_pause_is_left_out():
    recording = np.concatenate([tone(RATE, 3), np.zeros(80 * RATE), tone(RATE, 3)])
    (request,), _, _ = prepare(downloaded("openai/whisper-tiny"), {"audio": [encoded(recording, RATE)]})
    assert [np.abs(source.data).max() > 0.4 for source in request.encoder_inputs] == [True, True]
