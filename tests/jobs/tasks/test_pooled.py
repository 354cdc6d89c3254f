"""`embed` and `classify`, against sentence-transformers and transformers."""

import base64
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from openai.types import CreateEmbeddingResponse
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import shardgen
from shardgen import JobError, run
from tests.support.commands import invoke, job_file
from tests.support.heads import ENCODERS, headed
from tests.support.models import downloaded
from tests.support.stand_in import RealEngine, without_ray

TEXTS = ["My card has not arrived.", "Why?", "Très bien, merci! " * 7, "a", "My card has not arrived yet."]
LABELS = ["Bad", "Fine", "Good"]


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    return without_ray(monkeypatch, RealEngine)


def job(path, task, dtype="float32", **sections):
    return {"task": task, "model": {"name": str(path), "dtype": dtype}, **sections}


def embeddings(summary):
    return np.array(summary.table()["embedding"].to_pylist())


def sentence_model(path, folder=None, *, mode="mean", dense=False, include_prompt=True, max_length=None, **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    torch.manual_seed(1)
    text = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
    body = Transformer(path, max_seq_length=max_length, modality_config=text, module_output_name="token_embeddings")
    pooling = Pooling(64, mode, include_prompt=include_prompt)
    after = [Dense(pooling.get_embedding_dimension(), 24), Normalize()] if dense else []
    model = SentenceTransformer(modules=[body, pooling, *after], device="cpu", **options)
    if folder:
        model.save(str(folder), create_model_card=False)
    return model


def logits_of(path, *texts):
    tokenizer, model = AutoTokenizer.from_pretrained(path), AutoModelForSequenceClassification.from_pretrained(path)
    with torch.no_grad():
        return torch.cat([model(**tokenizer(*row, return_tensors="pt")).logits for row in zip(*texts, strict=True)])


@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_embeds_and_classifies_pairs_as_the_libraries_do(zoo, family):
    summary = run(job(path := headed(zoo, family), "embed"), TEXTS)
    np.testing.assert_allclose(embeddings(summary), sentence_model(path).encode(TEXTS), atol=2e-4)
    assert summary.actors[0]["model_path"] == ("padded" if family in ("mpnet", "deberta-v2") else "flat")
    assert summary.actors[0]["warnings"] == ()
    assert summary.table().schema.field("embedding").type == pa.list_(pa.float32(), 64)
    assert summary.table().column_names == [
        "prompt",
        "num_input_tokens",
        "truncated",
        "error",
        "error_kind",
        "embedding",
    ]

    path, seconds = headed(zoo, family, LABELS), [text[:9] for text in reversed(TEXTS)]
    pairs = pd.DataFrame({"prompt": TEXTS, "other": seconds})
    rows = run(job(path, "classify", prompt={"pair_column": "other"}), pairs).table().to_pylist()
    expected = logits_of(path, TEXTS, seconds).softmax(1)
    np.testing.assert_allclose([list(row["label_probabilities"].values()) for row in rows], expected, atol=2e-4)
    assert [row["predicted_label"] for row in rows] == [LABELS[best] for best in expected.argmax(1)]


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_every_pooling_mode_and_the_checkpoints_other_files_are_followed(zoo, tmp_path, family):
    modes = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    prompts = {"prompts": {"query": "Ask: ", "document": "Read: "}, "default_prompt_name": "document"}
    model = sentence_model(
        headed(zoo, family), tmp_path, mode=modes, dense=True, include_prompt=False, max_length=60, **prompts
    )
    keys = {"prompt": {"truncate": "prompt"}, "engine": {"chunk_tokens": 16}}
    summary = run(job(tmp_path, "embed", **keys), TEXTS)
    np.testing.assert_allclose(embeddings(summary), model.encode(TEXTS), atol=2e-4)
    assert summary.table()["truncated"].to_pylist() == [False, False, True, False, False]
    short = run(job(tmp_path, "embed", embed={"dimensions": 8, "prompt_name": "query"}, **keys), TEXTS)
    expected = model.encode(TEXTS, prompt_name="query", truncate_dim=8, normalize_embeddings=True)
    np.testing.assert_allclose(embeddings(short), expected, atol=2e-4)


def test_a_decoder_shares_prefixes_where_its_pooling_allows_it(zoo):
    path, texts = headed(zoo, "qwen3"), [f"{'The same long opening. ' * 4}{number}" for number in range(4)]
    for pooling, mode in (("last", "lasttoken"), ("mean", "mean")):
        # The KV cache holds two rows, and a step a third of one.
        engine = {"chunk_tokens": 32, "cache_memory": 120_000}
        summary = run(job(path, "embed", embed={"pooling": pooling}, engine=engine), texts)
        np.testing.assert_allclose(embeddings(summary), sentence_model(path, mode=mode).encode(texts), atol=2e-4)
        assert (summary.prompt_tokens_computed < summary.prompt_tokens / 2) == (pooling == "last")


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "bloom"])
def test_a_reward_model_scores_a_conversation(zoo, family):
    path = headed(zoo, family, ["LABEL_0"])
    chats = [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}] for text in TEXTS]
    summary = run(job(path, "classify"), chats)
    rendered = AutoTokenizer.from_pretrained(path).apply_chat_template(chats, tokenize=False)
    np.testing.assert_allclose(summary.table()["score"], logits_of(path, rendered)[:, 0], atol=1e-3)
    assert summary.actors[0]["warnings"] == ()


def test_a_decoders_head_reads_the_last_token_that_is_not_padding(zoo):
    path = headed(zoo, "llama", ["LABEL_0"], pad_token_id=1)
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    rendered = AutoTokenizer.from_pretrained(path).apply_chat_template(chat, tokenize=False)
    assert rendered.endswith("</s>")
    np.testing.assert_allclose(
        run(job(path, "classify"), [chat]).table()["score"], logits_of(path, [rendered])[0], atol=1e-3
    )


def test_a_head_with_several_labels_at_once_or_several_scores(zoo):
    path = headed(zoo, "bert", LABELS, problem_type="multi_label_classification")
    rows, expected = run(job(path, "classify"), TEXTS).table().to_pylist(), logits_of(path, TEXTS).sigmoid()
    np.testing.assert_allclose([list(row["label_probabilities"].values()) for row in rows], expected, atol=2e-4)
    assert [row["predicted_labels"] for row in rows] == [list(np.array(LABELS)[row.numpy() > 0.5]) for row in expected]
    path = headed(zoo, "bert", LABELS, problem_type="regression")
    scores = run(job(path, "classify"), TEXTS).table()["scores"].to_pylist()
    np.testing.assert_allclose([list(row.values()) for row in scores], logits_of(path, TEXTS), atol=1e-3)


def test_a_classifier_is_scored_and_compared_like_labels(zoo, tmp_path):
    path = headed(zoo, "bert", LABELS)
    picked = [LABELS[best] for best in logits_of(path, TEXTS).argmax(1)]
    known = [
        picked[0].lower(),
        str(LABELS.index(picked[1])),
        *(LABELS[LABELS.index(label) - 1] for label in picked[2:]),
    ]
    frame, keys = pd.DataFrame({"prompt": TEXTS, "known": known}), {"label": {"reference_column": "known"}}
    first, second = (run(job(path, "classify", dtype, **keys), frame) for dtype in ("float32", "int16"))
    assert first.metrics["accuracy"]["value"] == 0.4
    assert shardgen.compare(first, second)["metrics"]["accuracy"]["b"] == 0.4


def test_long_and_odd_rows_fail_alone_and_a_rerun_tops_up(zoo, tmp_path, asked):
    settings = job(headed(zoo, "bert"), "embed", output={"path": str(tmp_path), "max_error_rate": 1})
    texts = ["x" * 199, None, "a</s>b", "same", "same"]
    rows = run(settings, texts).table().to_pylist()
    assert [row["error_kind"] for row in rows] == ["too_long", "input", None, None, None]
    assert "201 tokens, more than the model's limit of 200; shorten it, or set prompt.truncate" in rows[0]["error"]
    assert (rows[2]["num_input_tokens"], len(asked)) == (8, 2), "a row's </s> is text, and equal rows run once"
    summary = run(settings, [*texts, "new"])
    assert (summary.rows_computed, pq.read_table(tmp_path).to_pylist()[:5]) == (1, rows)
    with pytest.raises(JobError, match=r"embed\.pooling"):
        run(settings | {"embed": {"pooling": "cls"}}, texts)


@pytest.mark.parametrize(
    ("prompt", "kept"),
    [
        ({"pair_column": "other", "truncate": "other"}, ("ab", "y" * 194)),
        ({"template": "{{ other }}{{ prompt }}!", "truncate": "other"}, ("y" * 195 + "ab!",)),
    ],
)
def test_only_the_named_column_is_cut(zoo, prompt, kept):
    path = headed(zoo, "bert", ["LABEL_0"])
    summary = run(job(path, "classify", prompt=prompt), [{"prompt": "ab", "other": "y" * 2_000_000}])
    np.testing.assert_allclose(summary.table()["score"], logits_of(path, *([text] for text in kept))[0], atol=1e-3)


@pytest.mark.parametrize(
    ("family", "labels", "task", "sections", "message"),
    [
        ("llama", ["LABEL_0"], "generate", {}, "LlamaForSequenceClassification.*set task to classify"),
        ("bert", LABELS, "embed", {}, "set task to classify"),
        ("bert", [], "classify", {}, "set task to embed"),
        ("bert", [], "generate", {}, "cannot generate; set task to embed"),
        ("qwen3", [], "embed", {}, "set embed.pooling"),
        ("bert", [], "embed", {"embed": {"dimensions": 65}}, "gives only 64"),
        ("bert", [], "embed", {"embed": {"prompt_name": "query"}}, "no prompt 'query'"),
        ("bert", [], "embed", {"prompt": {"pair_column": "prompt"}}, "pair_column"),
        ("bert", [], "embed", {"decoding": {"n": 2}}, "decoding.n"),
        ("bert", [], "embed", {"engine": {"cache_dtype": "int8"}}, "no KV cache"),
        ("bert", LABELS, "classify", {"label": {"choices": ["a", "b"]}}, "the checkpoint's own"),
        ("bert", ["LABEL_0"], "classify", {"label": {"reference_column": "prompt"}}, "gives numbers, and not labels"),
    ],
)
def test_a_job_that_does_not_fit_its_checkpoint_is_explained(zoo, asked, family, labels, task, sections, message):
    with pytest.raises(JobError, match=message):
        run(job(headed(zoo, family, labels), task, **sections), TEXTS)
    assert asked == []


@pytest.mark.parametrize(("family", "labels"), [("bert", []), ("bert", LABELS), ("llama", ["LABEL_0"])])
def test_plan_and_verify(zoo, tmp_path, monkeypatch, family, labels):
    from workers.engine import encoding, pooling

    (tmp_path / "in.txt").write_text("\n".join(TEXTS))
    files = {"input": {"path": str(tmp_path / "in.txt")}, "output": {"path": str(tmp_path / "out")}}
    task = "classify" if labels else "embed"
    file = job_file(job(headed(zoo, family, labels), task, "int16", prompt={"column": "text"}, **files), tmp_path)
    assert "rows too long: 0" in invoke("plan", file).stdout
    assert "real mismatches: 0" in invoke("verify", file).stdout
    as_outcome = pooling.as_outcome
    for module in (encoding, pooling):
        monkeypatch.setattr(module, "as_outcome", lambda values, projection: as_outcome(-values, projection))
    assert invoke("verify", file).exit_code == 1


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_an_openai_batch_file_of_embeddings(zoo, tmp_path, family):
    model = sentence_model(headed(zoo, family), tmp_path / "model", dense=True)
    bodies = [{"input": TEXTS[0]}, {"input": TEXTS, "dimensions": 4}, {"input": TEXTS[0], "encoding_format": "base64"}]
    bodies += [{"input": [1, 2]}, {"input": ["a", "x" * 300]}, {"input": "a", "dimensions": 25}]
    lines = [{"custom_id": str(n), "method": "POST", "url": "/v1/embeddings", "body": b} for n, b in enumerate(bodies)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    output = {"path": str(tmp_path / "out"), "openai_jsonl": True, "max_error_rate": 1}
    run(job(tmp_path / "model", "embed", input={"path": str(tmp_path / "in.jsonl")}, output=output))
    responses = [json.loads(line)["response"] for line in (tmp_path / "out/_openai_output.jsonl").open()]
    assert [response["status_code"] for response in responses] == [200] * 3 + [400] * 3
    one, several = (CreateEmbeddingResponse.model_validate(response["body"]) for response in responses[:2])
    np.testing.assert_allclose(one.data[0].embedding, model.encode(TEXTS[0]), atol=2e-4)
    expected = model.encode(TEXTS, truncate_dim=4, normalize_embeddings=True)
    np.testing.assert_allclose([each.embedding for each in several.data], expected, atol=5e-4)
    decoded = np.frombuffer(base64.b64decode(responses[2]["body"]["data"][0]["embedding"]), "<f4")
    assert decoded.tolist() == one.data[0].embedding


def test_a_published_model_gives_its_librarys_embeddings():
    from sentence_transformers import SentenceTransformer

    name = downloaded("sentence-transformers/all-MiniLM-L6-v2", "embed")
    texts = [*TEXTS, "A long text, which is cut where the checkpoint says. " * 40]
    summary = run(job(name, "embed", "int16", prompt={"truncate": "prompt"}), texts)
    np.testing.assert_allclose(embeddings(summary), SentenceTransformer(name, device="cpu").encode(texts), atol=1e-3)
    assert (summary.actors[0]["warnings"], summary.actors[0]["model_path"]) == ((), "flat")
