"""The stand-in engine, as the kill points need it. Real actors import this, so it imports little."""

import random

from tests.support.stand_in import StandIn
from workers.protocol.engine import Report
from workers.protocol.requests import Result

SERVICE = "tests.faults.engine:Unordered"


class Unordered(StandIn):
    """Answers a few of its rows at each call, in a seeded order, so that it always holds some."""

    def __init__(self, settings, placement=None):
        super().__init__(settings, placement)
        self._random = random.Random(0)

    def exchange(self, requests):
        self._waiting += requests
        self._random.shuffle(self._waiting)
        finished = [self._waiting.pop() for _ in range(min(self._random.randrange(5), len(self._waiting)))]
        self._steps += 1
        return Report([Result(request.row, self._answer(request)) for request in finished], steps=self._steps)
