"""References that name a choice by its letter or its index."""

import pytest

from jobs.scoring.choices import Numbering
from shardgen import JobError

WORDS, LETTERS, DIGITS = ["x1", "y2", "z3"], ["C", "A", "B"], ["2", "0", "1"]


@pytest.mark.parametrize(
    ("rows", "first_index", "expected"),
    [
        ([("A", WORDS), ("(b)", WORDS), ("1", WORDS), ("3", WORDS)], None, ["x1", "y2", "x1", "z3"]),
        ([("A", WORDS), ("1", WORDS)], 0, ["x1", "y2"]),
        ([("A", WORDS), ("A", LETTERS)], None, ["x1", "C"]),
        ([("x1", WORDS), ("A", LETTERS)], None, ["x1", "A"]),
        ([("0", WORDS), ("0", DIGITS)], None, ["x1", "2"]),
        ([("0", DIGITS), ("1", DIGITS)], None, ["0", "1"]),
        ([(1, WORDS), (3.0, DIGITS)], 1, ["x1", "1"]),
    ],
)
def test_a_column_is_read_by_one_rule(rows, first_index, expected):
    numbering = Numbering.of(rows, "answer", first_index)
    assert [numbering.choice(*row) for row in rows] == expected


@pytest.mark.parametrize(
    ("reference", "first_index", "advice"), [("D", None, "mend it"), ("x", None, "mend it"), (0, 1, "index=0")]
)
def test_a_reference_that_names_no_choice_is_refused(reference, first_index, advice):
    with pytest.raises(JobError, match=advice):
        Numbering.of([(reference, WORDS)], "answer", first_index)


def test_references_from_one_stop_the_job_until_it_says_so(project, asked):
    def accuracies(references, *keys):
        project.write("a.jsonl", [{"prompt": "Q", "options": WORDS, "answer": value} for value in references])
        table = project.run("task=eval", "eval.choices_column=options", "output.removed_rows=drop", *keys).table()
        return table["accuracy"].to_pylist(), WORDS.index(table["prediction"][0].as_py())

    with pytest.raises(JobError, match=r"reference 3, .* set eval\.first_choice_index=1"):
        accuracies([1, 2, 3])
    assert not asked
    for references, first in (([1, 2, 3], 1), ([1, 2], 1), ([1, 2], 0)):
        scores, picked = accuracies([*references, -1], f"eval.first_choice_index={first}")
        assert scores == [*(value - first == picked for value in references), None]
    scores, picked = accuracies("ABC")
    assert scores == [number == picked for number in range(3)]


@pytest.mark.parametrize("references", [[1, 2, 3], "ABC"])
def test_a_label_job_refuses_letters_and_references_from_one(project, asked, references):
    project.write("a.jsonl", [{"prompt": "Q", "known": value} for value in references])
    with pytest.raises(JobError, match="its index from 0"):
        project.run("task=label", f"label.choices={WORDS}", "label.reference_column=known")
    assert not asked
