import base64
import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import sentencepiece
import soundfile
from transformers import M2M100Tokenizer, MarianTokenizer, MBart50Tokenizer, MBartTokenizer

from jobs.tasks.registry import make_task
from pipeline.errors import JobError
from pipeline.prompts.media.audio import split_at_pauses
from pipeline.run.feed import read_batches
from pipeline.run.plan import RunPlan
from pipeline.storage.store import Store
from shardgen import Job
from tests.support.models import downloaded

RATE = 16_000


def prepare(model, data=None, prompt=None, **sections):
    """The job's requests, the messages of its bad rows, and its tokenizer."""
    job = Job(model={"name": model}, prompt=prompt, output={"path": "unused"}, **sections)
    plan = RunPlan(job, make_task, data and pa.table(data), Store(job.output.path))
    batches = list(read_batches(plan.prepared, plan.resume))
    errors = [error.message for batch in batches for error in batch.errors]
    requests = [replace(each, prompt=list(each.prompt)) for batch in batches for each in batch.requests.requests()]
    return requests, errors, plan.prepared.models.tokenizer


def test_text_goes_to_the_encoder_and_the_answer_prefix_to_the_decoder(zoo):
    (request,), errors, tokenizer = prepare(
        zoo.path("bart"), {"prompt": ["x" * 256, "x" * 257]}, {"chat": False, "answer_prefix": "A"}
    )
    assert (request.encoder_inputs[0].length, request.prompt) == (256, [0, *tokenizer.encode("A")])
    assert errors == [
        "the prompt has 257 tokens, more than the model's context of 256; shorten it, or set prompt.truncate"
    ]


def translation_model(zoo, folder, kind):
    """A tiny model with its family's real tokenizer class."""
    family = kind.removesuffix("50")
    shutil.copytree(
        zoo.path(family, **({"decoder_start_token_id": None} if kind == "mbart" else {})),
        folder,
        ignore=shutil.ignore_patterns("tokenizer*", "chat*"),
    )
    pieces, ids = ["<s>", "<pad>", "</s>", "<unk>", "▁", "a", "b"], str(folder / "ids.json")
    if family == "mbart":
        tokenizer = (MBart50Tokenizer if kind == "mbart50" else MBartTokenizer)(
            vocab=[(piece, -1.0) for piece in pieces]
        )
    else:
        spm = folder / "pieces.model"
        with spm.open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(["a b"]), model_writer=file, vocab_size=6, minloglevel=2
            )
        (folder / "ids.json").write_text(
            json.dumps({piece: i for i, piece in enumerate([*pieces, ">>fra<<", ">>spa<<"])})
        )
        tokenizer = MarianTokenizer(str(spm), str(spm), ids) if kind == "marian" else M2M100Tokenizer(ids, str(spm))
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("kind", "keys", "source", "opening"),
    [
        ("mbart50", {"language": "fr_XX", "source_language": "de_DE"}, "de_DE ▁ a </s>", "<s> fr_XX"),
        ("mbart", {"language": "fr_XX", "source_language": "de_DE"}, "▁ a </s> de_DE", "fr_XX"),
        ("m2m_100", {"language": "fr", "source_language": "de"}, "__de__ ▁ a </s>", "<s> __fr__"),
        ("marian", {"language": "fra"}, ">>fra<< ▁ a </s>", "<s>"),
    ],
)
def test_translation_models_get_their_language_tokens(zoo, tmp_path, kind, keys, source, opening):
    path = translation_model(zoo, tmp_path / "model", kind)
    (request,), _, tokenizer = prepare(path, {"prompt": ["a"]}, keys)
    forced = request.decoding.format.forced_start
    assert tokenizer.convert_ids_to_tokens(list(request.encoder_inputs[0].data)) == source.split()
    assert tokenizer.convert_ids_to_tokens([*request.prompt, *([forced] if forced else [])]) == opening.split()
    with pytest.raises(JobError, match=r"set prompt\.language to one of"):
        prepare(path, {"prompt": ["a"]})
    with pytest.raises(JobError, match="has no 'xx'"):
        prepare(path, {"prompt": ["a"]}, {"language": "xx"})


@pytest.fixture(scope="module")
def whisper():
    return downloaded("openai/whisper-tiny")


def tone(rate, seconds=1.0):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


def encoded(samples, rate, kind="WAV"):
    soundfile.write(buffer := io.BytesIO(), samples, rate, format=kind)
    return buffer.getvalue()


def test_every_form_of_audio_gives_the_same_waveform(whisper, tmp_path):
    stereo = encoded(np.stack([1.5 * tone(44_100), 0.5 * tone(44_100)], axis=1), 44_100, "FLAC")
    (tmp_path / "clip.wav").write_bytes(encoded(tone(8000), 8000))
    (tmp_path / "rows.csv").write_text("file\nclip.wav\nnone.wav\nrows.csv\n")
    beside_input, errors, _ = prepare(whisper, None, {"audio_column": "file"}, input={"path": tmp_path / "rows.csv"})
    assert errors[0] == "there is no file none.wav"
    assert errors[1].startswith("cannot decode rows.csv")
    columns = [
        [stereo, None, encoded(tone(RATE, 0), RATE)],
        [{"bytes": stereo, "path": "gone.flac"}, {"bytes": None, "path": str(tmp_path / "clip.wav")}],
        [{"array": tone(22_050), "sampling_rate": 22_050}],
    ]
    columns += [[base64.b64encode(stereo).decode()], [f"data:audio/flac;base64,{base64.b64encode(stereo).decode()}"]]
    requests = beside_input
    for column in columns:
        requests += prepare(whisper, {"audio": column}, {"media_roots": [tmp_path]})[0]
    assert len(requests) == 7
    for request in requests:
        np.testing.assert_allclose(request.encoder_inputs[0].data[200:-200], tone(RATE)[200:-200], atol=2e-3)


def test_a_long_recording_is_cut_in_pauses_and_kept_whole():
    waveform = tone(RATE, 75).astype(np.float32)
    for second in (5, 26, 49):
        waveform[second * RATE : second * RATE + RATE // 2] = 0
    pieces = list(split_at_pauses(waveform, 30 * RATE, RATE))
    assert np.array_equal(np.concatenate(pieces), waveform)
    assert (np.cumsum(list(map(len, pieces))) // RATE).tolist() == [26, 49, 75]


def test_whispers_language_task_and_suppressed_tokens(whisper):
    data = {"audio": [encoded(tone(RATE, 31), RATE)]}
    (told,), _, tokenizer = prepare(whisper, data, {"language": "French", "task": "translate"})
    assert tokenizer.convert_ids_to_tokens(told.prompt) == [
        "<|startoftranscript|>",
        "<|fr|>",
        "<|translate|>",
        "<|notimestamps|>",
    ]
    assert (len(told.encoder_inputs), told.detected_prefix) == (2, None)
    assert tokenizer.eos_token_id in told.decoding.format.suppressed_first
    assert tokenizer.convert_tokens_to_ids("<|startoftranscript|>") in told.decoding.format.suppressed

    (detected,), _, _ = prepare(whisper, data)
    assert tokenizer.convert_ids_to_tokens(list(detected.detected_prefix.rest)) == [
        "<|transcribe|>",
        "<|notimestamps|>",
    ]
    assert len(detected.detected_prefix.choices) == 99
    with pytest.raises(JobError, match="did you mean 'french'"):
        prepare(whisper, data, {"language": "Frnch"})
