"""A prompt worker's service, in this process, against the prompts that the driver builds itself."""

import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile

from jobs.tasks.registry import make_task
from pipeline.cluster.prompt_workers import PromptWorkers
from pipeline.run.feed import read_batches
from pipeline.run.plan import RunPlan
from pipeline.run.requests import RequestService, WantedRow, Work
from pipeline.storage.store import Store
from shardgen import Job
from tests.support.models import downloaded
from tests.support.projects import Project


class LocalWorkers(PromptWorkers):
    """Gets all that it knows through pickle, and starts after `unreachable` is gone."""

    def __init__(self, unreachable=None):
        super().__init__()
        self.unreachable, self.started, self.num_rows = unreachable, None, 0

    @property
    def max_calls(self):
        return 2 if self._arguments else 0

    def submit(self, rows):
        return self._arguments and pickle.dumps(rows)

    def result(self, call):
        if not self.started:
            if self.unreachable:
                shutil.rmtree(self.unreachable)
            self.started = RequestService(*pickle.loads(self._arguments))
        self.num_rows += len(pickle.loads(call).read(self.started.reader))
        return self.started.serve(pickle.loads(call))


@pytest.fixture
def project(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.run.chunks.CHUNK_ROWS", 2)
    project = Project(tmp_path, zoo.path())
    project.overrides = ["cluster.prompt_workers=1"]
    return project


def plan_of(project, *overrides):
    return RunPlan(Job(**project.settings(*overrides)), make_task, None, Store(str(project.out)))


def fed(plan, workers=None):
    """The requests with the rows that they answer, and the rows that failed."""
    requests, failures = [], []
    for batch in read_batches(plan.prepared, plan.resume, workers):
        for request, destination in zip(batch.requests.requests(), batch.requests.notes, strict=True):
            comparable = replace(request, encoder_inputs=[each.key for each in request.encoder_inputs])
            requests.append((comparable, [each.item() for each in (destination, *batch.repeats.get(request.row, ()))]))
        failures += zip(batch.failed.tolist(), batch.errors, strict=True)
    return requests, sorted(failures, key=lambda failure: failure[0])


@pytest.mark.parametrize(
    "task",
    [
        ["decoding={temperature: 1, n: 2, max_new_tokens: 9}", "prompt.few_shot.answer=answer"],
        ["task=label", "label={choices: [aye, nay], reference_column: answer}"],
        ["task=eval", "eval={choices_column: options, reference_column: answer}"],
        ["task=eval", "eval={metrics: [exact_match, 'operator:eq']}", "decoding.max_new_tokens=9"],
    ],
)
def test_a_worker_that_cannot_reach_the_jobs_files_builds_the_same_requests(project, tmp_path, task):
    (side := tmp_path / "side").mkdir()
    (side / "chat.jinja").write_text("{% for m in messages %}<|turn|>{{ m.content }}{% endfor %}<|turn|>")
    (side / "worked.jsonl").write_text('{"prompt": "Wet?", "answer": "aye", "options": ["aye", "nay"]}\n')
    prompts = ["a", "b", "c", None, "</s> 世界", "long " * 200, "d", "e"]
    project.write("a.jsonl", [{"prompt": text, "answer": "aye", "options": ["aye", "nay"]} for text in prompts])
    keys = f"prompt={{chat_template: {side}/chat.jinja, truncate: prompt, few_shot: {{path: {side}/worked.jsonl}}}}"
    plan, workers = plan_of(project, keys, *task), LocalWorkers(side)
    requests, failures = fed(plan, workers)
    assert (requests, failures) == fed(plan)
    assert (len(requests), len(failures), workers.num_rows) == (7, 1, 6)


def test_the_driver_reads_audio_files_and_a_worker_decodes_them(project, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.run.chunks.CHUNK_ROWS", 3)
    (clips := tmp_path / "clips").mkdir()
    for number in range(4):
        soundfile.write(clips / f"{number}.flac", np.sin(np.arange(4000) / (number + 2)), 8000)
    (clips / "4.flac").write_text("no audio")
    project.write("a.jsonl", [{"audio": f"{clips}/{number}.flac"} for number in range(6)])
    project.model = downloaded("openai/whisper-tiny")
    project.overrides.append(f"prompt.media_roots={clips}")
    plan, workers = plan_of(project), LocalWorkers(clips)
    expected = fed(plan)
    assert fed(plan, workers) == expected
    assert [error.message.split(" /")[0] for _, error in expected[1]] == ["cannot decode", "there is no file"]
    assert workers.num_rows == 3


def test_rows_that_differ_but_give_one_prompt_are_asked_once(project):
    project.write("a.jsonl", [{"text": text} for text in ("a", "b", "c", "d", "C", "D")])
    requests, _ = fed(plan_of(project, "prompt.template='{{ text | lower }}'"), LocalWorkers())
    assert [[row[0] for row in rows] for *_, rows in requests] == [[0], [1], [2, 4], [3, 5]]


@pytest.mark.parametrize(("count", "min_tokens", "num_rows"), [("auto", 10_000, 0), ("auto", 100, 8), (0, 100, 0)])
def test_only_a_large_job_uses_workers(project, monkeypatch, count, min_tokens, num_rows):
    monkeypatch.setattr("pipeline.run.feed.MIN_TOKENS_FOR_WORKERS", min_tokens)
    project.write("a.jsonl", [{"prompt": f"text {number}"} for number in range(10)])
    fed(plan_of(project, f"cluster.prompt_workers={count}"), workers := LocalWorkers())
    assert workers.num_rows == num_rows


def test_a_worker_that_builds_other_prompts_than_the_driver_refuses_to_serve(project):
    project.write("a.jsonl", [{"prompt": "a"}])
    prepared = plan_of(project).prepared
    ours, theirs = (Work(rows=[(WantedRow(0, range(1), b"", 0), {"prompt": text})]) for text in "ab")
    with pytest.raises(ValueError, match="other prompts than the driver"):
        RequestService(prepared.request_recipe(), theirs, prepared.request_maker.build(ours).digests)
