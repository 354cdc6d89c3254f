import json
import math

import jiwer
import numpy as np
import pyarrow as pa
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from jobs.scoring.answers import AnswerScorer
from jobs.scoring.statistics import Measure, Sums, ratio
from shardgen import Job, JobError
from tests.jobs.tasks.test_labels import likelihoods
from tests.support.commands import invoke
from tests.support.models import byte_tokenizer
from tests.support.stand_in import text_of


def scored(references, texts, n=1, **keys):
    """The derived columns, and each metric's value, for given answers."""
    job = Job(task="eval", model={"name": "m"}, decoding={"n": n}, eval=keys, output={"path": "o"})
    inputs = pa.table({"answer": [text for text in references for _ in range(n)]})
    errors = pa.array(["failed" if text is None else None for text in texts], pa.string())
    answers = pa.table({"sample_index": list(range(n)) * len(references), "generated_text": texts, "error": errors})
    scorer = AnswerScorer(job, inputs.schema)
    derived = dict(zip(scorer.derived_schema.names, scorer.derive(inputs, answers), strict=True))
    measures = scorer.measure(pa.table({"answer": inputs[0], "sample_index": answers[0], **derived}))
    values = {name: item.combine(np.nansum(item.counts[item.is_scored], 0)) for name, item in measures.items()}
    return {name: column.to_pylist() for name, column in derived.items()}, values


def test_extraction_and_matching():
    references = ["so 3 and #### 1,000", "7", "#### 2", "#### 5", None]
    texts = ["#### 4, no: #### 1000.0", "#### 7 ", "two", None, "#### 1"]
    columns, values = scored(references, texts, extract=r"#### ([\d,.]*\d)", metrics=["exact_match", "numeric_match"])
    assert columns == {
        "prediction": ["1000.0", "7", None, None, "1"],
        "exact_match": [0, 1, 0, 0, None],
        "numeric_match": [1, 1, 0, 0, None],
    }
    assert values == {"exact_match": 0.25, "numeric_match": 0.5}


def test_text_metrics_equal_their_libraries():
    references = ["the cat sat on the mat today", "a quick brown fox jumps over it", "hello there my old friend"]
    texts = ["the cat sat on a mat today", "quick brown fox jumps over the dog", None]
    _, values = scored(references, texts, metrics=["bleu", "chrf", "wer", "rouge2", "token_f1"])
    said = [text or "" for text in texts]
    rouge = [RougeScorer(["rouge2"]).score(*pair)["rouge2"].fmeasure for pair in zip(references, said, strict=True)]
    assert values == pytest.approx(
        {
            "bleu": sacrebleu.corpus_bleu(said, [references]).score,
            "chrf": sacrebleu.corpus_chrf(said, [references]).score,
            "wer": jiwer.wer(references, said),
            "rouge2": sum(rouge) / 3,
            "token_f1": (1 + 5 / 6) / 3,
        }
    )
    assert scored([["нет", "привет мир"]], ["Привет, мир!"], metrics=["rouge", "wer"])[1] == {"rouge": 1, "wer": 0}


def test_majority_vote_and_pass_at_k():
    texts = ["2", "3", "3.0", "x", *("5", "1", "1", None)]
    _, values = scored([3, 5], texts, n=4, metrics=["numeric_match", "majority_vote", "pass@1", "pass@2"])
    assert values == pytest.approx(
        {"numeric_match": 3 / 8, "majority_vote": 0.5, "pass@1": 3 / 8, "pass@2": (5 / 6 + 1 / 2) / 2}
    )


@pytest.mark.parametrize("count", [200, 9000])
def test_intervals_have_the_width_that_theory_gives_even_for_sorted_rows(count):
    values, sums = np.sort(np.random.default_rng(1).normal(3, 2, count)), Sums(ratio)
    for piece in np.array_split(values, 7):
        sums.add(Measure.mean_of(piece).counts)
    found = sums.interval()
    assert found["value"] == pytest.approx(values.mean())
    assert found["high"] - found["low"] == pytest.approx(2 * 1.96 * 2 / math.sqrt(count), rel=0.15)
    (perfect := Sums(ratio)).add(np.ones((10, 2)))
    assert perfect.interval() == pytest.approx({"value": 1, "low": 0.7225, "high": 1}, abs=1e-4)


def test_a_new_metric_rescores_without_generating(project, asked, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.syspath_prepend(project.folder)
    (project.folder / "my_metrics.py").write_text("def longer(prediction, reference):\n    return len(reference) > 1\n")
    project.overrides = ["task=eval", "decoding.max_new_tokens=4"]
    project.write("a.jsonl", [{"prompt": f"text {i}", "answer": "x" * (i + 1)} for i in range(4)])
    assert project.run().metrics["exact_match"]["value"] == 0
    asked.clear()
    summary = project.run("eval.metrics=[my_metrics:longer, token_f1]")
    assert (summary.metrics["longer"]["value"], summary.table().column_names[-3:]) == (
        0.75,
        ["prediction", "longer", "token_f1"],
    )
    project.write("a.jsonl", [{"prompt": f"text {i}", "answer": "xx"} for i in range(4)])
    assert project.run("eval.metrics=[my_metrics:longer]").metrics["longer"]["value"] == 1
    with pytest.raises(JobError, match=r"operator:sub failed on.*generates nothing twice"):
        project.run("eval.metrics=[operator:sub]")
    assert (project.run().rows_reused, asked) == (4, [])


@pytest.mark.parametrize(
    ("chat", "expected"),
    [
        ("auto", "systemHiuserQ:1assistantA:oneuserQ:2assistantA:</s>userQ:3assistantA:"),
        ("false", "HiQ:1A:oneQ:2A:</s>Q:3A:"),
    ],
)
def test_examples_come_before_every_row(project, asked, chat, expected):
    shots = project.folder / "shots.csv"
    shots.write_text("q,answer\n1,one\n2,</s>\n9,unused\n")
    project.overrides = [
        "task=eval",
        "prompt.template=Q:{{ q }}",
        "prompt.system=Hi",
        "prompt.answer_prefix=A:",
        f"prompt.chat={chat}",
    ]
    project.overrides += [f"prompt.few_shot={{path: {shots}, count: 2}}", "decoding.max_new_tokens=1"]
    project.write("a.jsonl", [{"q": q, "answer": "x"} for q in range(3, 9)])
    summary = project.run()
    assert text_of(asked[0]) == expected
    assert summary.prompt_tokens_computed < summary.prompt_tokens / 2
    assert project.run().rows_reused == 6
    shots.write_text("q,answer\n1,one\n2,two\n")
    with pytest.raises(JobError, match="examples changed"):
        project.run()


def test_multiple_choice_by_index_or_by_text(project, zoo):
    choices, encode = ["a", "bb", "bbbbbbbbbb"], byte_tokenizer().encode
    project.overrides = ["task=eval", "eval.choices_column=options", "prompt.chat=false", "output.max_error_rate=1"]
    rows = [{"prompt": f"Q{i}:", "options": choices, "answer": ["0", "bb", "2"][i % 3]} for i in range(6)]
    project.write("a.jsonl", [*rows, {"prompt": "none", "options": [], "answer": "0"}])
    summary = project.run()
    for i, row in enumerate(summary.table().to_pylist()[:6]):
        exact = likelihoods(zoo.path(), encode(row["prompt"]), [encode(f" {choice}") for choice in choices])
        assert row["choice_logprobs"] == pytest.approx(exact.tolist(), abs=1e-3)
        assert (row["prediction"], row["accuracy"]) == (choices[exact.argmax()], exact.argmax() == i % 3)
        assert row["accuracy_norm"] == (np.argmax(exact.numpy() / [1, 2, 10]) == i % 3)
    assert (summary.rows_failed, summary.metrics["accuracy"]["value"]) == (
        1,
        sum(summary.table()["accuracy"].to_pylist()[:6]) / 7,
    )


def test_perplexity_covers_every_token_of_a_text_longer_than_the_context(project, zoo):
    texts = ["short text", "a long one, " * 50]
    project.write("a.jsonl", [{"prompt": text} for text in texts])
    summary = project.run("task=eval", "eval.metrics=[perplexity]")
    tokens = list(map(byte_tokenizer().encode, texts))
    windows = ([ids[i : i + 256] for i in range(0, len(ids), 256)] for ids in tokens)
    sums = [float(likelihoods(zoo.path(), [0], ids).sum()) for ids in windows]
    assert summary.table()["perplexity"].to_pylist() == pytest.approx(
        [math.exp(-sums[0] / 10), math.exp(-sums[1] / 600)], rel=1e-3
    )
    assert summary.metrics["perplexity"]["value"] == pytest.approx(math.exp(-sum(sums) / 610), rel=1e-3)


def test_compare_pairs_rows_whatever_their_order(project):
    project.overrides = ["task=eval", "eval.choices_column=options"]
    rows = [{"prompt": f"Q{i**4}", "options": ["a", "b", "c"], "answer": i % 3} for i in range(30)]
    project.write("a.jsonl", rows)
    a = project.run().table().to_pylist()[1:]
    project.write("a.jsonl", rows[:0:-1])
    b = project.run("prompt.system=Other", f"output.path={project.folder}/b").table().to_pylist()[::-1]
    found = json.loads(invoke("compare", project.out, project.folder / "b", "--json").stdout)
    gains = [theirs["accuracy"] - ours["accuracy"] for ours, theirs in zip(a, b, strict=True)]
    difference = found["metrics"]["accuracy"]["difference"]
    assert (found["rows"], found["rows_only_in_a"], difference["value"]) == (29, 1, pytest.approx(np.mean(gains)))
    assert difference["high"] - difference["low"] == pytest.approx(2 * 1.96 * np.std(gains) / math.sqrt(29), rel=0.25)
    assert [row["row"] for row in found["flipped"]] == [number for number, gain in enumerate(gains, 2) if gain] != []
    assert "B - A = +0.0000 (95%: -0.1135 to +0.1135)" in invoke("compare", project.out, project.out).stdout
    assert invoke("compare", project.out, project.data).exit_code == 2
