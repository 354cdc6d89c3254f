"""Each question is answered and scored as by a job that asks it alone."""

import json

import pytest

from shardgen import compare
from tests.support.commands import invoke

SCHEMA = {
    "type": "object",
    "properties": {"size": {"enum": [7]}, "box": {"type": "object", "properties": {"is_open": {"enum": [True]}}}},
    "required": ["size", "box"],
    "additionalProperties": False,
}
SCHEMA["properties"]["box"] |= {"required": ["is_open"], "additionalProperties": False}
ROWS = [
    {"prompt": f"{number}: {'a long passage. ' * 6}", "known": known, "half": number % 2}
    for number, known in enumerate(["red", "green", "red", None])
]
ORDER = f"questions.order={json.dumps({'ask': 'JSON?', 'json_schema': SCHEMA})}"


def column(rows, name):
    return [row[name] for row in rows]


def test_every_answer_is_that_of_a_plain_job_and_the_row_is_computed_once(project):
    project.write("a.jsonl", ROWS)
    questions = {
        "colour": {"ask": "{{ choices | join('/') }}?", "choices": ["red", "green"], "reference_column": "known"},
        "story": {"ask": "Tell", "temperature": 1, "logprobs": True},
        "best": {"ask": "Best", "num_beams": 2, "reference_column": "known", "metrics": "token_f1"},
        "code": {"ask": "Code", "regex": "[a-z]{3}"},
    }
    summary = project.run(f"questions={json.dumps(questions)}", "decoding.max_new_tokens=5", "eval.group_column=half")
    found = summary.table().to_pylist()
    assert summary.table().column_names[3:] == [
        *("colour", "colour_confidence", "colour_probabilities", "colour_accuracy", "colour_error"),
        *("story", "story_logprobs", "story_error", "best", "best_prediction", "best_token_f1", "best_error"),
        *("code", "code_error"),
    ]
    assert summary.prompt_tokens_computed < 0.4 * summary.prompt_tokens

    def alone(ask, *keys):
        return project.run(
            f"prompt.template={{{{ prompt }}}}\n\n{ask}", f"output.path={project.folder}/{ask[:3]}", *keys
        )

    keys = "task=label", "label.choices=[red, green]", "label.reference_column=known", "eval.group_column=half"
    labelled = alone("red/green?", *keys)
    assert column(found, "colour") == labelled.table()["predicted_label"].to_pylist()
    assert column(found, "colour_confidence") == labelled.table()["confidence"].to_pylist()
    figures = summary.questions["colour"]
    assert (figures["labels"], figures["metrics"], figures["groups"]) == (
        labelled.labels,
        labelled.metrics,
        labelled.groups,
    )
    for name, key in [("story", "temperature=1"), ("best", "num_beams=2"), ("code", "regex=[a-z]{3}")]:
        plain = alone(questions[name]["ask"], "decoding.max_new_tokens=5", f"decoding.{key}").table()
        assert column(found, name) == plain["generated_text"].to_pylist()
        assert summary.questions[name]["rows_cut_off"] == plain["finish_reason"].to_pylist().count("length")
    report = (project.out / "_report.html").read_text()
    assert all(f">{name}</h2>" in report for name in questions)


@pytest.mark.parametrize(
    "reference",
    ["{size: size, box.is_open: open}", "whole"],
)
def test_each_field_of_a_schema_has_its_score(project, reference):
    known = [("7", "TRUE"), ("8", "true"), ("", "false"), ("", "")]
    objects = [
        {"size": 7, "box": {"is_open": True}},
        {"size": 8, "box": {"is_open": True}},
        {"box": {"is_open": False}},
    ]
    texts = [*map(json.dumps, objects), None]
    records = zip(ROWS, known, texts, strict=True)
    project.write(
        "a.jsonl", [row | {"size": size, "open": is_open, "whole": text} for row, (size, is_open), text in records]
    )
    project.run(ORDER)
    summary = project.run(ORDER, f"questions.order.reference_column={reference}")
    found, figures = summary.table().to_pylist(), summary.questions["order"]
    assert (summary.rows_computed, found[0]["order"], column(found, "order_exact_match")) == (
        0,
        objects[0],
        [1, 0, 0, None],
    )
    assert (list(figures["metrics"]), figures["rows_unscored"]) == (["exact_match"], 1)
    size, is_open = figures["fields"]["size"], figures["fields"]["box.is_open"]
    assert (size["metrics"]["accuracy"]["value"], is_open["metrics"]["accuracy"]["value"]) == (1 / 2, 2 / 3)
    assert is_open["labels"] == {
        "counts": {"false": 0, "true": 4},
        "confusion": {"false": {"true": 1}, "true": {"true": 2}},
    }
    assert "order.box.is_open" in (project.out / "_report.html").read_text()


def test_a_cut_off_schema_leaves_the_other_answers_and_details_can_be_listed(project):
    project.overrides = [ORDER, "questions.order.max_new_tokens=2", "questions.colour={ask: Colour, choices: [a, b]}"]
    project.write("a.jsonl", ROWS)
    result = invoke("run", project.job_file())
    assert (result.exit_code, "order: 4 computed, 4 failed" in result.stdout) == (3, True)
    summary = project.run("output.columns=[colour, order, order_generated_text, order_error_kind]")
    row = summary.table().to_pylist()[0]
    assert (summary.rows_computed, row["order"], row["order_error_kind"]) == (0, None, "invalid_output")
    assert row["colour"] in ("a", "b")
    assert len(row["order_generated_text"]) == 2


def test_worked_examples_are_each_questions_own(project):
    (project.folder / "worked.csv").write_text("prompt,known,why\nsky,green,grass\n")
    project.overrides = [
        f"prompt.few_shot.path={project.folder}/worked.csv",
        "questions.colour={ask: Colour, choices: [red, green], reference_column: known}",
        "questions.why={ask: Why, few_shot_answer: why, max_new_tokens: 2}",
    ]
    project.write("a.jsonl", ROWS[:1])
    _, first, second, *_ = invoke("plan", project.job_file()).stdout.split("---")
    assert ("green" in first, "grass" in first, "green" in second, "grass" in second) == (True, False, False, True)
    project.run()
    (project.folder / "worked.csv").write_text("prompt,known,why\nsky,green,leaves\n")
    assert "output.redo=[why]" in invoke("run", project.job_file()).stderr


def test_two_runs_are_compared_by_question(project):
    project.overrides = [ORDER, "questions.story={ask: Tell, temperature: 1, max_new_tokens: 4}"]
    project.write("a.jsonl", [row | {"size": 7} for row in ROWS])
    project.overrides += ["questions.order.reference_column={size: size}"]
    other = project.run(
        "questions.story.seed=1",
        "questions.more.ask=More",
        "questions.more.max_new_tokens=1",
        f"output.path={project.folder}/other",
    )
    found = compare(project.run(), other)
    assert {name: figures["rows_with_other_answers"] for name, figures in found["questions"].items()} == {
        "order": 0,
        "story": 4,
    }
    assert found["questions"]["order"]["metrics"]["size.accuracy"]["b"] == 1
    assert "not asked in both: more" in str(found)
