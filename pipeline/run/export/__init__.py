"""`export`: writes a query over the finished output to one file. It needs no model."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from tempfile import TemporaryFile

import pyarrow as pa

from pipeline.errors import JobError, first_line, without_credentials
from pipeline.output.job_record import JobRecord
from pipeline.output.lease import Lease
from pipeline.output.reader import read_parts
from pipeline.output.summary import Summary
from pipeline.run.export.formats import check_num_rows, holds_same_rows, write_result
from pipeline.run.export.record import ExportRecord, digest_of
from pipeline.run.export.target import Target
from pipeline.sources.combined import Input
from pipeline.sources.source import Rows, Source
from pipeline.sources.sql.query import Query, check_query, run_query
from pipeline.spec.job import Job
from pipeline.spec.output import WHOLE_OUTPUT
from pipeline.spec.secrets import without_secrets
from pipeline.storage.files import File
from pipeline.storage.store import Store

log = logging.getLogger("shardgen")


class Export:
    def __init__(self, job: Job, output: Store, schema: pa.Schema | None, inputs: list[File]) -> None:
        """`job` still names its files, and `schema` is the output's. Raises `JobError`, and writes nothing.

        Without a `schema`, this only checks the path, and that the query is well formed.
        """
        assert job.export.path
        self._spec, self._output, self._schema = job.export, output, schema or pa.schema([])
        self._query = Query(job.export.query, "export.query", "output", job.export.query_memory)
        self._target = Target(job.export.path)
        self._target.check_is_apart(job, output, inputs)
        self._target.check_is_writable()
        columns = pa.schema({"text": pa.string()}) if schema is None else check_query(self._query, schema)
        no_rows = Source("the export", columns, 0, lambda: iter(()))
        with self._explaining_format():
            write_result(no_rows, io.BytesIO(), self._target.extension, self._spec.escape_formulas)
        self._record = ExportRecord(output, self._target.file)
        if (digest := self._target.digest()) and not self._record.has(digest):
            self._record.follow_move(digest)
            if not self._record.is_known:
                self._recognize_unrecorded(digest)
        self._check_is_own()

    def begin(self, lease: Lease, num_rows: int) -> None:
        """Call before the output changes. It will have at least `num_rows` rows."""
        if self._spec.query == WHOLE_OUTPUT:
            with self._explaining_format():
                check_num_rows(num_rows, self._target.extension)
        self._target.try_remote_write()
        self._record.save(lease)

    def conclude(self, lease: Lease, summary: Summary) -> None:
        """The file is replaced whole, or not at all."""
        target = self._target
        if not summary.succeeded:
            log.warning("%s is not written, because too many rows failed", target)
            return
        if summary.trial and self._record.is_of_whole_run and target.digest():
            log.info("%s is a whole run's export, so this trial leaves it as it is", target)
            return
        result = self._run(self._query, self._schema, summary._store)
        with TemporaryFile() as content:
            with self._explaining_format():
                write_result(result, content, target.extension, self._spec.escape_formulas)
            replaced = self._check_is_own()  # a run can take hours
            content.seek(0)
            self._record.add(digest_of(content), summary.trial, replaced)
            self._record.save(lease)
            target.replace(content)
        log.info("exported %s rows to %s", f"{result.num_rows:,}", target)

    def _check_is_own(self) -> str | None:
        """Returns the digest of the file, if there is one that this job wrote."""
        digest = self._target.digest()
        if digest is None or self._record.has(digest):
            return digest
        if self._spec.overwrite:
            return None
        why = "was changed after this job wrote it"
        if not self._record.is_known:
            why = f"exists, and {self._output} has no record of writing it"
        raise JobError(
            f"export.path ({self._target}) {why}; move that file away, name another, or set export.overwrite=true "
            "to replace it. No answer is computed again"
        )

    def _recognize_unrecorded(self, digest: str) -> None:
        """Older folders have no record. The file is the job's own if its last export, made again, is equal to it."""
        try:
            earlier = JobRecord.read(self._output)
            keys = (earlier and earlier.job.get("export")) or {}
            if earlier is None or not self._target.has_name_of(keys.get("path") or ""):
                return
            is_same_query = keys["query"] in (without_credentials(self._query.text), without_secrets(self._query.text))
            query = self._query if is_same_query else replace(self._query, text=keys["query"])
            first_part = next(read_parts(self._output), None)
            result = self._run(query, self._schema if first_part is None else first_part.schema, self._output)
            is_own = holds_same_rows(self._target.file, result, self._target.extension)
        except (OSError, ValueError, pa.ArrowException):  # such as a damaged part, or a query whose files are gone
            return
        if is_own:
            self._record.add(digest, earlier.is_trial)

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
