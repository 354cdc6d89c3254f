"""Answers are stored by question: a rerun computes only those that it lacks."""

import json
import shutil

import pytest

import shardgen
from shardgen import JobError
from tests.support.commands import invoke
from tests.support.projects import rows
from tests.support.stand_in import FLAKY_CHUNK_TOKENS, text_of

FIRST = "questions.first={ask: One, temperature: 1}"
SECOND = "questions.second={ask: Two}"
THIRD = "questions.third={ask: Three, temperature: 1, n: 2}"


def asks(asked):
    found = sorted(word for request in asked for word in ("One", "Two", "Three") if word in text_of(request))
    asked.clear()
    return {word: found.count(word) for word in found}


@pytest.mark.parametrize("ids", [[], ["input.id_column=id"]])
def test_adding_dropping_and_topping_up_compute_only_what_is_new(project, asked, ids):
    project.overrides = ids
    project.write("a.jsonl", [*rows(range(5)), {"id": 5, "prompt": "text 0"}])
    project.run(FIRST, SECOND)
    assert asks(asked) == {"One": 6, "Two": 5}
    summary = project.run(THIRD, SECOND, FIRST)
    assert asks(asked) == {"Three": 6}
    assert [figures["rows_computed"] for figures in summary.questions.values()] == [6, 0, 0]
    before = project.parts()
    project.write("b.jsonl", rows([6]))
    assert project.run(THIRD, SECOND, FIRST).rows_computed == 1
    assert asks(asked) == {"One": 1, "Two": 1, "Three": 1}
    assert before.items() <= project.parts().items()
    assert (project.run(FIRST, THIRD).rows_computed, asked) == (0, [])
    project.run(FIRST, THIRD, "questions.third.n=3")
    assert [request.first_sample for request in asked] == [2] * 7
    project.assert_holds(project.fresh(FIRST, THIRD, "questions.third.n=3"))
    alone = project.fresh("prompt.template={{ prompt }}\n\nThree", "decoding.temperature=1", "decoding.n=3")
    assert [text for row in project.listed() for text in row["third"]] == [row["generated_text"] for row in alone]


def test_a_changed_question_is_refused_until_it_is_to_be_redone(project, asked):
    project.overrides = [FIRST, SECOND]
    project.write("a.jsonl", rows(range(3)))
    project.run()
    before, _ = project.files(), asks(asked)
    for change, difference in [
        ("questions.second.ask=Three", 'questions.second.ask: was "Two", is now "Three"'),
        ("decoding.max_new_tokens=9", r"first.max_new_tokens: was 256, is now 9(.|\n)*redo=\[first,second\]"),
        ("prompt.system=Be brief.", "prompt.system"),
        ("questions=null", r'questions: was \["first", "second"\], is now \[\]'),
    ]:
        with pytest.raises(JobError, match=difference):
            project.run(change)
    assert project.files() == before
    for expected in ({"Three": 3}, {}):
        project.run("questions.second.ask=Three", "output.redo=second")
        assert asks(asked) == expected
    project.assert_holds(project.fresh("questions.second.ask=Three"))


def test_a_column_that_one_question_reads_concerns_only_it(project, asked):
    project.overrides = [FIRST]
    project.write("a.jsonl", rows(range(3), note="a"))
    project.run()
    project.overrides += ["questions.second.ask=Two {{ 6 // note | length }}"]
    project.run()
    asked.clear()
    project.write("a.jsonl", [*rows([0], note="a"), *rows([1], note="ab"), *rows([2], note="")])
    summary = project.run()
    assert asks(asked) == {"Two": 1}
    failed = summary.table().to_pylist()[2]
    assert (failed["second"], failed["first_error"], bool(failed["first"])) == (None, None, True)
    assert "division or modulo by zero" in failed["second_error"]
    assert (summary.rows_failed, summary.questions["first"]["rows_failed"]) == (1, 0)
    assert summary.first_error.startswith("second: ")


def test_only_the_answer_that_failed_is_tried_again(project, asked):
    project.overrides = [FIRST, "questions.second.ask=Two FLAKY"]
    project.write("a.jsonl", rows(range(3)))
    assert project.run(f"engine.chunk_tokens={FLAKY_CHUNK_TOKENS}").rows_failed == 3
    asked.clear()
    assert (project.run().succeeded, asks(asked)) == (True, {"Two": 3})


def test_kept_rows_say_what_they_lack_and_find_what_was_set_aside(project, asked):
    project.overrides = ["output.removed_rows=keep", "input.id_column=id"]
    first = "questions.first.ask=One {{ note }}"
    project.write("a.jsonl", [{"id": n, "prompt": "same", "note": {"n": n}} for n in range(6)])
    whole = project.run(FIRST, first, SECOND).table().to_pylist()
    project.write("a.jsonl", [{"id": 0, "prompt": "same", "note": {"n": 0}}])
    asked.clear()
    assert (project.run(THIRD, SECOND).rows_kept, asks(asked)) == (5, {"Three": 1})
    assert [row["second"] for row in project.listed()] == [row["second"] for row in whole]
    assert [row["third"] for row in project.listed()[1:]] == [[None, None]] * 5
    assert "has not been asked" in project.listed()[1]["third_error"]
    project.run(FIRST, first, SECOND)
    assert asked == []
    project.assert_holds(whole)


def test_a_question_finds_its_answers_under_any_name(project, asked):
    project.write("a.jsonl", rows(range(4)))
    project.run("questions={a: {ask: One}, b: {ask: Two}}")
    project.run("questions={a: {ask: Three}}", "output.redo=a")
    for questions in [
        "{renamed: {ask: Three}}",
        "{a: {ask: Two}, b: {ask: One}, c: {ask: Three}}",
        "{a: {ask: One}, b: {ask: Two}, c: {ask: Three}}",
    ]:
        asked.clear()
        project.run(f"questions={questions}")
        assert asked == []
        project.assert_holds(project.fresh(f"questions={questions}"))
    compared = shardgen.compare(project.out, project.folder / "fresh-2")
    assert [found["rows_with_other_answers"] for found in compared["questions"].values()] == [0, 0, 0]


def test_swapped_names_change_the_columns_when_all_are_listed(project):
    project.overrides = ["output.columns=[a, a_error, b, b_error]"]
    project.write("a.jsonl", rows(range(2)))
    project.run("questions={a: {ask: One}, b: {ask: Two}}")
    assert project.run("questions={b: {ask: One}, a: {ask: Two}}").rows_computed == 0
    project.assert_holds(project.fresh("questions={b: {ask: One}, a: {ask: Two}}"))


def test_unreadable_rows_lost_keys_and_an_empty_input(project, asked):
    project.overrides = [FIRST, THIRD, "input.id_column=id", "output.max_error_rate=1"]
    project.write("a.jsonl", [])
    assert project.run().table().column_names == ["first", "first_error", "third", "third_error"]
    project.write("a.jsonl", [*rows(range(3)), {"prompt": "no id"}])
    expected = project.run().table().to_pylist()
    assert expected[3]["first_error"] == expected[3]["third_error"] == "its id, 'id', is null"
    shutil.rmtree(project.out / "_state/keys")
    assert project.run().rows_computed == 0
    project.assert_holds(expected)
    project.write("b.jsonl", rows([1]))
    with pytest.raises(JobError, match="the id 1 appears twice"):
        project.run()


def test_plan_and_status_count_rows(project):
    project.write("a.jsonl", rows(range(4)))
    project.run(FIRST, SECOND)
    status = json.loads(invoke("status", project.out, "--json").stdout)
    assert (status["rows"], status["rows_done"], list(status["summary"]["questions"])) == (4, 4, ["first", "second"])
    planned = invoke("plan", project.job_file(FIRST, SECOND, THIRD)).stdout
    assert "to do by question: first 0, second 0, third 4" in planned
    assert "text 0\n\nThree" in planned


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["questions.id.ask=A"], "questions.id would add the column 'id', which the input has already"),
        (["questions.first_error.ask=A"], "'first_error', which questions.first has already"),
        (["questions.first.choises=[a, b]"], "unknown key 'questions.first.choises'.*did you mean 'choices'"),
        (["questions.first.choices=[a, b]"], "questions.first.temperature does not apply"),
        (["questions.first.top_p=2"], "questions.first.top_p should be less than"),
        (["questions.first.num_beams=2"], "questions.first: beam search does not sample"),
        (["questions.first.reference_column=nope"], "questions.first.reference_column names the column 'nope'"),
        (["questions.first.metrics=bleu"], "metrics applies only to free text with a reference_column"),
        (["questions.first.ask={{ nope }}"], "questions.first.ask"),
        (["questions.second={max_new_tokens: 1}"], "questions.second.ask is required"),
        (["questions.second=Why"], "questions.second is a section of keys"),
        (["questions.first={ask: A, choices: [a, b]}", "decoding.max_new_tokens=3"], "decoding.max_new_tokens does"),
        (["task=eval"], "in place of task"),
        (["output.redo=frist"], "did you mean 'first'"),
    ],
)
def test_a_wrong_job_is_explained(project, overrides, message):
    project.write("a.jsonl", rows(range(2)))
    with pytest.raises(JobError, match=message):
        project.run(FIRST, *overrides)
