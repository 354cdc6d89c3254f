"""What `run` returns, and `_summary.json` holds."""

import logging
import uuid
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from pipeline.output.reader import read_parts
from pipeline.storage.store import Store

if TYPE_CHECKING:
    import datasets
    import pandas

log = logging.getLogger("shardgen")


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The figures of a run. docs/output.md describes them."""

    output: str
    succeeded: bool
    trial: bool
    rows: int
    rows_computed: int
    rows_reused: int
    rows_failed: int
    rows_cut_off: int
    rows_dropped: int
    rows_kept: int
    errors: dict[str, int]
    first_error: str | None
    prompt_tokens: int
    prompt_tokens_computed: int
    generated_tokens: int
    draft_tokens: int
    draft_tokens_accepted: int
    preemptions: int
    seconds: float
    generation_seconds: float
    actors: list[dict[str, Any]]
    actors_lost: int
    metrics: dict[str, dict[str, float | None]] = field(default_factory=dict)
    groups: dict[str, dict[str, Any]] = field(default_factory=dict)
    rows_unscored: int = 0
    labels: dict[str, Any] = field(default_factory=dict)
    questions: dict[str, dict[str, Any]] = field(default_factory=dict)
    last_computation: dict[str, Any] | None = None
    _store: Store = field(repr=False, compare=False)
    _samples_per_frame_row: int = field(default=1, repr=False, compare=False)
    _positions: list[int | None] | None = field(default=None, repr=False, compare=False)  # of its rows in the frame
    _is_query_of_frame: bool = field(default=False, repr=False, compare=False)

    def table(self) -> pa.Table:
        """The whole output, in input order."""
        return pa.concat_tables(read_parts(self._store))

    def to_pandas(self) -> "pandas.DataFrame":
        """The whole output as a frame. If `data` was a frame, each row has the index of its input row."""
        table = self.table()
        frame = table.to_pandas()
        if self._positions is not None:
            frame.index = self._positions
        elif self._is_query_of_frame and not table.schema.pandas_metadata:
            log.warning("input.query does not pass on the frame's index, so its rows are labelled 'result 0' and so on")
            frame.index = [f"result {row}" for row in range(len(frame))]
        elif not table.schema.pandas_metadata:  # a default index is not stored
            frame.index //= self._samples_per_frame_row
        return frame

    def dataset(self) -> "datasets.Dataset":
        """The whole output as a Hugging Face data set."""
        import datasets

        # Given a fingerprint, `datasets` does not hash the table to make one.
        return datasets.Dataset(self.table(), fingerprint=uuid.uuid4().hex)


class SweepSummary(dict[str, Summary]):
    """Each run's summary, by the name of its folder."""

    def __init__(self, output: str, summaries: dict[str, Summary], settings: dict[str, dict[str, str]]) -> None:
        super().__init__(summaries)
        self.output = output
        self.settings = settings  # for each run, the swept keys' values as text

    @property
    def succeeded(self) -> bool:
        return all(summary.succeeded for summary in self.values())


def summary_record(summary: Summary) -> dict[str, Any]:
    return {key.name: getattr(summary, key.name) for key in fields(summary) if not key.name.startswith("_")}
