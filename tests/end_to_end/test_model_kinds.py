"""Real checkpoints of the other kinds, through the command and a real cluster."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from tests.support.commands import invoke, job_file
from tests.support.models import downloaded

pytestmark = pytest.mark.usefixtures("cluster")


def test_flan_t5_with_beams_a_quantized_cache_and_an_idle_assistant(settings, tmp_path):
    name = downloaded("google/flan-t5-small")
    (tmp_path / "rows.jsonl").write_text('{"text": "The house is small."}\n')
    settings |= {
        "model": {"name": name, "assistant": name},
        "prompt": {"template": "Translate English to German: {{ text }}"},
        "decoding": {"max_new_tokens": 12, "num_beams": 3, "n": 2},
        "engine": {"cache_dtype": "int8"},
    }
    result = invoke("run", job_file(settings, tmp_path))
    assert result.exit_code == 0
    assert result.stderr.count("beam search runs without drafts") == 1
    best, second = pq.read_table(tmp_path / "out")["generated_text"].to_pylist()
    assert (best, second) == ("The house is small.", "Das Haus ist kleine.")  # as transformers' beam search
    (actor,) = json.loads((tmp_path / "out" / "_summary.json").read_text())["actors"]
    assert (actor["model_path"], actor["attention"]) == ("flat", "cpu-kernel")
    assert json.loads((tmp_path / "out" / "_job.json").read_text())["job"]["model"]["dtype"] == "int16"

    result = invoke("verify", job_file(settings, tmp_path))
    assert result.exit_code == 0
    assert "real mismatches: 0" in result.stdout
    assert "cache_dtype int8" in result.stdout


def test_whisper_gives_transformers_transcript_and_no_words_for_silence(settings, tmp_path):
    name = downloaded("openai/whisper-tiny")
    time = np.arange(32_000) / 16_000
    hum = (np.sin(2 * np.pi * 140 * time * (1 + time / 9)) ** 15 * np.sin(5 * time) ** 2).astype(np.float32)
    soundfile.write(tmp_path / "hum.wav", hum, 16_000, "FLOAT")
    (tmp_path / "rows.jsonl").write_text('{"audio": "hum.wav"}\n{"audio": "silence.wav"}\n')
    soundfile.write(tmp_path / "silence.wav", np.zeros(48_000), 16_000)
    settings |= {"model": {"name": name, "assistant": name}, "engine": {"speculation": "always"}}
    assert invoke("run", job_file(settings, tmp_path)).exit_code == 0

    processor = WhisperProcessor.from_pretrained(name)
    features = processor(hum, sampling_rate=16_000, return_tensors="pt")
    expected = WhisperForConditionalGeneration.from_pretrained(name).generate(
        **features, max_new_tokens=6, task="transcribe"
    )
    table = pq.read_table(tmp_path / "out")
    assert table["generated_text"].to_pylist() == [*processor.batch_decode(expected, skip_special_tokens=True), ""]
    assert table["finish_reason"][1].as_py() == "stop"
