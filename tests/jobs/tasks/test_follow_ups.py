"""Questions with `after` and `when`, and raising `max_new_tokens`. A plain job is the oracle."""

import json

import pytest

from pipeline.run.loop import RunLoop
from shardgen import Job, JobError, run
from tests.jobs.scoring.test_calibration import biased_rows
from tests.support.commands import invoke
from tests.support.projects import rows
from tests.support.stand_in import FLAKY_CHUNK_TOKENS, without_ray

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}<assistant>"
CHAIN = {
    "revise": {"after": "check", "ask": "Mend it.", "max_new_tokens": 4},
    "draft": {"ask": "Draft {{ id }}.", "max_new_tokens": 5, "regex": "[a-z]{3}"},
    "check": {"after": "draft", "ask": "Is {{ draft }} right?", "choices": ["y", "n"]},
}
ROUTED = {
    "team": {"ask": "Which?", "choices": ["a", "b", "c"]},
    "why": {"after": "team", "when": "team == 'b' and id != 3", "ask": "Why {{ team }}?", "reference_column": "known"},
    "more": {"after": "why", "ask": "And {{ id }}?", "choices": ["a", "b", "c"], "reference_column": "known"},
}


def asking(questions, **changes):
    return "questions=" + json.dumps({name: keys | changes.get(name, {}) for name, keys in questions.items()})


@pytest.fixture
def stood_in(project, monkeypatch):
    """The requests that reach an engine without a model."""
    project.write("a.jsonl", biased_rows(40))
    project.overrides = ["input.id_column=id"]
    return without_ray(monkeypatch)


@pytest.mark.parametrize(
    ("is_chat", "family", "max_repeated"), [(True, "llama", 1), (False, "mistral", 1), (True, "qwen3_5_text", 60)]
)
def test_a_follow_up_answers_as_a_plain_job_does(project, zoo, tmp_path, is_chat, family, max_repeated):
    project.model = zoo.path(family)
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    prompt = {"chat_template": str(tmp_path / "chat.jinja"), "system": "Be brief."} if is_chat else {"chat": False}
    project.write("a.jsonl", [{"id": number, "prompt": f"{number} " + "long text " * 8} for number in range(6)])
    summary = project.run(asking(CHAIN), f"prompt={json.dumps(prompt)}")
    written = summary.table().to_pylist()

    def plain(turns_of, **sections):
        conversations = [[f"{row['prompt']}\n\nDraft {row['id']}.", *turns_of(row)] for row in written]
        if is_chat:
            roles = ("user", "assistant") * 3
            messages = [
                [{"role": r, "content": t} for r, t in zip(roles, each, strict=False)] for each in conversations
            ]
            data = [{"messages": each} for each in messages]
        else:
            gaps = ("", "", "\n\n", " ", "\n\n")
            data = [{"prompt": "".join(map(str.__add__, gaps, each))} for each in conversations]
        return run(Job(model={"name": project.model}, prompt=prompt, **sections), data).table()

    def checking(row):
        return [row["draft"], f"Is {row['draft']} right?"]

    checks = plain(checking, task="label", label={"choices": ["y", "n"]})
    assert [row["check_confidence"] for row in written] == pytest.approx(checks["confidence"].to_pylist(), abs=1e-5)
    revised = plain(lambda row: [*checking(row), row["check"], "Mend it."], decoding={"max_new_tokens": 4})
    assert [row["revise"] for row in written] == revised["generated_text"].to_pylist()
    assert summary.prompt_tokens_computed <= sum(revised["num_input_tokens"].to_pylist()) + 6 * max_repeated


def test_a_question_that_is_not_asked_is_null_without_an_error_and_is_not_scored(project, stood_in):
    project.overrides.append("prompt.truncate=prompt")
    summary = project.run(asking(ROUTED))
    written = summary.table().to_pylist()
    wanted = [row for row in written if row["team"] == "b" and row["id"] != 3]
    assert 0 < len(wanted) < 39
    assert len(stood_in) == 40 + 2 * len(wanted)
    for row in written:
        answers = [value for name, value in row.items() if name.startswith(("why", "more")) and "error" not in name]
        assert all((value is None) != (row in wanted) for value in answers)
        assert (row["why_error"], row["more_error"]) == (None, None)
    more = summary.questions["more"]
    assert (more["rows_computed"], more["rows_skipped"], summary.rows_failed) == (len(wanted), 40 - len(wanted), 0)
    assert more["metrics"]["accuracy"]["value"] == pytest.approx(
        sum(row["more_accuracy"] for row in wanted) / len(wanted)
    )
    assert summary.questions["why"]["rows_unscored"] == more["rows_unscored"] == 40 - len(wanted)
    stood_in.clear()
    assert project.run(asking(ROUTED)).rows_computed == len(stood_in) == 0


def test_when_reads_the_row_alone_and_a_null_equals_nothing(project, stood_in):
    project.write("a.jsonl", [{"id": n, "prompt": "x", "lang": lang} for n, lang in enumerate(["en", None, "de"])])
    table = project.run(asking({"gist": {"ask": "Gist?", "when": "lang == 'en'", "n": 2, "temperature": 1}})).table()
    assert [gists and len(gists) for gists in table["gist"].to_pylist()] == [2, None, None]
    assert table["gist_error"].null_count == 3


def test_follow_ups_added_later_read_the_stored_answers_and_redoing_one_redoes_the_rest(project, stood_in):
    project.run(asking({"team": ROUTED["team"]}))
    assert "prompts need earlier answers" in invoke("plan", project.job_file(asking(ROUTED))).stdout
    stood_in.clear()
    num_asked = 40 - project.run(asking(ROUTED)).questions["why"]["rows_skipped"]
    assert len(stood_in) == 2 * num_asked
    project.assert_holds(project.fresh(asking(ROUTED)))
    changed = asking(ROUTED, why={"ask": "How?"})
    with pytest.raises(JobError, match=r"output.redo=\[why\]"):
        project.run(changed)
    stood_in.clear()
    project.run(changed, "output.redo=why")
    assert len(stood_in) == 2 * num_asked
    project.assert_holds(project.fresh(changed))
    with pytest.raises(JobError, match=r'more.after: was "why", is now "team"'):
        project.run(asking(ROUTED, why={"ask": "How?"}, more={"after": "team"}))


def test_rows_that_share_a_first_answer_follow_it_however_far_apart(project, stood_in, monkeypatch):
    monkeypatch.setattr("pipeline.run.feed.BATCH_ROWS", 4)
    monkeypatch.setattr("pipeline.run.chunks.CHUNK_ROWS", 4)
    project.write("a.jsonl", [{"id": number, "prompt": f"text {number % 3}"} for number in range(30)])
    questions = {"one": {"ask": "?"}, "two": {"after": "one", "ask": "{{ id }} {{ one }}"}}
    written = project.run(asking(questions)).table().to_pylist()
    assert len(stood_in) == 3 + 30
    project.write("a.jsonl", [{"id": 29, "prompt": "text 2"}])
    assert project.fresh(asking(questions)) == written[-1:]


def test_what_follows_a_sample_differs_between_equal_rows(project, stood_in):
    project.write("a.jsonl", [{"id": number, "prompt": "same"} for number in range(3)])
    table = project.run(asking({"one": {"ask": "?", "temperature": 1}, "two": {"after": "one", "ask": "!"}})).table()
    assert len(set(table["two"].to_pylist())) == 3


def test_a_failure_passes_down_the_chain_and_is_retried_with_it(project, stood_in):
    project.write("a.jsonl", [*rows(range(3)), {"id": 3, "prompt": "FLAKY"}, {"id": 4}])
    questions = asking(
        {"one": {"ask": "?"}, "two": {"after": "one", "ask": "!"}, "three": {"after": "two", "ask": "."}}
    )
    project.overrides += [questions, "output.max_error_rate=1"]
    errors = project.run(f"engine.chunk_tokens={FLAKY_CHUNK_TOKENS}").table()["three_error"].to_pylist()
    assert errors == [None] * 3 + ["it follows 'one', which failed"] * 2
    stood_in.clear()
    project.run()
    assert len(stood_in) == 3
    project.assert_holds(project.fresh())


@pytest.mark.parametrize("num_settled", [5, 30])
def test_an_interrupted_chain_resumes_and_asks_nothing_twice(project, stood_in, monkeypatch, num_settled):
    expected, total, settled, settle = project.fresh(asking(ROUTED)), len(stood_in), [], RunLoop._settle

    def interrupted(loop, answered):
        if len(settled) >= num_settled:
            raise KeyboardInterrupt
        settle(loop, answered)
        settled.extend(answered.requests.rows)

    with monkeypatch.context() as patch:
        patch.setattr(RunLoop, "_settle", interrupted)
        with pytest.raises(KeyboardInterrupt):
            project.run(asking(ROUTED))
    stood_in.clear()
    project.run(asking(ROUTED))
    assert len(stood_in) == total - len(settled)
    project.assert_holds(expected)


def test_a_follow_up_sees_the_calibrated_label(project, stood_in):
    keys = {"calibrate": "prior", "reference_column": "known", "target_precision": 0.5}
    project.overrides.append(asking(ROUTED, team=keys, why={"when": "team == 'c' and not team_needs_review"}))
    summary = project.run("output.overwrite=true")
    written = summary.table().to_pylist()
    is_asked = [row["why"] is not None for row in written]
    assert is_asked == [row["team"] == "c" and not row["team_needs_review"] for row in written]
    assert sum(is_asked) > summary.questions["team"]["labels"]["uncalibrated"]["counts"]["c"]
    assert (summary.questions["team"]["rows_computed"], len(stood_in)) == (40, 40 + 2 * sum(is_asked))
    project.write("b.jsonl", biased_rows(30, seed=1, first_id=100))
    assert project.run().table().to_pylist()[:40] == written
    project.run("output.refit=true")
    project.assert_holds(project.fresh())


def test_the_job_may_have_keys_that_only_a_calibrated_labels_follow_up_uses(project, stood_in):
    project.overrides.append(asking({name: ROUTED[name] for name in ("team", "why")}, team={"calibrate": "prior"}))
    summary = project.run("decoding.max_new_tokens=7", "eval.group_column=known")
    assert {request.decoding.max_new_tokens for request in stood_in if not request.choices} == {7}
    assert summary.questions["why"]["groups"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"team": {"after": "more"}}, r"makes a cycle \(team follows more follows why follows team\)"),
        ({"why": {"after": "why"}}, "makes a cycle"),
        ({"why": {"after": "taem"}}, "there is no question 'taem'.*team"),
        ({"why": {"n": 2, "temperature": 1}}, "set questions.why.n to 1"),
        ({"why": {"when": "{{ team }}"}}, "without braces"),
        ({"why": {"when": "more == 'a'"}}, "questions.why.when.*'more'"),
        ({"team": {"ask": "{{ why }}"}}, "questions.team.ask.*'why'"),
    ],
)
def test_a_wrong_chain_is_refused(project, stood_in, changes, message):
    with pytest.raises(JobError, match=message):
        project.run(asking(ROUTED, **changes))


STOPS_AT_TIMES = [
    "decoding.temperature=9",
    "decoding.stop=[a,b,c,d,e,f,g,h,i,j,k,l,m,o,p,q,r,s,t]",
    "input.id_column=id",
]


def test_a_higher_limit_computes_only_the_answers_that_were_cut_off(project, asked):
    project.write("a.jsonl", rows(range(12)))
    project.write("b.jsonl", gone := rows(range(12, 16)))
    project.overrides = [*STOPS_AT_TIMES, "output.removed_rows=move"]
    num_cut_off = project.run("decoding.max_new_tokens=4").rows_cut_off
    assert 0 < num_cut_off < 16
    with pytest.raises(JobError, match="a trial cannot raise"):
        project.run("decoding.max_new_tokens=6", "input.limit=2")
    asked.clear()
    (project.data / "b.jsonl").unlink()
    project.run("decoding.max_new_tokens=6")
    assert len(project.removed()) == 4
    project.write("b.jsonl", gone)
    project.run("decoding.max_new_tokens=6", "output.columns=[id]")
    assert len(asked) == num_cut_off
    project.run("decoding.max_new_tokens=9")
    project.assert_holds(project.fresh("decoding.max_new_tokens=9"))
    for overrides in (["decoding.max_new_tokens=6"], ["decoding.max_new_tokens=20", "decoding.seed=1"]):
        with pytest.raises(JobError, match="results of a different job"):
            project.run(*overrides)


def test_a_higher_limit_cuts_long_prompts_anew(project):
    project.write("a.jsonl", [{"prompt": "long " * 2000}, {"prompt": "short"}])
    project.overrides = ["prompt.truncate=prompt", "decoding.regex=a"]
    project.run("decoding.max_new_tokens=4")
    assert project.run("decoding.max_new_tokens=40").rows_computed == 1
    project.assert_holds(project.fresh("decoding.max_new_tokens=40"))


def test_a_questions_higher_limit_also_computes_what_followed_its_cut_off_answers(project, asked):
    project.write("a.jsonl", rows(range(12)))
    project.overrides = STOPS_AT_TIMES
    one, two = {"ask": "?", "max_new_tokens": 4}, {"after": "one", "ask": "!", "max_new_tokens": 2}
    num_cut_off = project.run(asking({"one": one, "two": two})).questions["one"]["rows_cut_off"]
    assert 0 < num_cut_off < 12
    asked.clear()
    raised = {"one": one | {"max_new_tokens": 7}}
    project.run(asking(raised))  # sets the follow-ups aside
    project.run(asking(raised | {"two": two}))
    assert len(asked) == 2 * num_cut_off
    project.assert_holds(project.fresh(asking(raised | {"two": two})))
    with pytest.raises(JobError, match="was 7, is now 4"):
        project.run(asking({"one": one, "two": two}))
    project.run(asking({"one": one, "two": two}), "output.redo=one")
    project.assert_holds(project.fresh(asking({"one": one, "two": two})))
