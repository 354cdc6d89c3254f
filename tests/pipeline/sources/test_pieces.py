"""`input.chunk`."""

import random
from itertools import pairwise

import pandas as pd
import pyarrow as pa
import pytest

import shardgen
from pipeline.sources import pieces
from pipeline.sources.cutting import Cutter
from shardgen import JobError
from tests.support.commands import invoke
from tests.support.projects import Project
from tests.support.stand_in import without_ray

PARTS = ["word", "Longer", " ", "  ", ". ", ".\n", "\n", "\n\n", "\r\n", "\t", "世界", "。", "🙂", "e\u0301", "x" * 40]


def count_bytes(text):
    return len(text.encode())


def cut(text, tokens, overlap=0):
    return [text[start:end] for start, end in Cutter(count_bytes, tokens, overlap).spans(text)]


@pytest.mark.parametrize("count", [count_bytes, lambda text: len(text.split()) + text.endswith("r") * 3])
def test_pieces_fit_and_lose_no_character(count):
    draw = random.Random(0)
    for _ in range(300):
        text, tokens = "".join(draw.choices(PARTS, k=draw.randrange(80))), draw.randrange(8, 60)
        overlap = draw.choice([0, draw.randrange(tokens // 2 + 1)])
        spans = list(Cutter(count, tokens, overlap).spans(text))
        assert (spans[0][0], spans[-1][1]) == (0, len(text))
        assert all(count(text[start:end]) <= tokens for start, end in spans)
        for (start, end), (next_start, next_end) in pairwise(spans):
            assert start < next_start <= end < next_end
            assert overlap or next_start == end
            assert count is not count_bytes or count(text[next_start:end]) <= overlap
        assert count is not count_bytes or (len(spans) == 1) == (count(text) <= tokens)


def test_a_cut_prefers_a_paragraph_then_a_sentence_then_a_line_then_a_word():
    assert cut("One two. Three.\n\nFour. Five six seven.", 30) == ["One two. Three.\n\n", "Four. Five six seven."]
    assert cut("One two three\nfour. Five\nsix seven eight.", 30) == ["One two three\nfour. ", "Five\nsix seven eight."]
    assert cut("one two three\nfour five six seven", 22) == ["one two three\n", "four five six seven"]
    assert cut("one two three four", 10) == ["one two ", "three four"]
    assert cut("Title\n\nOne two three four. Five six seven eight nine.", 40)[0] == "Title\n\nOne two three four. "
    assert cut("One two three. Four five. Six seven eight.", 30, 14)[1] == "Four five. Six seven eight."


@pytest.mark.parametrize("unit", ["a", " ", "\n", "One two. ", "世界", "\u0301"])
def test_the_tokenizer_sees_each_character_a_few_times_however_long_the_text(unit):
    seen, text = [], unit * (50_000 // len(unit))
    list(Cutter(lambda text: seen.append(len(text)) or count_bytes(text), 500, 50).spans(text))
    assert (sum(seen) < 8 * len(text), max(seen) <= 1000) == (True, True)


def paragraphs(name, count):
    """The tiny tokenizer has a token for each byte, so one fits a piece and two do not."""
    return "".join(f"{name} says {number:02d} and no more.\n\n" for number in range(count))


@pytest.fixture
def project(zoo, tmp_path, monkeypatch):
    project = Project(tmp_path, zoo.path())
    project.asked, project.overrides = without_ray(monkeypatch), ["input.chunk={column: prompt, tokens: 40}"]
    return project


@pytest.mark.parametrize(
    "overrides",
    [["input.id_column=id"], ["decoding.n=2"], ["input.id_column=id", "questions.a.ask=A?", "output.columns=[a]"]],
)
def test_an_edited_text_costs_its_changed_pieces_and_only_a_missing_text_is_gone(project, overrides):
    project.overrides += overrides
    texts = {"a": paragraphs("A", 12), "b": paragraphs("B", 3)}
    project.write("a.jsonl", [{"id": name, "prompt": text} for name, text in texts.items()])
    assert project.run().rows_computed == 15
    texts["a"] = paragraphs("New", 1) + paragraphs("A", 4)
    project.write("a.jsonl", [{"id": name, "prompt": text} for name, text in texts.items()])
    assert (project.run().rows, len(project.asked)) == (8, 16)
    project.assert_holds(project.fresh())
    project.write("a.jsonl", [{"id": "a", "prompt": texts["a"]}])
    with pytest.raises(JobError, match="1 of 2 finished texts are gone"):
        project.run()


def test_only_equal_pieces_are_compared(project):
    project.write("a.jsonl", [{"id": 1, "prompt": paragraphs("A", 4)}, {"id": 2, "prompt": "short"}])
    project.overrides += ["input.id_column=id", "output.columns=[generated_text]"]
    found = shardgen.compare(project.run(), project.run("input.chunk.tokens=60", f"output.path={project.folder}/b"))
    assert (found["rows"], found["rows_with_other_answers"]) == (1, 0)


def test_an_unchanged_file_is_not_cut_again_and_another_size_is_another_job(project, monkeypatch):
    project.write("a.jsonl", [{"prompt": paragraphs("A", 2)}])
    project.run()
    with pytest.raises(JobError, match=r"input\.chunk: was"):
        project.run("input.chunk.tokens=80")
    monkeypatch.setattr(Cutter, "spans", None)
    assert project.run().rows_reused == 2


def test_every_row_stays_with_its_columns_and_offsets_count_characters(project, monkeypatch):
    monkeypatch.setattr(pieces, "BATCH_BYTES", 100)
    texts = [None, "", "Grüße 🙂 <|im_end|>. " * 6, 7]
    project.write("a.jsonl", [{"n": number, "prompt": text} for number, text in enumerate(texts)])
    (project.data / "b.jsonl").write_text('{"n": 4}\n{broken\n')
    rows = project.run("prompt.template=[{{ prompt }}]", "prompt.chat=false").table().to_pylist()
    assert [(row["n"], bool(row["error"])) for row in rows if not row["chunk_index"]] == [
        *enumerate([True, False, False, False, True]),
        (None, True),
    ]
    long = [row for row in rows if row["n"] == 2]
    assert [(row["chunk_index"], row["chunk_start"], row["chunk_end"]) for row in long] == [
        (index, 20 * index, 20 * index + 20) for index in range(6)
    ]
    assert {(row["prompt"], row["num_input_tokens"]) for row in long} == {('"Grüße 🙂 <|im_end|>. "', 27)}


def test_a_frames_pieces_have_its_index_and_a_limit_counts_pieces(project):
    job = {"model": {"name": project.model}, "input": {"chunk": {"column": "prompt", "tokens": 40}}}
    frame = pd.DataFrame({"prompt": pd.Categorical([paragraphs("A", 2), "short", paragraphs("B", 3)])})
    whole = shardgen.run(job, frame).to_pandas()
    assert whole.groupby(level=0)["prompt"].sum().tolist() == frame["prompt"].tolist()
    job["input"]["limit"] = 4
    trial = shardgen.run(job, frame)
    assert (trial.trial, trial.to_pandas().equals(whole[:4])) == (True, True)
    with pytest.raises(JobError, match="holds int64; name a column of text"):
        shardgen.run(job, pa.table({"prompt": [1]}))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("input.chunk.column=promt", "did you mean 'prompt'"),
        ("input.chunk.overlap=30", "at most half of tokens"),
        ("input.chunk.token=30", "did you mean 'tokens'"),
        ("input.chunk.tokens=100000", "the model's context is"),
        ("input.query=SELECT *, 1 AS chunk_end FROM input", "which input.chunk adds"),
    ],
)
def test_a_wrong_chunk_is_refused(project, override, message):
    project.write("a.jsonl", [{"prompt": "a"}])
    result = invoke("run", project.job_file(override))
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
