"""A run is cut off at each of its writes in turn. tests/end_to_end does the same with real signals."""

import errno
import io
import itertools
import json
import os
import shutil
import time

import pyarrow.parquet as pq
import pytest

from pipeline.output import lease
from pipeline.output.lease import Lease, wait_for_turn
from pipeline.resume import scan
from pipeline.storage import store
from pipeline.storage.store import Store
from shardgen import RunError
from tests.support.commands import invoke
from tests.support.kills import run_until
from tests.support.projects import rows
from tests.support.stand_in import text_of

QUESTIONS = ["questions={kept: {ask: A}, changed: {ask: B}, dropped: {ask: C}}"]
OTHER_QUESTIONS = ["questions={new: {ask: D, n: 2}, kept: {ask: A}, changed: {ask: E}}", "output.redo=changed"]


@pytest.mark.parametrize("story", ["first run", "top-up", "keep", "overwrite", "questions"])
@pytest.mark.slow
def test_a_crash_at_any_write_loses_and_repeats_nothing(project, monkeypatch, asked, story):
    project.overrides = ["decoding.temperature=1", "input.id_column=id", "output.removed_rows=move"]
    if story == "questions":
        project.overrides += [*QUESTIONS, "output.columns=[id, dropped]"]
        monkeypatch.setattr(scan, "PART_ROWS", 64)
    project.write("a.jsonl", rows(range(10)))
    project.write("b.jsonl", rows(range(10, 12)))
    old, start = [], project.folder / "start"
    start.mkdir()
    if story != "first run":
        old = project.run().table().to_pylist()
        shutil.copytree(project.out, start, dirs_exist_ok=True)
        project.write("a.jsonl", rows([20, *range(2, 10), 21], added="column"))
    project.overrides += {
        "keep": ["output.removed_rows=keep"],
        "overwrite": ["output.overwrite=true", "decoding.seed=1"],
        "questions": [*OTHER_QUESTIONS, "output.columns=null"],
    }.get(story, [])
    asked.clear()
    expected, reused = project.run().table().to_pylist(), set()
    needed = {text_of(request) for request in asked}
    if story != "keep":
        assert expected == project.fresh()

    for writes in itertools.count():
        shutil.rmtree(project.out)
        shutil.copytree(start, project.out)
        if run_until(project, monkeypatch, writes):
            break
        if (project.out / "_manifest.json").exists():
            ids = [row["id"] for row in project.listed()]
            assert len(ids) == len(set(ids))
        if (project.out / "_SUCCESS").exists():
            assert sorted(pq.read_table(project.out).to_pylist(), key=repr) in (
                sorted(rows, key=repr) for rows in (old, expected)
            )
        asked.clear()
        reused.add(project.run().rows_reused)
        assert {text_of(request) for request in asked} <= needed
        project.assert_holds(expected)
        assert [row["id"] for row in project.removed()] == ([0, 1] if story in ("top-up", "questions") else [])
        assert not [
            path for name in ("journal", "pending", "staged") for path in (project.out / "_state" / name).iterdir()
        ]
    assert writes > 10
    assert len(reused) > 1, "a resumed run kept nothing of the one that was cut off"


def test_a_limit_spares_answers_that_are_in_no_part_yet(project, monkeypatch, asked):
    project.write("a.jsonl", rows(range(7)))
    assert not run_until(project, monkeypatch, 4)
    assert (project.parts(), len(asked)) == ({}, 7)
    assert [project.run(f"input.limit={limit}").rows_computed for limit in (2, "null")] == [0, 0]


def test_a_full_disk_is_explained_and_the_same_command_resumes(project, monkeypatch):
    project.write("a.jsonl", rows(range(20)))
    count, fsync = itertools.count(), os.fsync

    def fill_up(descriptor):
        if next(count) > 8 and os.fstat(descriptor).st_size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(store.os, "fsync", fill_up)
        result = invoke("run", project.job_file())
    assert result.exit_code == 1
    assert "No space left on device" in result.stderr
    assert not (project.out / "_SUCCESS").exists()
    assert project.run().rows_reused == 20
    project.assert_holds(project.fresh())


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path):
    return Store(str(tmp_path / "out") if request.param == "local" else f"{request.getfixturevalue('bucket')}/out")


def test_one_run_holds_a_folder(folder):
    first = Lease(folder, wait_for_turn(folder) + 1)
    with pytest.raises(RunError, match=f"another run is writing.*process {os.getpid()}"):
        wait_for_turn(folder)
    with pytest.raises(RunError, match="another run is writing"):
        Lease(folder, 1)
    first.release("failed")
    Lease(folder, wait_for_turn(folder) + 1).release("succeeded")
    with pytest.raises(RunError, match="another run is writing"):
        Lease(folder, 1)  # it saw an empty folder, long ago


@pytest.mark.parametrize("paused_before", ["put", "promote"])
def test_a_paused_run_cannot_write_beside_its_successor(folder, monkeypatch, paused_before):
    sleeper, real = Lease(folder, 1), getattr(Store, paused_before)

    def wake_up_late(*arguments):
        monkeypatch.setattr(Store, paused_before, real)
        successor = Lease(folder, 2)
        successor.write("_manifest.json", b"new")
        successor.release("succeeded")
        return real(*arguments)

    monkeypatch.setattr(Store, paused_before, wake_up_late)
    for act in (lambda: sleeper.write("_manifest.json", b"stale"), lambda: sleeper.remove(["_manifest.json"])):
        with pytest.raises(RunError, match="another run has taken over"):
            act()
    sleeper.release("failed")
    assert folder.read("_manifest.json") == b"new"
    assert list(folder.sizes("_state/runs")) == ["000002.json"]


def test_a_run_on_another_machine_is_waited_for_until_it_beats_or_its_lease_ends(folder, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.1)
    with monkeypatch.context() as patch:
        patch.setattr(lease, "_machine", lambda: "elsewhere")
        other = Lease(folder, 1)
    with pytest.raises(RunError, match="another run is writing"):
        wait_for_turn(folder)
    other.release("failed")

    monkeypatch.setattr(lease, "LEASE_SECONDS", 1)
    last_beat = {"state": "running", "machine": "elsewhere", "host": "far", "pid": 1, "heartbeat": time.time()}
    folder.put("_state/runs/000001.json", io.BytesIO(json.dumps(last_beat).encode()))
    assert wait_for_turn(folder) == 1
    assert time.time() >= last_beat["heartbeat"] + 0.99
