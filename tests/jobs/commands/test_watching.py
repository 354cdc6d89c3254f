import json
import sys
from dataclasses import replace

import pytest

import shardgen
from pipeline.resume import scan, snapshot
from tests.support import kills
from tests.support.commands import execute, invoke
from tests.support.projects import Project, rows
from tests.support.stand_in import FLAKY_CHUNK_TOKENS, StandIn, without_ray

LABELS = ["task=label", "label.choices=[a,b]"]


@pytest.fixture
def project(zoo, tmp_path, monkeypatch):
    without_ray(monkeypatch)
    monkeypatch.setattr(scan, "PART_ROWS", 8)
    return Project(tmp_path, zoo.path())


def to_label(numbers):
    """A quarter get the label b."""
    return [{"id": number, "prompt": f"[{0 if number % 4 == 0 else 2}, 1] {number}"} for number in numbers]


@pytest.mark.parametrize("overrides", [LABELS, ["questions.team={ask: Which, choices: [a, b]}"]])
def test_peek_has_every_answer_that_a_killed_run_saved_once(project, monkeypatch, overrides):
    project.overrides = overrides
    project.write("a.jsonl", to_label(range(24)))
    counts = []
    for writes in (4, 5, 7, 7, 9):  # each run goes on from the last
        kills.run_until(project, monkeypatch, writes)
        before, found = project.files(), shardgen.peek(project.out)
        assert project.files() == before
        figures = found.get("questions", {"team": found})["team"]
        assert f"already done: {figures['answers']};" in shardgen.plan(project.settings())
        counts.append(figures["answers"])
    assert counts[-1]
    project.run()
    assert "labels: a 75.0%, b 25.0%" in invoke("peek", project.out).stdout


def test_peek_counts_errors_and_cut_off_answers_and_escapes_text(project, monkeypatch):
    real = StandIn._samples

    def two_cut_off(_, request):
        return [replace(sample, finish_reason="length") if request.row < 2 else sample for sample in real(request)]

    monkeypatch.setattr(StandIn, "_samples", two_cut_off)
    project.write("a.jsonl", [*rows(range(6)), {"id": 6, "prompt": "FLAKY"}, {"id": 7, "prompt": "\x1b[2J\n> hi"}])
    project.run(f"engine.chunk_tokens={FLAKY_CHUNK_TOKENS}", "output.columns=[prompt]", "output.prefix=my_")
    text = invoke("peek", project.out, "--rows", 1).stdout
    assert "8 answers: 1 (12.5%) failed, 2 (25.0%) cut off" in text
    assert "1  worker: flaked" in text
    assert "  prompt: \\x1b[2J\\n> hi\n> generated_text: " in text
    assert text.count("---") == 1


def test_peek_reads_again_when_a_run_replaces_the_parts(project, monkeypatch):
    project.write("a.jsonl", rows(range(8)))
    project.run()
    real = snapshot._evenly_spread

    def after_a_run(*arguments):
        monkeypatch.setattr(snapshot, "_evenly_spread", real)
        project.write("a.jsonl", rows(range(-1, 8)))
        project.run()
        return real(*arguments)

    monkeypatch.setattr(snapshot, "_evenly_spread", after_a_run)
    assert shardgen.peek(project.out)["answers"] == 9
    part = shardgen.peek(project.out, limit=8)
    assert (part["answers"], part["has_read_all"]) == (1, False)


def test_peek_at_the_shards_of_a_sweep_needs_no_torch(project):
    project.write("a.jsonl", to_label(range(12)))
    for shard in ("0/2", "1/2"):
        project.run(*LABELS, "sweep.prompt.system=[A, B]", f"input.shard={shard}")
    program = "import sys; sys.modules['torch'] = None; from shardgen.__main__ import main; main()"
    result = execute(sys.executable, "-c", program, "peek", project.out, "--json")
    assert [run["labels"] for run in json.loads(result.stdout)["runs"].values()] == [{"a": 9, "b": 3}] * 2


def test_plan_estimates_from_a_trial_of_the_same_job(project):
    project.write("a.jsonl", rows(range(100, 140)))
    assert "no estimate" in shardgen.plan(project.settings())
    project.run("input.sample=4")
    summary = json.loads((path := project.out / "_summary.json").read_text())
    actors = [{"node_id": "n", "gpu_ids": [gpu], "max_sequences": 1} for gpu in "01"]
    path.write_text(json.dumps(summary | {"generation_seconds": 3600, "actors": actors}))
    text = shardgen.plan(project.settings("cluster.actors=6"))
    assert "about 3 h on 6 actor(s), plus loading the model; 18 GPU hours" in text
    assert "rests on a trial, which computed 4 rows in 60 min on 2 actor(s) with 2 GPU(s)" in text
    assert "too short" in text
    assert "rests on a trial" in shardgen.plan(project.settings("input.shard=0/2"))
    assert "no estimate" in shardgen.plan(project.settings("prompt.system=Hi", "output.overwrite=true"))
