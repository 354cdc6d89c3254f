import itertools
import json
import re
import shutil
from dataclasses import replace
from datetime import datetime

import pandas as pd
import pytest

import shardgen
from pipeline.output import shards as shard_files
from pipeline.run import plan, session
from pipeline.sources import discovery
from shardgen import Job, JobError, RunError
from tests.support import kills
from tests.support.commands import invoke
from tests.support.projects import rows
from tests.support.stand_in import FLAKY_CHUNK_TOKENS, StandIn, text_of
from workers.protocol.requests import Sample

SAMPLED = ["decoding.temperature=1", "decoding.n=2"]
WITH_ID = ["input.id_column=id"]
LABELS = ["task=label", "label.choices=[a,b]", "label.reference_column=known"]


def run_shards(project, total, *overrides, only=None):
    return [project.run(f"input.shard={number}/{total}", *overrides) for number in only or range(total)]


def merge(project, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(session, "connect", None)
        return invoke("merge", project.out, *arguments)


def assert_merges(project, *overrides):
    result = merge(project)
    assert result.exit_code == 0, result.stderr
    project.assert_holds(project.fresh(*overrides))


def assert_refused(project, *texts):
    before, result = project.files(), merge(project)
    assert result.exit_code == 2
    assert all(text in result.stderr for text in texts), result.stderr
    assert project.files() == before
    return result.stderr


def write_files(project, count, size=3):
    """Some prompts have copies in other files."""
    for file in range(count):
        numbers = range(file * size, (file + 1) * size)
        project.write(f"{file:02}.jsonl", [{"id": number, "prompt": f"text {number % 17:02}"} for number in numbers])


def labelled(numbers):
    return [{"id": n, "prompt": f"[{n % 7 / 2}, 1] {n}", "known": "ab"[n % 7 < 4]} for n in numbers]


@pytest.mark.parametrize(("num_files", "overrides"), [(12, []), (12, SAMPLED), (2, [*SAMPLED, *WITH_ID])])
def test_merged_shards_equal_one_run_and_are_topped_up(project, asked, num_files, overrides):
    project.overrides = overrides
    write_files(project, num_files, 36 // num_files)
    first = [summary.table()["id"].to_pylist() for summary in run_shards(project, 3)]
    assert sorted(number for ids in first for number in set(ids)) == list(range(36))
    assert all(first)
    assert_merges(project)

    project.write("00b.jsonl", rows(range(100, 110)))
    again = run_shards(project, 3)
    assert sum(summary.rows_computed for summary in again) == 10
    assert [[number for number in each.table()["id"].to_pylist() if number < 100] for each in again] == first
    assert_merges(project)

    project.write("99.jsonl", rows(range(200, 204)))
    assert project.run().rows_computed == 4
    asked.clear()
    run_shards(project, 2)
    assert not asked
    assert_merges(project)


def test_a_shard_opens_only_its_own_files_wherever_they_are_mounted(project, monkeypatch):
    write_files(project, 12)
    opened, real = [], discovery.open_file
    monkeypatch.setattr(discovery, "open_file", lambda file, *more: opened.append(file.path) or real(file, *more))
    for number in range(3):
        mount = shutil.copytree(project.data, project.folder / f"mount-{number}")
        project.run(f"input.shard={number}/3", f"input.path={mount}")
    assert sorted(path[-8:] for path in opened) == sorted(path.name for path in project.data.iterdir())
    assert merge(project, f"input.path={project.data}").exit_code == 0
    project.assert_holds(project.fresh())


def test_a_column_that_only_other_shards_files_have(project):
    write_files(project, 8)
    project.write("00.jsonl", [{"id": 0, "prompt": "text", "note": "x"}])
    project.overrides = ["prompt.template={{ prompt }}{% if note %}!{% endif %}"]
    run_shards(project, 2)
    assert_merges(project)


def test_shards_that_start_together_see_one_date_and_one_dtype(project, asked, monkeypatch):
    (template := project.folder / "t.jinja").write_text("{{ strftime_now('%Y') }} {{ messages[0].content }}")
    project.overrides = [f"prompt.chat_template={template}"]
    project.write("a.jsonl", rows(range(12)))
    years, real = itertools.count(2001), shard_files.agree
    monkeypatch.setattr(plan, "datetime", type("Clock", (), {"now": lambda: datetime(next(years), 1, 1)}))

    def after_another_shard(*arguments):
        monkeypatch.setattr("pipeline.run.shard.agree", real)
        run_shards(project, 2, only=[1])
        monkeypatch.setattr(StandIn, "ready", lambda self, ready=StandIn.ready: replace(ready(self), dtype="bfloat16"))
        (project.out / "_shards/_dtype-2.json").rename(project.folder / "dtype")
        monkeypatch.setattr("pipeline.run.shard.agree", as_it_loads)
        return real(*arguments)

    def as_it_loads(*arguments):
        (project.folder / "dtype").rename(project.out / "_shards/_dtype-2.json")
        return real(*arguments)

    ready = StandIn.ready
    monkeypatch.setattr("pipeline.run.shard.agree", after_another_shard)
    with pytest.raises(RunError, match="chose bfloat16, and another shard's chose float32"):
        run_shards(project, 2, only=[0])
    monkeypatch.setattr(StandIn, "ready", lambda self: replace(ready(self), dtype=self._settings.dtype))
    run_shards(project, 2, only=[0])
    assert {text_of(request)[:4] for request in asked} == {"2002"}
    assert merge(project).exit_code == 0
    assert json.loads((project.out / "_job.json").read_text())["first_run_at"].startswith("2002")


def test_a_merge_names_the_shard_that_it_cannot_take(project, monkeypatch, zoo):
    project.write("a.jsonl", rows(range(30)))
    assert "has no shards" in invoke("merge", project.out).stderr
    run_shards(project, 3, only=[0, 2])
    assert "0/3" not in assert_refused(project, "shard 1/3 is missing")
    run_shards(project, 2, only=[0])
    assert_refused(project, "shard 1/2 is missing", "also has shards out of 3")
    run_shards(project, 3, only=[0])
    assert "1/3: not started" in invoke("status", project.out).stdout
    assert not kills.run_until(project, monkeypatch, 6, "input.shard=1/3")
    assert_refused(project, "shard 1/3 is unfinished")
    for other in ("prompt.system=Hi", f"model.name={zoo.path(max_position_embeddings=2048)}", "decoding.n=2"):
        run_shards(project, 3, other, "output.overwrite=true", only=[1])
        assert_refused(project, "shard 1/3 is of a different job or model")
    run_shards(project, 3, "output.overwrite=true", only=[1])
    assert "ready to merge" in invoke("status", project.out).stdout

    project.write("b.jsonl", rows([30]))
    named = assert_refused(project, "has no answer for 1 rows")
    assert [f"shard {n}/3" in named for n in range(3)] == [bool(s.rows_computed) for s in run_shards(project, 3)]
    assert_merges(project)
    assert ": succeeded" in invoke("status", project.out).stdout
    with pytest.raises(JobError, match="different job"):
        run_shards(project, 4, "prompt.system=Hi")


def test_a_shard_that_was_killed_in_the_middle_of_a_proposal_holds_nothing_up(project, monkeypatch):
    monkeypatch.setattr(shard_files, "PAUSE_SECONDS", 0)
    project.write("a.jsonl", rows(range(6)))
    (project.out / "_shards").mkdir(parents=True)
    for name, half in {"_split-2.json": "", "_split-2.1.json": '{"first_run', "_dtype-2.json": "{"}.items():
        (project.out / "_shards" / name).write_text(half)
    run_shards(project, 2)
    assert_merges(project)
    assert len(list(project.out.glob("_shards/*.json"))) == 5


def test_a_killed_merge_resumes(project, monkeypatch):
    project.overrides = SAMPLED
    project.write("a.jsonl", rows(range(12)))
    run_shards(project, 2)
    expected = project.fresh()
    monkeypatch.setattr(session, "connect", None)
    monkeypatch.setattr(project, "run", lambda: shardgen.merge(project.out))
    for writes in itertools.count(0, 2):  # each goes on from the last
        if kills.run_until(project, monkeypatch, writes):
            break
    assert writes > 4
    project.assert_holds(expected)


def test_a_merge_keeps_transient_errors_for_a_later_run_and_needs_no_weights(project, asked):
    project.model = str(shutil.copytree(project.model, project.folder / "model"))
    project.write("a.jsonl", [*rows(range(30)), {"id": 30, "prompt": "FLAKY"}])
    run_shards(project, 2, f"engine.chunk_tokens={FLAKY_CHUNK_TOKENS}")
    (weights := project.folder / "model/model.safetensors").rename(project.folder / "away")
    assert shardgen.merge(project.out).rows_failed == 1
    (project.folder / "away").rename(weights)
    assert project.run().rows_computed == 1
    project.assert_holds(project.fresh())


def test_the_fit_the_scores_and_the_export_are_made_at_the_merge(project):
    export = project.folder / "labels.csv"
    project.overrides = [*LABELS, "label.calibrate=references"]
    project.write("a.jsonl", labelled(range(90)))
    query = "export.query=SELECT id FROM output WHERE predicted_label = 'a'"
    run_shards(project, 2, f"export.path={export}", query)
    assert not export.exists()
    assert_refused(project, "shardgen merge OUTPUT JOB")
    assert merge(project, project.job_file(f"export.path={export}", query)).exit_code == 0
    whole = project.run(f"output.path={project.folder}/whole")
    project.assert_holds(whole.table().to_pylist())
    merged = json.loads((project.out / "_summary.json").read_text())
    assert (merged["metrics"], merged["labels"]["correction"]) == (whole.metrics, whole.labels["correction"])
    assert len(pd.read_csv(export)) == whole.labels["counts"]["a"]


def test_a_follow_up_of_a_calibrated_label_waits_for_the_merge(project, asked):
    team = ["questions.team={ask: Which, choices: [a, b], calibrate: prior}"]
    why = "questions.why={after: team, when: team == 'a', ask: Why, temperature: 1}"
    project.write("a.jsonl", labelled(range(40)))
    with pytest.raises(JobError, match="needs the rows of all shards"):
        run_shards(project, 2, *team, why)
    run_shards(project, 2, *team)
    assert_merges(project, *team)
    asked.clear()
    run_shards(project, 2, *team, why)
    assert {request.choices for request in asked} == {None}
    assert_merges(project, *team, why)


def test_a_question_that_only_some_shards_were_asked_before(project):
    project.write("a.jsonl", rows(range(10)))
    run_shards(project, 2, "questions.q={ask: First}", only=[1])
    run_shards(project, 2, "questions.q={ask: Second}", "output.redo=q")
    assert_merges(project, "questions.q={ask: Second}")


@pytest.mark.parametrize("question", [[], ["questions.q={ask: Why}"]])
def test_a_higher_limit_computes_only_the_answers_that_were_cut_off(project, asked, monkeypatch, question):
    def samples(_, request):
        length = min(int(re.search(r"text\D*(\d+)", text_of(request))[1]), limit := request.decoding.max_new_tokens)
        return [Sample("x" * length, [5] * length, "length" if length == limit else "stop")]

    monkeypatch.setattr(StandIn, "_samples", samples)
    project.overrides = question
    project.write("a.jsonl", rows(range(1, 11)))
    run_shards(project, 2, "decoding.max_new_tokens=4")
    assert project.run("decoding.max_new_tokens=6").rows_computed == 7
    assert sum(summary.rows_computed for summary in run_shards(project, 2, "decoding.max_new_tokens=8")) == 5
    assert_merges(project, "decoding.max_new_tokens=8")


def test_a_run_without_shards_takes_their_answers_and_prune_deletes_them(project):
    project.write("a.jsonl", rows(range(20)))
    (shard,) = run_shards(project, 2, only=[0])
    assert invoke("prune", project.out).exit_code == 2
    assert project.run().rows_computed == 20 - shard.rows
    assert "1 merged shards" in invoke("prune", project.out).stdout
    assert not (project.out / "_shards").exists()
    project.assert_holds(project.fresh())


def test_the_merge_guards_against_lost_rows(project):
    project.write("a.jsonl", rows(range(20)))
    run_shards(project, 2)
    assert_merges(project)
    project.write("a.jsonl", rows(range(10)))
    run_shards(project, 2)
    assert_refused(project, "10 of 20 finished rows are gone")
    assert merge(project, "output.removed_rows=move").exit_code == 0
    assert len(project.removed()) == 10
    project.write("a.jsonl", rows(range(9)))
    project.run("output.removed_rows=drop")
    assert not project.holds_text("text 9")


@pytest.mark.parametrize(
    "overrides",
    [
        ["input.query=SELECT * FROM input ORDER BY id DESC"],
        ["input.chunk={column: prompt, tokens: 8}", *WITH_ID, *SAMPLED],
        ["output.columns=[generated_text]"],
    ],
)
def test_with_other_keys(project, overrides):
    project.write("a.jsonl", [{"id": number, "prompt": f"a longer text, number {number}"} for number in range(9)])
    run_shards(project, 12 if "output" in overrides[0] else 2, *overrides)  # some of 12 are empty
    assert_merges(project, *overrides)


def test_a_sweep_and_a_frame(project):
    frame = pd.DataFrame(rows(range(10)))
    job = {"model": {"name": project.model}, "sweep": {"prompt.system": ["A", "B"]}}
    for number in range(2):
        shardgen.run(job | {"input": {"shard": f"{number}/2"}, "output": {"path": project.out}}, frame)
    assert "ready to merge" in invoke("status", project.out).stdout
    merged = shardgen.merge(project.out, data=frame)
    for name, summary in shardgen.run(job, frame).items():
        assert merged[name].to_pandas().equals(summary.to_pandas())


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"shard": "8/8"}, "count from 0"), ({"shard": 3}, "such as 0/8"), ({"shard": "0/2", "limit": 5}, "a trial")],
)
def test_a_wrong_shard(keys, message):
    with pytest.raises(JobError, match=message):
        Job(model={"name": "m"}, input=keys, output={"path": "out"})
