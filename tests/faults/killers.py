"""Counts the points at which a process or its actors could die, and kills at the chosen ones."""

import os
import shutil
import signal
import sys

from aiobotocore.client import AioBaseClient

from pipeline.cluster.actor import Actor
from tests.support.stand_in import text_of

S3_CHANGES = {"PutObject": "write", "CopyObject": "copy", "DeleteObject": "delete", "DeleteObjects": "delete"}
DISK_CHANGES = {
    "open": "write",
    "os.rename": "rename",
    "os.link": "link",
    "os.remove": "delete",
    "os.rmdir": "delete",
    "os.mkdir": "mkdir",
    "os.chmod": "chmod",
}


class ProcessKiller:
    """Sends this process SIGKILL before, during or after a change to the files under `root`."""

    def __init__(self, patch, root, point, random, note):
        self.num_points, self._root, self._point, self._random, self._note = 0, root, point, random, note
        self._copy = shutil.copyfileobj
        real_call = AioBaseClient._make_api_call

        async def call_s3(client, operation, keys):
            if operation in S3_CHANGES:
                self._reach(f"before a {S3_CHANGES[operation]}", keys.get("Key", ""))

            return await real_call(client, operation, keys)

        patch.setattr(AioBaseClient, "_make_api_call", call_s3)
        patch.setattr(shutil, "copyfileobj", self._copy_in_halves)
        sys.addaudithook(self._audit)

    def end(self):
        """Every other change is followed by the point before the next one."""
        self._reach("after the last change", "")

    def _audit(self, event, arguments):
        if event not in DISK_CHANGES:
            return
        path = str(arguments[1 if event in ("os.rename", "os.link") else 0])
        is_in_rmtree = DISK_CHANGES[event] == "delete" and arguments[1] != -1  # the path is then relative
        is_read = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_read or not (is_in_rmtree or path.startswith(self._root)):
            return
        if event == "os.mkdir" and os.path.isdir(path):
            return
        if event == "os.remove" and not is_in_rmtree and not os.path.exists(path):
            return
        self._reach(f"before a {DISK_CHANGES[event]}", path)

    def _copy_in_halves(self, source, target, *arguments):
        if (path := str(getattr(target, "path", ""))).startswith(self._root):
            if self.num_points == self._point:
                content = source.read()
                target.write(content[: int(len(content) * self._random.choice([0, self._random.random()]))])
                target.flush()
            self._reach("in a write", path)
        self._copy(source, target, *arguments)

    def _reach(self, moment, path):
        self.num_points += 1
        if self.num_points - 1 == self._point:
            self._note(point=self._point, moment=moment, where=path.removeprefix(self._root))
            os.kill(os.getpid(), signal.SIGKILL)


class ActorKiller:
    """Kills or freezes an actor just after the driver has sent it a call. Without a `simulation`, it is a process."""

    def __init__(self, patch, points, random, note, simulation):
        self.num_points, self._points, self._random, self._note = 0, points, random, note
        self._simulation, self._struck, self._lone_rows = simulation, set(), set()
        for method in (Actor.start_loading, Actor.exchange):

            def send(actor, argument, real=method):
                real(actor, argument)
                self._reach(actor)

            patch.setattr(Actor, method.__name__, send)

    def _reach(self, actor):
        if actor.is_loading and self._random.random() < 0.7:  # or most of a small job's points would be there
            return
        self.num_points += 1
        held = actor.held.requests
        if self.num_points - 1 not in self._points or actor in self._struck:
            return
        if self._simulation and actor.handle not in self._simulation.actors:
            return
        # A row whose actor dies twice while it is alone there is taken for the cause, and becomes an error row.
        if len(held) == 1 and (held.rows[0] in self._lone_rows or "POISON" in text_of(held.requests()[0])):
            return
        self._lone_rows.update(held.rows if len(held) == 1 else ())
        self._struck.add(actor)
        ways = ["killed", "killed", *["frozen"] * (not actor.is_loading)]
        ways += ["killed after its reply", "lost with its node", "cut off"] * bool(self._simulation)
        way = self._random.choice(ways)
        self._strike(actor, way)
        self._note(victim="actor", moment=way + " while loading" * actor.is_loading, where=f"{len(held)} rows held")

    def _strike(self, actor, way):
        if not self._simulation:
            os.kill(actor.location["pid"], signal.SIGSTOP if way == "frozen" else signal.SIGKILL)
        elif way == "frozen":
            actor.handle.freeze()
        elif way == "cut off":
            actor.handle.lose_reply()
        elif way == "lost with its node":
            self._simulation.replace_node(actor.node_id)
        else:
            actor.handle.die(keeps_reply=way != "killed")
