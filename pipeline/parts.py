"""Cuts the input into runs of rows, each of which becomes one output file."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from pipeline.errors import BadRowError, first_line
from pipeline.identity import RowIdentities
from pipeline.prompts.prompt import Prompts
from pipeline.sources.source import Rows, Source
from pipeline.task import Outcome, Task
from workers.messages import Request, Result, RowError

PART_ROWS = 4096  # of output, so fewer input rows when each has several samples
PART_BYTES = 32 << 20


@dataclass(eq=False)
class Part:
    """Rows are numbered through the whole input."""

    index: int
    first_row: int
    table: pa.Table
    prompt_lengths: list[int]
    outcomes: dict[int, Outcome] = field(default_factory=dict)

    @property
    def rows(self) -> range:
        return range(self.first_row, self.first_row + self.table.num_rows)

    @property
    def is_complete(self) -> bool:
        return len(self.outcomes) == len(self.rows)


@dataclass
class Batch:
    """Some of a part's rows: requests for the good ones, and the errors of the bad."""

    part: Part
    requests: list[Request] = field(default_factory=list)
    failures: list[Result] = field(default_factory=list)


@dataclass(frozen=True)
class PartReader:
    source: Source
    prompts: Prompts
    task: Task
    id_column: str | None

    def __iter__(self) -> Iterator[Batch]:
        identities, first_row = RowIdentities(self.id_column), 0
        samples = self.task.samples_per_row
        for index, rows in enumerate(_regroup(self.source.read(), PART_ROWS // samples, PART_BYTES // samples)):
            yield from self._batches(Part(index, first_row, rows.table, [0] * len(rows)), rows.faults, identities)
            first_row += len(rows)

    def _batches(self, part: Part, faults: dict[int, str], identities: RowIdentities) -> Iterator[Batch]:
        # Only what the job reads becomes Python values; other columns pass through in Arrow.
        read = part.table.select(sorted({*self.prompts.columns, *filter(None, [self.id_column])}))
        batch, num_bytes = Batch(part), 0
        usable: list[tuple[int, dict[str, Any], bytes]] = []
        for offset, values in enumerate(_python_rows(read)):
            try:
                if offset in faults or isinstance(values, str):
                    raise BadRowError(faults.get(offset, values))
                usable.append((offset, values, identities.identify(values)))
            except BadRowError as error:
                batch.failures.append(Result(part.first_row + offset, RowError("input", str(error))))

        prompts = self.prompts.build([values for _, values, _ in usable])
        for (offset, _, identity), (prompt, num_tokens) in zip(usable, prompts, strict=True):
            row, part.prompt_lengths[offset] = part.first_row + offset, num_tokens
            if isinstance(prompt, RowError):
                batch.failures.append(Result(row, prompt))
                continue
            batch.requests.append(self.task.request(row, prompt, identity))
            # A path in the input can stand for an hour of audio.
            num_bytes += sum(memoryview(source.data).nbytes for source in prompt.sources)
            if num_bytes > PART_BYTES:
                yield batch
                batch, num_bytes = Batch(part), 0
        yield batch


def _python_rows(table: pa.Table) -> list[dict[str, Any] | str]:
    """Each row's values, or why Python cannot hold them (a date in the year 50,000, bad UTF-8)."""
    try:
        return list(table.to_pylist()) if table.num_columns else [{} for _ in range(table.num_rows)]
    except (ValueError, OverflowError) as error:
        if table.num_rows == 1:
            return [f"a value cannot be read: {first_line(error)}"]
        half = table.num_rows // 2
        return _python_rows(table.slice(0, half)) + _python_rows(table.slice(half))


def _regroup(batches: Iterator[Rows], max_rows: int, max_bytes: int) -> Iterator[Rows]:
    tables: list[pa.Table] = []
    faults: dict[int, str] = {}
    num_rows = num_bytes = 0
    for batch in batches:
        row_bytes = batch.table.nbytes // max(len(batch), 1) + 1
        while len(batch):
            count = max(1, min(max_rows - num_rows, (max_bytes - num_bytes) // row_bytes))
            head, batch = batch.slice(0, count), batch.slice(min(count, len(batch)), len(batch))
            tables.append(head.table)
            faults |= {num_rows + row: fault for row, fault in head.faults.items()}
            num_rows, num_bytes = num_rows + len(head), num_bytes + len(head) * row_bytes
            if num_rows >= max_rows or num_bytes + row_bytes > max_bytes:
                yield Rows(pa.concat_tables(tables), faults)
                tables, faults, num_rows, num_bytes = [], {}, 0, 0
    if tables:
        yield Rows(pa.concat_tables(tables), faults)
