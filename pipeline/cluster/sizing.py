"""How many actors to ask for, with what resources, and how many of those the nodes have free."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from pipeline.spec.resources import ClusterSpec

# Beyond this, more threads on one step are taken to gain less than another actor would.
MAX_CPUS_PER_ACTOR = 16
MAX_CPUS_PER_GPU_ACTOR = 4
PROCESS_BYTES = 2 << 30  # torch, activations and a small KV cache
RELEASE_SECONDS = 30  # a process that holds a GPU's memory takes some seconds to end


@dataclass(frozen=True)
class Node:
    total: Mapping[str, float]
    free: Mapping[str, float]
    id: str = ""
    sockets: int = 1  # known only of this machine


@dataclass(frozen=True)
class ActorSize:
    cpus: float
    gpus: float = 0
    accelerator_type: str | None = None

    def __str__(self) -> str:
        gpus = f"{self.gpus:g} {self.accelerator_type + ' ' if self.accelerator_type else ''}GPU and "
        return f"{gpus if self.gpus else ''}{self.cpus:g} CPU"

    def count_in(self, resources: Mapping[str, float]) -> int:
        if self.accelerator_type and f"accelerator_type:{self.accelerator_type}" not in resources:
            return 0
        counts = [_whole(resources.get("CPU", 0) / self.cpus)] if self.cpus else []
        if self.gpus > 1:
            counts.append(_whole(resources.get("GPU", 0) / self.gpus))
        elif self.gpus:  # a fraction never spans two GPUs
            whole, rest = divmod(resources.get("GPU", 0), 1)
            counts.append(int(whole) * _whole(1 / self.gpus) + _whole(rest / self.gpus))
        return min(counts)

    def released_on(self, node: Node, count: int) -> Node:
        """The node once so many actors have left it."""
        held = {"CPU": self.cpus * count, "GPU": self.gpus * count}
        free = {name: min(node.free.get(name, 0) + amount, node.total.get(name, 0)) for name, amount in held.items()}
        return replace(node, free={**node.free, **free})


@dataclass(frozen=True)
class ActorPlan:
    count: int
    size: ActorSize
    room: int  # how many the cluster holds as it is now, with nothing else running
    weight_bytes: int
    is_elastic: bool  # nodes that join get actors too
    max_count: int  # that the job has rows for
    places: Mapping[str, int]  # by node, as it is now

    def places_on_empty(self, node: Node) -> int:
        return _places(self.size, Node(node.total, node.total), self.weight_bytes)


def plan_actors(spec: ClusterSpec, nodes: list[Node], weight_bytes: int, num_rows: int) -> ActorPlan:
    gpus = spec.gpus_per_actor
    if gpus == "auto":
        gpus = 1 if spec.accelerator_type or any(node.total.get("GPU") for node in nodes) else 0
    size = _gpu_size(spec, nodes, gpus) if gpus else _cpu_size(spec, nodes, weight_bytes)
    return plan_with_size(size, spec, nodes, weight_bytes, num_rows)


def plan_with_size(
    size: ActorSize, spec: ClusterSpec, nodes: list[Node], weight_bytes: int, num_rows: int
) -> ActorPlan:
    places = [_places(size, node, weight_bytes) for node in nodes]
    return ActorPlan(
        count=max(min(sum(places), num_rows), spec.min_actors) if spec.actors == "auto" else spec.actors,
        size=size,
        room=sum(size.count_in(node.total) for node in nodes),
        weight_bytes=weight_bytes,
        is_elastic=spec.actors == "auto",
        max_count=num_rows,
        places={node.id: count for node, count in zip(nodes, places, strict=True)},
    )


def _gpu_size(spec: ClusterSpec, nodes: list[Node], gpus: float) -> ActorSize:
    cpus: float | str = spec.cpus_per_actor
    if isinstance(cpus, str):
        gpu_alone = ActorSize(0, gpus, spec.accelerator_type)
        shares = [node.free.get("CPU", 0) / count for node in nodes if (count := gpu_alone.count_in(node.free))]
        # Rounded down, to 0 if need be: a GPU must not stand idle for want of a CPU.
        cpus = min(int(min(shares, default=1)), MAX_CPUS_PER_GPU_ACTOR)
    return ActorSize(cpus, gpus, spec.accelerator_type)


def _cpu_size(spec: ClusterSpec, nodes: list[Node], weight_bytes: int) -> ActorSize:
    if spec.cpus_per_actor != "auto":
        return ActorSize(spec.cpus_per_actor)
    wanted = spec.min_actors if spec.actors == "auto" else spec.actors

    def merit(size: ActorSize) -> tuple[int, float, float]:
        places = sum(_places(size, node, weight_bytes) for node in nodes)
        within_sockets = sum(node.sockets * int(node.total.get("CPU", 0) / node.sockets // size.cpus) for node in nodes)
        count = places if spec.actors == "auto" else min(places, wanted)
        return min(places, wanted), min(count, within_sockets) * min(size.cpus, MAX_CPUS_PER_ACTOR), size.cpus

    max_cpus = max(int(node.free.get("CPU", 0)) for node in nodes)
    # Enough actors; then the most cores in use, each actor's on one socket; then the fewest copies of the weights.
    return max(map(ActorSize, range(1, max(max_cpus, 1) + 1)), key=merit)


def _places(size: ActorSize, node: Node, weight_bytes: int) -> int:
    places = size.count_in(node.free)
    if size.gpus:
        return places
    return min(places, max(1, int(node.total.get("memory", 0) // (weight_bytes + PROCESS_BYTES))))


def _whole(quotient: float) -> int:
    return int(quotient + 1e-6)  # 1 / 0.1 must count as 10


class ReleasedRoom:
    """Counts the resources of released actors as free before Ray does."""

    def __init__(self) -> None:
        self._expected: dict[str, Node] = {}
        self._until = 0.0

    def expect(self, nodes: list[Node]) -> None:
        """`nodes` are as they will be once the released actors have ended."""
        self._expected, self._until = {node.id: node for node in nodes}, time.monotonic() + RELEASE_SECONDS

    def forget(self) -> None:
        """New actors take the room."""
        self._expected = {}

    def added_to(self, nodes: list[Node]) -> list[Node]:
        if time.monotonic() > self._until:
            return nodes
        return [_with_more_free(node, self._expected.get(node.id, node)) for node in nodes]


def _with_more_free(node: Node, expected: Node) -> Node:
    more = {name: amount for name, amount in expected.free.items() if amount > node.free.get(name, 0)}
    return replace(node, free={**node.free, **more})
