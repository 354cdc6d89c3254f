"""Ray counts a killed actor's resources as taken until its process is gone. The next model must not plan by that."""

import time
from dataclasses import replace

from pipeline.cluster.sizing import Node

RELEASE_SECONDS = 30  # a process that holds a GPU's memory takes some seconds to end


class ReleasedRoom:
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
