"""`export`: writes a query over the finished output to one file, or to a folder of partitions. It needs no model."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa

from pipeline.errors import JobError, first_line, without_credentials
from pipeline.output.job_record import JobRecord
from pipeline.output.lease import Lease
from pipeline.output.reader import read_parts
from pipeline.output.summary import Summary
from pipeline.run.export.formats import check_num_rows, holds_same_rows
from pipeline.run.export.partitions import PartitionedTarget
from pipeline.run.export.record import ExportRecord
from pipeline.run.export.target import Target
from pipeline.sources.combined import Input
from pipeline.sources.source import Rows, Source
from pipeline.sources.sql.query import Query, check_query, run_query
from pipeline.spec.job import Job
from pipeline.spec.output import WHOLE_OUTPUT, ExportSpec
from pipeline.spec.secrets import without_secrets
from pipeline.storage.files import File
from pipeline.storage.store import Store

log = logging.getLogger("shardgen")


class Export:
    def __init__(self, job: Job, spec: ExportSpec, output: Store, schema: pa.Schema | None, inputs: list[File]) -> None:
        """Checks the export and writes nothing. `job` must still name its files, and not have them inlined.

        `schema` is the output's. Without one, this checks only the path, and that the query is well formed.
        """
        self._spec, self._output, self._schema = spec, output, schema or pa.schema([])
        self._query = Query.of_export(spec)
        self._target = _target_of(spec)
        self._target.check_is_apart(job, output, inputs)
        if any(self._target.overlaps(_target_of(other)) for other in job.exports if other is not spec):
            raise JobError(f"export.path ({self._target}) is where another of the job's exports writes; name another")
        self._target.check_is_writable()
        if schema is not None:
            with self._explaining_format():
                self._target.check_columns(check_query(self._query, schema))
        elif not spec.partition_by:  # its format may need an extra
            self._target.check_columns(pa.schema({"text": pa.string()}))
        self._record = ExportRecord(output, self._target.file)
        if not self._record.has(digests := self._target.digests()):
            self._record.follow_move(digests)
            if not self._record.is_known and not spec.partition_by:
                self._recognize_unrecorded(digests)
        self._check_is_own()

    def begin(self, lease: Lease, num_rows: int) -> None:
        """Call before the output changes. It will have at least `num_rows` rows."""
        if self._spec.query == WHOLE_OUTPUT:
            with self._explaining_format():
                check_num_rows(num_rows, self._target.extension)
        self._target.try_remote_write()
        self._record.save(lease)

    def conclude(self, lease: Lease, summary: Summary) -> None:
        """A file is replaced whole, or not at all."""
        target = self._target
        if not summary.succeeded:
            log.warning("%s is not written, because too many rows failed", target)
            return
        if summary.trial and self._record.is_of_whole_run and target.digests():
            log.info("%s is a whole run's export, so this trial leaves it as it is", target)
            return
        result = self._run(self._query, self._schema, summary._store)
        with self._explaining_format(), target.written(result) as (digests, put_in_place):
            self._record.add(digests, summary.trial, replaced=self._check_is_own())  # a run can take hours
            self._record.save(lease)
            put_in_place()
        log.info("exported %s rows to %s", f"{result.num_rows:,}", target)

    def _check_is_own(self) -> set[str]:
        """Returns the digests of what is there, if this job wrote it."""
        if self._record.has(digests := self._target.digests()):
            return digests
        if self._spec.overwrite:
            return set()
        why = "was changed after this job wrote it"
        if not self._record.is_known:
            why = f"exists, and {self._output} has no record of writing it"
        raise JobError(
            f"export.path ({self._target}) {why}; move it away, name another, or set export.overwrite=true "
            "to replace it. No answer is computed again"
        )

    def _recognize_unrecorded(self, digests: set[str]) -> None:
        """Older folders have no record. The file is the job's own if its last export, made again, is equal to it."""
        try:
            earlier = JobRecord.read(self._output)
            keys = (earlier and earlier.job.get("export")) or {}
            if earlier is None or isinstance(keys, list) or not self._target.has_name_of(keys.get("path") or ""):
                return
            is_same_query = keys["query"] in (without_credentials(self._query.text), without_secrets(self._query.text))
            query = self._query if is_same_query else replace(self._query, text=keys["query"])
            first_part = next(read_parts(self._output), None)
            result = self._run(query, self._schema if first_part is None else first_part.schema, self._output)
            is_own = holds_same_rows(self._target.file, result, self._target.extension)
        except (OSError, ValueError, pa.ArrowException):  # such as a damaged part, or a query whose files are gone
            return
        if is_own:
            self._record.add(digests, earlier.is_trial)

    @staticmethod
    def _run(query: Query, schema: pa.Schema, output: Store) -> Source:
        parts = Source(str(output), schema, None, lambda: map(Rows, read_parts(output)))
        return run_query(query, Input([parts], schema, None))

    @contextmanager
    def _explaining_format(self) -> Iterator[None]:
        try:
            yield
        except JobError:
            raise
        except (pa.ArrowException, ValueError) as error:
            raise JobError(
                f"export.path: {self._target} cannot hold the result ({first_line(error)}); "
                "cast that or leave it out in export.query, or write another format"
            ) from None


def _target_of(spec: ExportSpec) -> Target:
    return PartitionedTarget(spec) if spec.partition_by else Target(spec)
