import json
import shutil

import datasets
import pytest

from shardgen import JobError
from tests.support.stand_in import text_of


def write(project, names, numbers, **columns):
    data = datasets.Dataset.from_dict({"prompt": ["Fine"] * len(numbers), "answer": numbers, **columns})
    data.cast_column("answer", datasets.ClassLabel(names=names)).to_parquet(project.data / "a.parquet")


@pytest.mark.parametrize(
    ("choices", "known"),
    [(["pos", "neg"], ["neg", "pos"]), (["Pos", "Neg"], ["Neg", "Pos"])],
)
def test_the_columns_names_decide_what_its_numbers_mean(project, asked, choices, known):
    write(project, ["neg", "pos"], [0, 1, -1])
    examples = json.dumps({"path": str(shutil.copytree(project.data, project.folder / "worked")), "count": 1})
    keys = ["task=label", f"label.choices={choices}", "label.reference_column=answer", f"prompt.few_shot={examples}"]
    table = project.run(*keys).table()
    picked = table["predicted_label"][0].as_py()
    assert table["accuracy"].to_pylist() == [picked == known[0], picked == known[1], None]
    assert f"assistant{known[0]}" in text_of(asked[0])


@pytest.mark.parametrize("choices", [["positive", "negative"], ["positive", "negative", "so-so"]])
def test_names_that_are_not_the_choices_must_be_paired(project, asked, choices):
    write(project, ["neg", "pos", "so-so"], [0, 1, -1])
    project.overrides = ["task=label", f"label.choices={choices}", "label.reference_column=answer"]
    with pytest.raises(JobError, match="'neg' of 'answer' is not one of") as raised:
        project.run()
    assert not asked
    query = str(raised.value).partition("input.query: ")[2]
    query = query.replace("CHOICE FOR neg", "negative").replace("CHOICE FOR pos", "positive")
    table = project.run(f"input.query={query}").table()
    picked = table["predicted_label"][0].as_py()
    assert table["accuracy"].to_pylist() == [picked == "negative", picked == "positive", None]


def test_in_multiple_choice_they_name_a_choice_or_number_it(project):
    write(project, ["A", "B"], [0, 0], options=[["B", "A"], ["tea", "A"]])
    rows = project.run("task=eval", "eval.choices_column=options").table().to_pylist()
    assert [row["accuracy"] for row in rows] == [rows[0]["prediction"] == "A", rows[1]["prediction"] == "tea"]


def test_an_example_is_answered_with_the_name_and_a_template_sees_the_number(project, asked):
    write(project, ["neg", "pos"], [1])
    examples = json.dumps({"path": str(project.data), "answer": "answer"})
    project.run("prompt.template=Q{{ answer }}", f"prompt.few_shot={examples}", "decoding.max_new_tokens=1")
    assert text_of(asked[0]) == "userQ1assistantposuserQ1assistant"


def test_references_that_are_text_in_some_rows_and_lists_in_others(project):
    project.overrides = ["task=eval", "decoding.max_new_tokens=1"]
    project.write("a.jsonl", [{"prompt": "Q", "answer": answer} for answer in ("yes", ["no", "yes"], ["no"])])
    project.overrides += ["eval.metrics=[tests.jobs.scoring.test_class_labels:is_yes]"]
    assert project.run().table()["is_yes"].to_pylist() == [1, 1, 0]


def is_yes(prediction, reference):
    return float(reference == "yes")
