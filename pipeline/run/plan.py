"""What a run would do, given its job and what its output holds. Writes nothing."""

import logging
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Any

from pipeline.errors import JobError
from pipeline.models import Models, resolve_models
from pipeline.output import names
from pipeline.output.folder import check_inputs_are_outside, check_is_ours
from pipeline.output.job_record import JobRecord
from pipeline.output.manifest import Manifest
from pipeline.resume.diff import ResumePlan
from pipeline.resume.lost_keys import check_damaged_parts, recover_keys
from pipeline.resume.named_files import NamedFiles
from pipeline.resume.removed import check_kept_columns, settle_removed_rows
from pipeline.resume.sample import draw_sample
from pipeline.resume.scan import scan_input
from pipeline.resume.stored import Stored
from pipeline.resume.version_1 import upgraded, with_old_switches
from pipeline.run.export import Export
from pipeline.run.prepare import PreparedJob
from pipeline.sources.discovery import KnownFile, open_input
from pipeline.sources.source import schema_from_text
from pipeline.spec.job import Job
from pipeline.spec.resources import ModelSpec
from pipeline.storage.store import Store
from pipeline.task import TaskFactory

log = logging.getLogger("shardgen")


class RunPlan:
    def __init__(
        self,
        job: Job,
        make_task: TaskFactory,
        data: Any,
        store: Store,
        on_damage: Callable[[], None] = lambda: None,
        resolve: Callable[[ModelSpec], Models] = resolve_models,
    ) -> None:
        """Raises `JobError` for what is wrong with the job, its input or its output.

        `on_damage` is called, before anything else can fail, if the folder needs mending.
        """
        self.store, self._make_task, self._data, self._resolve = store, make_task, data, resolve
        earlier, stored = self._read_earlier(job)
        if stored.is_damaged:
            on_damage()
        self._prepare(job, earlier, stored.manifest)
        if earlier and (differences := self._differences(earlier)):
            if stored.has_answers and not job.output.overwrite:
                listed = "".join(f"\n  {line}" for line in differences)
                raise JobError(
                    f"{store} holds the results of a different job:{listed}\n"
                    "Name another output.path, or set output.overwrite=true to replace them."
                )
            earlier, stored = None, Stored()
            self._prepare(job, None, stored.manifest)
        if earlier:
            self._check_questions(earlier, stored)
            self.record.results_id = earlier.results_id
        prepared = self.prepared
        self.columns = prepared.output_columns()
        self.export = Export(job, store, self.columns.schema, prepared.input.files) if job.export.path else None
        if job.input.sample is not None:
            prepared.input = draw_sample(prepared.input, prepared.reader, job.input.sample, job.input.sample_seed)
        if prepared.prompts and prepared.prompts.names_files:
            beside = next(iter(prepared.input.files), None)
            files = NamedFiles(store, prepared.prompts.media_references, beside, prepared.media_roots)
            prepared.reader = replace(prepared.reader, files=files)
        scan = scan_input(prepared.input, prepared.reader, stored, self.columns.layout)
        check_damaged_parts(store, stored, scan, job)
        if stored.keyless:
            stored = recover_keys(store, stored, scan, self.columns, job)
        self.resume = ResumePlan(scan, stored, self.columns.layout)
        self.removed = settle_removed_rows(self.resume, job, prepared.reader.id_column is not None)
        check_kept_columns(self.removed, self.columns)

    def _differences(self, earlier: JobRecord) -> list[str]:
        """Where no template shows tools, no prompt has held any, so `prompt.tools_column: false` changes nothing."""
        lines = earlier.differences(self.record)
        others = [line for line in lines if not line.startswith("prompt.tools_column:")]
        return lines if lines == others or self.prepared.chat.takes_tools else others

    def _check_questions(self, earlier: JobRecord, stored: Stored) -> None:
        """A changed question has a new id, so its answers would be replaced without a word."""
        output, refused = self.prepared.job.output, {}
        for name, question in earlier.questions.items():
            later = self.record.questions.get(name)
            if not stored.has_answers_to(question.id_as(name)):
                continue
            if later is None:
                log.info("the job no longer has the question '%s', so its answers are dropped", name)
            elif lines := question.differences(later, name):
                if name not in output.redo and not output.overwrite:
                    refused[name] = lines
            elif name in output.redo:
                log.info("output.redo: the question '%s' is as before, so its answers stand", name)
        if refused:
            listed = "".join(f"\n  {line}" for lines in refused.values() for line in lines)
            raise JobError(
                f"{self.store} holds the answers to a different question:{listed}\n"
                f"Set output.redo=[{','.join(refused)}] to replace only those, or give the question a new name."
            )

    def _read_earlier(self, job: Job) -> tuple[JobRecord | None, Stored]:
        try:
            if (record := JobRecord.read(self.store)) is None:
                self._refuse_parts_without(names.JOB)
                return None, Stored()
            manifest = Manifest.read(self.store)
            is_cut_off = not manifest.is_complete or manifest.results_id != record.results_id
            # The same command must resume, also when it says `overwrite`.
            if job.output.overwrite and not (is_cut_off and record.job["output"]["overwrite"]):
                return None, Stored()
            if not manifest.results_id:
                self._refuse_parts_without(names.MANIFEST)
            return upgraded(record, job), Stored.read(self.store, manifest, record.results_id)
        except JobError:
            if job.output.overwrite:
                return None, Stored()
            raise

    def _refuse_parts_without(self, name: str) -> None:
        if any(map(names.PART.fullmatch, self.store.sizes())):
            raise JobError(f"{self.store} has lost its {name}; restore it, or set output.overwrite=true")

    def _prepare(self, job: Job, earlier: JobRecord | None, manifest: Manifest) -> None:
        known = {file.url: KnownFile(file.stamp, file.columns, file.rows) for file in manifest.files}
        data = open_input(job.input, self._data, known)
        check_inputs_are_outside(self.store, data.files)
        check_is_ours(self.store)
        columns = schema_from_text(manifest.columns) if manifest.columns else None
        if columns and data.num_rows == 0:  # an empty export says nothing about the columns
            data = data.with_columns(columns, replace_current=True)
        now = datetime.now()
        if earlier:
            job, now = with_old_switches(earlier.pin(job), earlier), earlier.first_run_at
        self.prepared = PreparedJob(job, self._make_task, data, now, self._resolve)
        if columns and job.keeps_removed_rows:
            self.prepared.input = data.with_columns(columns)
        resolved = self.prepared.resolved_job(str(self.store))
        self.record = JobRecord.of(resolved, self.prepared.fingerprints(), self.prepared.questions, now)
