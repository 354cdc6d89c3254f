"""Kills drivers, merges and actors at seeded points, and compares what comes of it with an undisturbed run.

Each seed is a story, which is told twice: once in peace, and once with up to four kills of each command, and more of
its actors. Every command runs in a fork of this process, which has done the slow imports.
"""

import argparse
import faulthandler
import gc
import json
import multiprocessing
import os
import random
import shutil
import signal
import ssl
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from functools import cache, partial
from pathlib import Path

import tests.conftest  # noqa: F401  (first, since it keeps the libraries on this machine)

# isort: split
import pytest

from jobs.commands.cli import app
from pipeline.cluster.pool import ActorPool
from pipeline.resume import journal, scan, writer
from pipeline.run import chunks, feed
from tests.faults import engine
from tests.faults.killers import ActorKiller, ProcessKiller
from tests.faults.outcome import Outcome
from tests.faults.places import Bucket, Folder, serving_s3
from tests.faults.planted import BUGS
from tests.faults.simulation import Simulation
from tests.faults.stories import Story
from tests.support.models import ModelZoo
from tests.support.ray_cluster import RayCluster, wait_until

LIMIT_SECONDS = {"disk": 120, "s3": 600, "ray": 600}  # for one command, on a busy machine


class Telling:
    """One seed's story, in the folder `work`."""

    def __init__(self, seed, work, model, place, options):
        self._seed, self._work, self._place, self._options = seed, work, place, options
        self.story = Story(seed, model, work / "data", place.root, may_have_poison=options.on != "ray")
        self._random, self.kills = random.Random(f"kills {seed}"), []

    def check(self):
        """Raises `AssertionError`, and leaves the files as they were at that moment."""
        commands, outcomes, ends = self.story.commands, [Outcome({})], []
        self._clear()
        for command in commands:
            ends.append(self._execute(command, "undisturbed"))
            outcomes.append(Outcome(self._place.files()))
            if command.is_whole and command.settings["output"]["removed_rows"] != "keep":
                outcomes[-1].check_has_each_row_once(command)
        self._clear()
        has_same_history, before = True, outcomes[0]
        for number, (command, end) in enumerate(zip(commands, ends, strict=True)):
            following = commands[number + 1 : number + 2]
            may_move_on = command.may_be_abandoned and [each.may_be_abandoned for each in following] == [True]
            if self._disturb(command, end, before, outcomes[number + 1], may_move_on):
                Outcome(self._place.files()).check_equals(outcomes[number + 1], has_same_history)
            else:
                has_same_history = False
            before = Outcome(self._place.files())

    def warm_up(self):
        """In this process, so that no fork has to import anything."""
        self._clear()
        for command in self.story.commands:
            self._write_input(command)
            with pytest.MonkeyPatch.context() as patch, open(os.devnull, "w") as nowhere:
                self._scale_down(patch)
                Simulation(patch, self._random)
                with redirect_stdout(nowhere), redirect_stderr(nowhere):
                    assert not self._invoke(command), f"story {self._seed} fails undisturbed"
                    _shardgen("peek", f"{self._place.root}/out")

    def _disturb(self, command, end, before, after, may_move_on):
        """Returns whether the command was run to its end, rather than given up for the next."""
        choose = self._random
        for attempt in range(choose.choice([1, 2, 3, 4])):
            # A resume has less to do, so its points are drawn from fewer.
            point = int(choose.random() * end["points"] * 0.7**attempt)
            if self._execute(command, f"kill {attempt + 1}", point, self._actor_points(end)):
                break
            Outcome(self._place.files()).check_is_readable(before, after)
        else:
            if may_move_on and choose.random() < 0.4:
                return False
            self._execute(command, "resume", None, self._actor_points(end))
        return True

    def _actor_points(self, end):
        count = self._random.choice([1, 2, 3] if self._options.on == "ray" else [1, 2, 3, 4])
        return {int(self._random.random() * end["actor_points"]) for _ in range(count)}

    def _execute(self, command, label, point=None, actor_points=()):
        """None if the process was killed."""
        self._write_input(command)
        name, notes = "shard" if command.shard else command.name, self._work / "notes.jsonl"
        seed, peeks = self._random.random(), label != "undisturbed" and self._random.random() < 0.3
        notes.write_text("")
        if not (pid := os.fork()):
            try:
                self._redirect(f"{label}: {name} {command.shard or ''}")
                self._child(command, notes, random.Random(seed), peeks, point, actor_points)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        noted = list(map(json.loads, notes.read_text().splitlines()))
        self.kills += [{"victim": name, "attempt": label} | note for note in noted if "moment" in note]
        if status == -signal.SIGKILL and any("point" in note for note in noted):
            return None
        assert status != 1, f"{name} hung ({label})"
        assert not status, f"{name} crashed with status {status} ({label})"
        assert noted, f"{name} raised ({label})"
        assert "code" in noted[-1], f"{name} raised ({label})"
        assert not noted[-1]["code"], f"{name} exited with {noted[-1]['code']} ({label})"
        return noted[-1]

    def _child(self, command, notes, choose, peeks, point, actor_points):
        def note(**fields):
            print(fields, flush=True)
            with notes.open("a") as file:
                file.write(json.dumps(fields) + "\n")

        faulthandler.dump_traceback_later(LIMIT_SECONDS[self._options.on], exit=True)
        patch = pytest.MonkeyPatch()
        self._scale_down(patch)
        if self._options.plant:
            BUGS[self._options.plant](patch)
        for name in ("status", "peek") if peeks else ():
            assert _shardgen(name, f"{self._place.root}/out") in (0, 2)  # 2 if nothing is there yet
        simulation = None if self._options.on == "ray" else Simulation(patch, choose)
        actors = ActorKiller(patch, actor_points, choose, note, simulation)
        process = ProcessKiller(patch, self._place.root, point, choose, note)
        code = self._invoke(command)
        process.end()
        note(code=code, points=process.num_points, actor_points=actors.num_points)

    def _invoke(self, command):
        if command.name != "run":
            return _shardgen(command.name, f"{self._place.root}/out")
        (job := self._work / "job.json").write_text(json.dumps(command.settings))
        return _shardgen("run", str(job))

    def _scale_down(self, patch):
        """So that two dozen rows make several batches, journal segments, parts and commits."""
        choose = random.Random(self._seed).choice
        patch.setattr(ActorPool, "service", engine.SERVICE)
        if self._options.on == "s3":  # where a write takes four slow requests
            patch.setattr(scan, "PART_ROWS", 32)
            patch.setattr(journal, "FLUSH_SECONDS", 6)
            return
        patch.setattr(scan, "PART_ROWS", choose([8, 16, 64]))
        patch.setattr(journal, "FLUSH_ROWS", choose([5, 20]))
        patch.setattr(writer, "COMMIT_SECONDS", choose([0, 1, 5]))
        patch.setattr(chunks, "CHUNK_ROWS", 6)
        patch.setattr(feed, "BATCH_ROWS", choose([6, 100]))

    def _write_input(self, command):
        """A file that stays the same keeps its time, so that a rerun does not read it."""
        for path in (data := self._work / "data").iterdir():
            if path.name not in command.files:
                path.unlink()
        for name, rows in command.files.items():
            text = "".join(json.dumps(row) + "\n" for row in rows)
            if not (data / name).exists() or (data / name).read_text() != text:
                (data / name).write_text(text)

    def _redirect(self, title):
        log = os.open(self._work / "log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        print(f"\n== {title}", flush=True)

    def _clear(self):
        self._place.clear()
        shutil.rmtree(self._work / "data", ignore_errors=True)
        (self._work / "data").mkdir(parents=True)


def _shardgen(*arguments):
    try:
        app(arguments, prog_name="shardgen")
    except SystemExit as end:
        return end.code


def _options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stories", type=int, default=130, help="each has about 17 kills")
    parser.add_argument("--seed", type=int, default=0, help="of the first story")
    parser.add_argument(
        "--on",
        choices=list(LIMIT_SECONDS),
        default="disk",
        help="disk and s3 (moto) simulate Ray, so a seed repeats its kills exactly; ray is real, and writes to disk",
    )
    parser.add_argument("--jobs", type=int, default=2, help="stories at a time")
    parser.add_argument("--plant", choices=list(BUGS), help="a bug, which the check must then find")
    parser.add_argument("--kills", type=Path, help="a file that gets a line of JSON for each story, with its kills")
    return parser.parse_args()


def _warm_up(scratch, model, options):
    ssl.create_default_context = cache(ssl.create_default_context)  # the Hub's client makes one in every fork
    tellings = [Telling(seed, scratch / "warm", model, Folder(scratch / "warm/root"), options) for seed in range(50)]
    for telling in {telling.story.job: telling for telling in tellings}.values():
        telling.warm_up()
    gc.freeze()


def _tell(scratch, model, options, seed):
    """Returns the story's kills, and what went wrong."""
    work = scratch / str(seed)
    telling = Telling(
        seed, work, model, Bucket(f"story-{seed}") if options.on == "s3" else Folder(work / "root"), options
    )
    try:
        telling.check()
    except Exception as error:
        return {"seed": seed, "kills": telling.kills, "failure": f"{error!r:.500}; see {work}"}
    shutil.rmtree(work)
    return {"seed": seed, "kills": telling.kills, "failure": None}


def main():
    options, scratch = _options(), Path(tempfile.mkdtemp(prefix="shardgen-kills-"))
    tempfile.tempdir, os.environ["TOKENIZERS_PARALLELISM"] = str(scratch), "false"  # a killed process tidies nothing
    model, counts, num_failed = ModelZoo(scratch).path(max_position_embeddings=2048), Counter(), 0
    with ExitStack() as stack:
        if options.on == "s3":
            stack.enter_context(serving_s3())
        if options.on == "ray":
            cluster = RayCluster(scratch, f"--num-cpus={2 * options.jobs}", "--include-dashboard=false")
            stack.callback(cluster.close)
            os.environ["RAY_ADDRESS"] = cluster.address
        _warm_up(scratch, model, options)
        tellers = stack.enter_context(multiprocessing.get_context("fork").Pool(options.jobs))
        seeds = range(options.seed, options.seed + options.stories)
        for story in tellers.imap_unordered(partial(_tell, scratch, model, options), seeds):
            counts.update((kill["victim"], kill["moment"]) for kill in story["kills"])
            if story["failure"]:
                num_failed += 1
                print(f"seed {story['seed']}: {story['failure']}", flush=True)
            if options.kills:
                with options.kills.open("a") as file:
                    file.write(json.dumps(story) + "\n")
        if options.on == "ray":
            wait_until(lambda: not cluster.actors())
    for (victim, moment), count in sorted(counts.items()):
        print(f"{count:6}  {victim}: {moment}")
    print(f"{counts.total()} kills in {options.stories} stories, of which {num_failed} failed")
    if not num_failed:
        shutil.rmtree(scratch)
    sys.exit(bool(num_failed))


if __name__ == "__main__":
    main()
