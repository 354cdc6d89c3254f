"""A user's own metric."""

import importlib
import os
import sys

import pytest

from jobs.scoring import answers
from shardgen import JobError
from tests.jobs.scoring.test_eval import scored
from tests.support.commands import invoke
from tests.support.projects import rows

SAMPLES = ["B one", "A two", "A three", "A four", "B five"]


def same_letter(prediction, reference):
    return prediction[0] == reference[0]


def starts_with(prediction, reference):
    return prediction.startswith(reference)


def by_row(prediction, reference, row):
    return prediction[0] == reference == row["answer"]


def is_big(prediction, row):
    return row["size"] > 1


def majority(checker, **keys):
    return scored(["A"], SAMPLES, n=5, metrics=[f"{__name__}:{checker}", "majority_vote"], **keys)[1]["majority_vote"]


def test_samples_that_it_finds_equal_vote_together():
    assert majority("same_letter") == 1


@pytest.mark.parametrize("checker", ["starts_with", "by_row"])
def test_one_that_cannot_compare_samples_needs_an_extraction_to_vote(checker):
    with pytest.raises(JobError, match=r"set eval\.extract"):
        majority(checker)
    assert majority(checker, extract="^.") == 1


def test_it_may_take_the_whole_row_and_no_reference(project, asked):
    project.overrides = ["task=eval", "decoding.max_new_tokens=1", "output.columns=[id, is_big]"]
    project.overrides += [f"eval.metrics=[{__name__}:is_big, pass@1]"]
    for size in (1, 2):
        project.write("a.jsonl", rows(range(2), size=size))
        summary = project.run()
        assert summary.table()["is_big"].to_pylist() == [size - 1] * 2
        assert summary.metrics["pass@1"]["value"] == size - 1
    assert len(asked) == 2
    assert "is_big" in invoke("compare", project.out, project.out).stdout


@pytest.mark.parametrize("is_imported", [False, True])
def test_an_edit_of_its_file_is_seen_in_the_same_process(project, asked, monkeypatch, is_imported):
    def write(value):
        file.write_text(f"def mine(prediction, reference):\n    return {value}\n")
        os.utime(file, (1, 1))  # the bytecode cache cannot tell the versions apart

    file = project.folder / "edited_metric.py"
    monkeypatch.syspath_prepend(project.folder)
    monkeypatch.delitem(sys.modules, file.stem, raising=False)
    write(7)
    if is_imported:
        importlib.import_module(file.stem)
    project.overrides = ["task=eval", "decoding.max_new_tokens=1", "eval.metrics=[edited_metric:mine]"]
    project.write("a.jsonl", rows([0], answer="x"))
    for value in (0, 1):
        write(value)
        assert project.run().metrics["mine"]["value"] == value
    assert len(asked) == 1


def test_scores_that_other_rules_gave_are_made_again(project, asked, monkeypatch):
    project.overrides = ["task=eval", "decoding.max_new_tokens=1"]
    project.write("a.jsonl", rows([0], answer="never said"))
    with monkeypatch.context() as earlier:
        earlier.setattr(answers, "RULES", answers.RULES - 1)
        earlier.setattr(answers, "_score", lambda *_: 1.0)
        assert project.run().table()["exact_match"].to_pylist() == [1]
    assert (project.run().table()["exact_match"].to_pylist(), len(asked)) == ([0], 1)
