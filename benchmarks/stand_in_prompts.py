"""A prompt worker that stands for a cluster's worth of them, for `benchmarks.driver`."""

from array import array
from typing import Any

import numpy as np

from cachelib.tokens import TOKEN_BYTES
from pipeline.prompts.prompt import Prompt
from pipeline.resume.journal import DESTINATION
from pipeline.run.requests import Built, RequestRecipe, RequestService, Wanted, Work
from pipeline.sources.source import Rows
from workers.protocol.wire import ORDER, PREFIX, SUFFIX, Shard, compressed, num_shared_bytes


class ReplayedPrompts(RequestService):
    """Tokenises each distinct `text` once, and gives every row with that text those tokens and its own number.

    So the driver sends and gets as much as with a real worker, and no two prompts are equal.
    """

    def __init__(self, recipe: RequestRecipe, probe: Work, expected: list[bytes]) -> None:
        super().__init__(recipe, probe, expected)
        self._example = self.build(probe).requests[:1]
        self._prefix = self._example.objects[0, PREFIX]
        first, second = self._tokens(1, "a"), self._tokens(2, "a")
        self._number_at = num_shared_bytes(first, second) // TOKEN_BYTES * TOKEN_BYTES
        self._before_number = first[len(self._prefix) : self._number_at]
        self._after_number: dict[str, bytes] = {}  # by text

    def serve(self, work: Work) -> Any:
        shard = Shard.joined([self._requests(wanted, rows) for wanted, rows in work.unread])
        digests = [row.to_bytes(16) for row in shard.rows.tolist()]
        return compressed(Built(shard, digests, np.empty(0, DESTINATION), [], 0, 0))

    def _requests(self, wanted: Wanted, rows: Rows) -> Shard:
        suffixes = list(map(self._suffix, rows.table["id"].to_pylist(), rows.table["text"].to_pylist()))
        lengths = (len(self._prefix) + np.array(list(map(len, suffixes)))) // TOKEN_BYTES
        shard = self._example[np.zeros(len(wanted), np.intp)]
        shard.objects[:, SUFFIX] = shard.objects[:, ORDER] = np.array(suffixes, object)
        shard.numbers["row"] = shard.notes["position"] = wanted["position"]
        shard.numbers["num_input_tokens"] = shard.notes["num_input_tokens"] = lengths
        return shard

    def _suffix(self, number: int, text: str) -> bytes:
        if text not in self._after_number:
            self._after_number[text] = self._tokens(0, text)[self._number_at + TOKEN_BYTES :]
        return self._before_number + str(number).encode("utf-32-le") + self._after_number[text]

    def _tokens(self, number: int, text: str) -> bytes:
        ((prompt, _),) = self._prompts[0].build([{"id": number, "text": text}])
        assert isinstance(prompt, Prompt)
        return array("i", prompt.tokens).tobytes()
