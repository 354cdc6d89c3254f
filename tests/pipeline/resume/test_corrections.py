"""Rows share an answer only if the model sees the same input, and answers that broke that rule are not kept."""

import json
import logging
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pytest

from pipeline.prompts import template
from pipeline.prompts.chat.format import ChatFormat
from pipeline.resume import keys, row_reader, stored
from shardgen import Job, run
from tests.support.kills import run_until
from tests.support.projects import rows
from tests.support.stand_in import RealEngine, without_ray

GREETING = "To {{ firm | default('you') }}{% if about.note %}: {{ about.note }}{% endif %}"
ITEMS = "{% for key, value in o.items() %}{{ key }}={{ value | default('') }} {% endfor %}"
OBJECTS = [{"A": "cat", "B": "dog"}, {"B": "dog", "A": "cat"}, {"A": 1}, {"A": 1, "B": None}, {"B": 2, "A": 3}]


@contextmanager
def as_format_2(project, monkeypatch, *manifest_edits):
    """Runs write keys without marks."""
    with monkeypatch.context() as older:
        for module in (keys, row_reader):
            for name in ("nan_marks", "order_marks"):
                older.setattr(module, name, lambda rows, *names: np.zeros(len(rows), np.uint64))
        older.setattr(stored, "VERSION_OF_KEYS", b"absent")
        yield older
    manifest = project.out / "_manifest.json"
    for key in ("keys_version", *manifest_edits):
        manifest.write_text(manifest.read_text().replace(f'"{key}"', '"absent"'))


def ask_with(project, source, as_question):
    project.overrides += [f"{'questions.q.ask' if as_question else 'prompt.template'}={json.dumps(source)}"]


@pytest.mark.parametrize("as_question", [False, True])
def test_rows_with_nan_are_computed_again_as_if_it_were_null(project, monkeypatch, caplog, as_question):
    cells = [("A", 1.5), (np.nan, 1.5), ("B", np.nan), (None, 1.5), ("B", None)]
    project.write("a.jsonl", [{"prompt": "Hi", "firm": firm, "about": {"note": note}} for firm, note in cells])
    ask_with(project, GREETING, as_question)
    with as_format_2(project, monkeypatch) as older:
        older.setattr(template, "is_null", lambda value: value is None)
        project.run()
    caplog.set_level(logging.INFO, "shardgen")
    summary = project.run()
    assert (summary.rows_computed, summary.rows_dropped, summary.rows_failed) == (2, 0, 0)
    assert "2 finished rows are computed again, because NaN is now null" in caplog.text
    answers = summary.table().drop_columns(["firm", "about"]).to_pylist()
    assert answers[1:3] == answers[3:]
    assert project.run().rows_computed == 0


@pytest.mark.parametrize("as_question", [False, True])
def test_objects_that_differ_in_key_order_or_null_keys_each_get_their_own_answer(
    project, monkeypatch, caplog, as_question
):
    ask_with(project, ITEMS, as_question)
    for number, value in enumerate(OBJECTS):
        project.write(f"{number}.jsonl", rows([0], o=value))
    column, expected = "q" if as_question else "generated_text", project.fresh()
    assert len({row[column] for row in expected}) == len(OBJECTS)

    with as_format_2(project, monkeypatch):
        assert len(set(project.run().table()[column].to_pylist())) == 3
    caplog.set_level(logging.INFO, "shardgen")
    assert [project.run().rows_computed for _ in range(2)] == [4, 0]
    assert "4 finished rows are computed again, because they shared an answer" in caplog.text
    project.assert_holds(expected)


@pytest.mark.slow
def test_a_shared_answer_is_not_kept_when_the_upgrade_is_cut_off(project, monkeypatch):
    ask_with(project, ITEMS, False)
    project.write("a.jsonl", rows([0], o=OBJECTS[0]))
    project.write("b.jsonl", rows([1], o=OBJECTS[1]))
    expected = project.fresh()
    for writes in range(6, 14):
        with as_format_2(project, monkeypatch):
            project.run("output.overwrite=true")
        assert not run_until(project, monkeypatch, writes)
        project.run()
        project.assert_holds(expected)


def test_the_order_of_a_calls_arguments_counts_and_that_of_a_messages_keys_does_not(project, asked):
    chat = project.folder / "chat.jinja"
    chat.write_text("{% for m in messages %}{{ m.content }}{{ m.tool_calls | default([]) | tojson }}{% endfor %}")
    project.overrides = [f"prompt.chat_template={chat}"]
    question = {"role": "user", "content": "Hi"}

    def conversation(arguments):
        call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
        return {"messages": [question, call, question]}

    project.write("a.jsonl", [{"messages": [question]}, *map(conversation, OBJECTS[:2])])
    assert len(set(project.run().table()["generated_text"].to_pylist())) == 3
    padded = pa.Table.from_pylist([{"messages": [{"name": None, "content": "Hi", "role": "user"}]}])
    assert run(Job(**project.settings("input.path=null", "output.removed_rows=keep")), padded).rows_computed == 0


def test_choices_that_format_1_scored_without_the_templates_space_are_scored_again(project, monkeypatch, caplog):
    without_ray(monkeypatch, RealEngine)
    chat = project.folder / "chat.jinja"
    turns = "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n{% endfor %}"
    chat.write_text(turns + "{% if add_generation_prompt %}Assistant:{% endif %}")
    project.overrides = [f"prompt.chat_template={chat}", "task=label", "label.choices=[ab, cd]"]
    project.write("a.jsonl", rows(range(3)))
    with as_format_2(project, monkeypatch, "may_have_widened_keys") as older:
        older.setattr(ChatFormat, "answer_gap", "")
        before = project.run().table()["confidence"].to_pylist()
    project.write("b.jsonl", rows([3]))
    caplog.set_level(logging.INFO, "shardgen")
    assert [project.run().rows_computed for _ in range(2)] == [4, 0]
    assert "3 finished rows are computed again, because their choices" in caplog.text
    expected = [row["confidence"] for row in project.fresh()]
    assert [row["confidence"] for row in project.listed()] == pytest.approx(expected)
    assert before != pytest.approx(expected[:3])
