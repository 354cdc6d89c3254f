"""Ray, the clock and the driver's threads, simulated in one thread, so that a seed decides all that happens.

The pool, the dispatcher, the loop and the journal are the real ones.
"""

import math
import pickle
from collections import deque
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import ray

from pipeline.cluster import actor, dispatcher, pool, room
from pipeline.cluster.sizing import Node, ReleasedRoom
from pipeline.resume import journal, writer
from pipeline.run import feed, loop, session
from tests.faults.engine import Unordered
from tests.support.stand_in import text_of
from workers.protocol.wire import deserialize_shard, serialize_report

LIMIT_SECONDS = 3600  # on the simulated clock
SLOW_SECONDS = 3.8  # long enough for an idle actor to help, and too short for a story's cluster.hang_seconds


@dataclass(eq=False)
class Call:
    due: float
    value: object = None
    has_failed: bool = False
    is_lost: bool = False  # on its way back


class SimulatedActor:
    def __init__(self, simulation, label_selector):
        self._simulation, self._call, self._is_dead, self.node_id = simulation, None, False, None
        self._barred = label_selector["ray.io/node-id"][len("!in(") : -1].split(",") if label_selector else []
        self._located = Call(math.inf)
        self.locate = SimpleNamespace(remote=lambda: self._send("locate") if self.node_id else self._located)
        for method in ("load", "ready", "reset", "exchange"):
            setattr(self, method, SimpleNamespace(remote=lambda *arguments, name=method: self._send(name, *arguments)))
        simulation.actors.append(self)

    def look_for_room(self):
        simulation = self._simulation
        if free := [node.id for node in simulation.nodes() if node.free["CPU"] and node.id not in self._barred]:
            self.node_id, self._call = simulation.random.choice(free), self._located
            self._call.value = self._locate()
            self._call.due = simulation.now + simulation.random.random()

    def die(self, keeps_reply=False):
        if not self._is_dead:
            self._is_dead = True
            self._simulation.actors.remove(self)
            if self._call and not keeps_reply and self._call.due > self._simulation.now:
                self._call.has_failed = True

    def lose_reply(self):
        self._call.is_lost = True

    def freeze(self):
        self._call.due = math.inf

    def _send(self, name, *arguments):
        choose = self._simulation.random
        seconds = SLOW_SECONDS if choose.random() < 0.03 else choose.uniform(0.01, 0.5)
        self._call = call = Call(self._simulation.now + seconds, has_failed=self._is_dead)
        if not self._is_dead:
            call.value = getattr(self, f"_{name}")(*arguments)
        return call

    def _locate(self):
        return {"node": self.node_id, "node_id": self.node_id, "gpu_ids": []}

    def _load(self, arguments):
        self._engine = Unordered(*pickle.loads(arguments))

    def _ready(self):
        return self._engine.ready()

    def _reset(self):
        self._engine.reset()

    def _exchange(self, shard):
        requests = deserialize_shard(shard)
        if any("POISON" in text_of(request) for request in requests):
            return self.die()
        return serialize_report(self._engine.exchange(requests))


class Simulation:
    can_grow, is_connected = False, True

    def __init__(self, patch, random):
        self.random, self.now = random, 0.0
        self.node_ids, self.actors = [f"node-{number}" for number in range(random.randint(1, 3))], []
        self._cpus = random.randint(1, 2)  # of each node
        self.actor_environment, self.released_room = {}, ReleasedRoom()
        for module in (actor, dispatcher, pool, room, journal, writer, loop):
            patch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now, sleep=self._sleep))
        patch.setattr(feed, "ThreadPoolExecutor", lambda *_: Executor(lambda: True))
        patch.setattr(journal, "ThreadPoolExecutor", lambda *_: Executor(lambda: random.random() < 0.5))
        patch.setattr(session, "connect", lambda: nullcontext(self))
        patch.setattr(pool, "actor_class", lambda: self)
        patch.setattr(actor.Actor, "ping_node", lambda lost: Call(self.now, None, lost.node_id not in self.node_ids))
        patch.setattr(ray, "wait", self._wait)
        patch.setattr(ray, "get", self._get)
        patch.setattr(ray, "kill", SimulatedActor.die)

    def options(self, label_selector, **_):
        return SimpleNamespace(remote=lambda *_: SimulatedActor(self, label_selector))

    def nodes(self):
        cpus = self._cpus
        return [Node({"CPU": cpus}, {"CPU": cpus - len(self.actors_on(each))}, each) for each in self.node_ids]

    def draining_nodes(self):
        return set()

    def actors_on(self, node_id):
        return [each for each in self.actors if each.node_id == node_id]

    def replace_node(self, node_id):
        for each in self.actors_on(node_id):
            each.die()
        self.node_ids[self.node_ids.index(node_id)] += "+"

    def _sleep(self, seconds):
        self.now += seconds

    def _wait(self, calls, num_returns=1, timeout=None):
        for waiting in self.actors_on(None):
            waiting.look_for_room()
        assert self.now < LIMIT_SECONDS, "the run hangs"
        self.now = max(self.now, min([self.now + timeout, *(call.due for call in calls)]))
        ready = [call for call in calls if call.due <= self.now][:num_returns]
        return ready, [call for call in calls if call not in ready]

    def _get(self, call):
        # Ray may not know yet that an actor has died.
        if call.is_lost or (call.has_failed and self.random.random() < 0.3):
            raise ray.exceptions.ActorUnavailableError("the connection was reset", None)
        if call.has_failed:
            raise ray.exceptions.ActorDiedError
        return call.value


class Executor:
    """In place of a thread: its oldest task runs whenever it is looked at and `gets_a_turn` says so."""

    def __init__(self, gets_a_turn):
        self._gets_a_turn, self._tasks = gets_a_turn, deque()

    def submit(self, function, *arguments):
        executor = self

        class Task(Future):
            def done(self):
                executor._take_turn()
                return super().done()

            def result(self):
                while not self.done():
                    pass
                return super().result()

        self._tasks.append((task := Task(), function, arguments))
        self._take_turn()
        return task

    def shutdown(self, **_):
        self._tasks.clear()

    def _take_turn(self):
        if self._tasks and self._gets_a_turn():
            task, function, arguments = self._tasks.popleft()
            try:
                task.set_result(function(*arguments))
            except Exception as error:
                task.set_exception(error)
