"""What a run would do, given its job and what its output holds. Writes nothing."""

import logging
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

from pipeline.errors import JobError
from pipeline.models import Resolver, resolve_models
from pipeline.output import names
from pipeline.output.fits import Fit
from pipeline.output.folder import check_inputs_are_outside, check_is_ours
from pipeline.output.job_record import JobRecord
from pipeline.output.manifest import Manifest
from pipeline.output.reader import FinishedOutput
from pipeline.prompts.text import TextPrompts
from pipeline.resume.diff import ResumePlan
from pipeline.resume.keys import answer_keys, identities, is_in, sorted_digests
from pipeline.resume.lost_keys import check_damaged_parts, recover_keys
from pipeline.resume.named_files import NamedFiles
from pipeline.resume.outdated import OutdatedAnswers
from pipeline.resume.question_output import answers_by_question
from pipeline.resume.removed import Removed, check_kept_columns, settle_removed_rows
from pipeline.resume.sample import draw_sample
from pipeline.resume.scan import InputScan, scan_input
from pipeline.resume.stored import AnswerFile, AnswerIndex, Stored
from pipeline.resume.version_1 import upgraded, was_begun_in_format_1, with_old_switches
from pipeline.run.export import Export
from pipeline.run.job_input import open_job_input
from pipeline.run.lenders import Lenders
from pipeline.run.merge import Merge
from pipeline.run.prepare import PreparedJob
from pipeline.run.shard import ShardRun
from pipeline.run.without_model import PreparedWithoutModel
from pipeline.sources.discovery import FileChoice, KnownFile
from pipeline.sources.source import schema_from_text
from pipeline.sources.tables import index_metadata
from pipeline.spec.job import Job
from pipeline.spec.questions import naming_question
from pipeline.storage.store import Store
from pipeline.task import TaskFactory

log = logging.getLogger("shardgen")


class RunPlan:
    prepared: PreparedJob
    record: JobRecord
    resume: ResumePlan
    removed: Removed
    # Set for a trial that leaves that job's output as it is, and writes its own inside it.
    outer_record: JobRecord | None = None
    is_in_outer_output = False  # which has all the trial's rows already

    def __init__(
        self,
        job: Job,
        make_task: TaskFactory,
        data: Any,
        store: Store,
        on_damage: Callable[[], None] = lambda: None,
        resolve: Resolver = resolve_models,
        new_fits: dict[int, Fit] | None = None,
        merge: Merge | None = None,
        will_run: bool = False,
    ) -> None:
        """Raises `JobError` for what is wrong with the job, its input or its output.

        `on_damage` is called, before anything else can fail, if the folder needs mending. `new_fits` are given if this
        run has already asked the questions that they are for, and now goes on to those that follow them.
        The first shard that `will_run` records how the input is split, which is the one thing that a plan may write.
        """
        self.job, self.new_fits = job, new_fits or {}
        self.store, self._make_task, self._data = store, make_task, data
        self._merge, self._resolve = merge, merge.resolve if merge else resolve
        self.shard = ShardRun(job, will_run) if job.input.shard else None
        earlier, stored = self._read_earlier(job)
        if stored.is_damaged:
            on_damage()
        self.lenders = Lenders(job, store, merge.shards if merge else [], has_own_record=bool(earlier))
        is_dtype_binding = stored.has_answers or self.lenders.lending or self.shard
        if earlier and earlier.is_dtype_chosen_by_cpu and not is_dtype_binding:
            earlier.job["model"]["dtype"] = "auto"  # so this run's devices choose again
        self._prepare(job, earlier, stored.manifest)
        if earlier and (differences := self._differences(earlier)):
            if stored.has_answers and not job.output.overwrite:
                raise _different_job(store, differences)
            earlier, stored = None, Stored()
            self._prepare(job, None, stored.manifest)
        if earlier:
            self._check_questions(store, earlier, stored)
            self.record = self.record.knowing(earlier.known_questions)
            self.record.results_id = earlier.results_id
        stored = replace(stored, borrowed=self._borrow())
        prepared = self.prepared
        self.record.fits = (earlier.fits if earlier and not earlier.is_trial else {}) | prepared.fits
        limits = {ask.id: ask.earlier_limits for ask in prepared.asks if ask.earlier_limits}
        self.record.earlier_limits = (earlier.earlier_limits if earlier else {}) | limits
        self.columns = prepared.output_columns()
        # The merge fits to the rows of all shards.
        untried = () if self.shard else (ask for ask in prepared.asks if ask.id not in self.new_fits)
        self._unfitted = tuple(ask for ask in untried if ask.task.calibration and not ask.task.calibration.is_fitted)
        forces_last_token = job.has_model and prepared.models.generation.forced_eos_token_id is not None
        self._outdated = OutdatedAnswers(prepared.asks, self.columns, forces_last_token)
        exports = [] if self.shard else job.exports  # the merge writes them
        self.exports = [Export(job, spec, store, self.columns.schema, prepared.input.files) for spec in exports]
        scan = self._scan(stored)
        sizes = [size for size in (job.input.limit, job.input.sample) if size is not None]
        self.record.is_trial = bool(sizes) and min(sizes) <= scan.num_rows  # fewer rows are the whole input
        stored = scan.upgrade.with_order_marks(stored, scan.keys)
        if earlier and self.record.is_trial and not earlier.is_trial and stored.has_answers:
            self._settle(scan, stored)
            self._set_trial_apart(earlier)
            return
        check_damaged_parts(store, stored, scan, job)
        if stored.keyless:
            stored = recover_keys(store, stored, scan, self.columns, job)
        self._settle(scan, stored)
        would_change_rows = any(file.entry.layout != self.columns.layout for file in self.removed.kept)
        if earlier and self.record.is_trial and would_change_rows:
            self._set_trial_apart(earlier)
        check_kept_columns(self.removed, self.columns)

    def fit_to(self, output: FinishedOutput) -> bool:
        """Fits the calibrations that have no fit yet. Returns whether that changed the columns."""
        asks, self._unfitted = self._unfitted, ()
        outputs = answers_by_question(asks, output, self.job.scored_columns) if asks else ()
        for ask, answers in zip(asks, outputs, strict=True):
            assert ask.task.calibration
            with naming_question(ask.name):
                ask.task.calibration.fit_to(answers)
        if not asks or (columns := self.prepared.output_columns()).layout == self.columns.layout:
            return False
        self.columns = columns
        self.record.fits |= self.prepared.fits
        return True

    def fit_in_advance(self) -> None:
        """If the output has all that a fit needs, its parts are then written once, and not before and after."""
        resume, scored = self.resume, set(self.job.scored_columns)
        parts = resume.unchanged_parts() if self._unfitted and not self.outer_record else None
        has_references = parts and all(scored.isdisjoint(part.omitted) for part in parts)
        if parts and has_references and self.fit_to(FinishedOutput(self.store, parts, [])):
            self.resume = ResumePlan(resume.scan, resume.stored, self.columns.layout, self.columns.omitted_inputs)

    def recomputed_rows(self) -> list[str]:
        """A line for each reason why finished rows, which are unchanged, are computed again."""
        scan = self.resume.scan
        is_new = self.resume.is_new
        reasons = scan.upgrade.reasons(scan.keys, is_new) | self._outdated.reasons(scan.keys, is_new)
        return [f"{count:,} finished rows are computed again, because {reason}" for reason, count in reasons.items()]

    def _scan(self, stored: Stored) -> InputScan:
        prepared, spec, prompts = self.prepared, self.prepared.job.input, self.prepared.prompts
        if spec.sample is not None:
            prepared.input = draw_sample(prepared.input, prepared.reader, spec.sample, spec.sample_seed)
        if self.shard:
            prepared.input = self.shard.own_rows(prepared.input, prepared.reader)
        if prompts and prompts.names_files:
            num_folders = len(prepared.input.one_file_per_folder)
            stores = [self.store, *(lender.store for lender in self.lenders.lending)]
            files = NamedFiles(stores, prompts.media_references, prepared.media_roots, num_folders)
            prepared.reader = replace(prepared.reader, files=files)
        if was_begun_in_format_1(stored.manifest) and isinstance(prompts, TextPrompts) and prompts.has_answer_gap:
            prepared.reader = replace(prepared.reader, was_scored_without_gap=True)
        return scan_input(prepared.input, prepared.reader, stored, self.columns.layout)

    def _settle(self, scan: InputScan, stored: Stored) -> None:
        stored = self._outdated.set_apart(stored)
        self.resume = ResumePlan(scan, stored, self.columns.layout, self.columns.omitted_inputs, not self._merge)
        if self._merge:
            self._merge.check_has_all_answers(self.prepared, self.resume)
        self.removed = settle_removed_rows(self.resume, self.prepared.job, self.prepared.reader.id_column is not None)

    def _set_trial_apart(self, earlier: JobRecord) -> None:
        if self.record.earlier_limits != earlier.earlier_limits:
            raise JobError(
                f"a trial cannot raise max_new_tokens in {self.store}, which holds a whole run; "
                "remove input.limit and input.sample, or name another output.path"
            )
        self.is_in_outer_output = self._adds_nothing()
        self.outer_record, self.removed = earlier, Removed(num_kept=self.removed.num_kept)
        self.resume = ResumePlan(self.resume.scan, Stored(borrowed=self.resume.stored.all_files), self.columns.layout)

    def _adds_nothing(self) -> bool:
        """Whether the output has each row, with its answers and its columns. A frame's index does not count."""
        stored, keys = self.resume.stored, self.resume.scan.keys
        if not stored.manifest.is_complete or not stored.manifest.columns:
            return False
        try:
            columns = type(self.columns)(
                schema_from_text(stored.manifest.columns), self.prepared.asks, self.prepared.job
            )
        except JobError:
            return False
        parts = [file for file in stored.answer_files if file.is_current and file.entry.layout == columns.layout]
        has_rows = is_in(sorted_digests(identities(part.keys) for part in parts), identities(keys)).all()
        return bool(has_rows and (AnswerIndex(parts).find(answer_keys(keys)) >= 0).all())

    def _borrow(self) -> list[AnswerFile]:
        for lender in list(self.lenders.lending):
            differences = self._differences(lender.record) + lender.differences(self.record, self.prepared)
            if lender.record.job["model"]["dtype"] == "auto":  # all its rows were refused, so it loaded no model
                differences = [line for line in differences if not line.startswith("model.dtype:")]
            if lender.folder is None:  # the output of the whole job, which a merge must be able to add to
                self._check_questions(lender.store, lender.record, lender.stored)
            if differences and lender.is_binding:
                raise _different_job(lender.store, differences)
            if differences:
                log.warning("not using the answers in %s, which are of a different job", lender.store)
                self.lenders.lending.remove(lender)
        return [file for lender in self.lenders.lending for file in lender.stored.all_files]

    def _differences(self, earlier: JobRecord) -> list[str]:
        job, before = self.prepared.job, earlier.job["decoding"].get("max_new_tokens", 0)
        lines = earlier.differences(self.record)
        # With a higher limit, a search may prefer another beam even to a finished one; and a recording's answer
        # does not show which of its windows were cut off.
        if job.decoding.max_new_tokens > before and not job.has_beams and self.prepared.models.kind != "speech":
            lines = [line for line in lines if not line.startswith("decoding.max_new_tokens:")]
        # Where no template shows tools, no prompt has held any, so `prompt.tools_column: false` changes nothing.
        others = [line for line in lines if not line.startswith("prompt.tools_column:")]
        return lines if lines == others or self.prepared.chat.takes_tools else others

    def _check_questions(self, store: Store, earlier: JobRecord, stored: Stored) -> None:
        """A changed question has a new id, so all its answers would be computed again without a word."""
        job, output, refused = self.prepared.job, self.prepared.job.output, {}
        asked = {question.stored_as: name for name, question in self.record.questions.items()}
        for name, question in earlier.questions.items():
            later = self.record.questions.get(name)
            if not stored.has_answers_to(question.id):
                continue
            if (new_name := asked.get(question.stored_as, name)) != name:
                log.info("the question '%s' asks what '%s' did, so it has those answers", new_name, name)
            elif later is None:
                log.info("the job no longer has the question '%s'; its answers stay until `shardgen prune`", name)
            elif lines := question.differences(later, name):
                if not {name, *job.followed_by(name)} & {*output.redo} and not output.overwrite:
                    refused[name] = lines
            elif name in output.redo and later.id == question.id:
                log.info("output.redo: the question '%s' is as before, so its answers stand", name)
        if refused:
            listed = "".join(f"\n  {line}" for lines in refused.values() for line in lines)
            raise JobError(
                f"{store} holds the answers to a different question:{listed}\n"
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
            if job.output.overwrite and not (is_cut_off and record.job["output"]["overwrite"]) and not self.new_fits:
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
        self._open(job, earlier, manifest)
        if self.shard and not self.shard.has_agreed(self.prepared):  # another shard started at the same moment
            self._open(job, earlier, manifest)

    def _open(self, job: Job, earlier: JobRecord | None, manifest: Manifest) -> None:
        records, now = self.lenders.binding_records(earlier) if job.has_model else [], datetime.now()
        for record in records:
            job = with_old_switches(record.pin(job), record)
        if self.shard:
            job, now = self.shard.pin(job, now)
        now = records[0].first_run_at if records else now
        if self.shard:
            self.prepared = self.shard.prepare(partial(self._prepared, job, earlier, manifest, now))
        else:
            self.prepared = self._prepared(job, earlier, manifest, now)
        resolved = self.prepared.resolved_job(str(self.store))
        self.record = JobRecord.of(resolved, self.prepared.fingerprints(), self.prepared.questions, now)
        pinned_by: list[JobRecord | ShardRun] = [*records, self.shard] if self.shard else [*records]
        self.record.is_dtype_chosen_by_cpu = any(each.is_dtype_chosen_by_cpu for each in pinned_by)
        if self.job.model.dtype == "auto" and job.model.dtype != "auto":
            self._keep_cpu_dtype_off_gpus(job.model.dtype)

    def _keep_cpu_dtype_off_gpus(self, dtype: str) -> None:
        """`dtype` is the folder's. GPUs would compute it in float32, which is not what the job's `auto` asks for."""
        if dtype != "int16" and not self.record.is_dtype_chosen_by_cpu:
            return
        afresh = "output.overwrite=true"
        if self.shard or self.job.output.overwrite:  # the shards' agreement and a cut-off run both outlast `overwrite`
            afresh += " and model.dtype=bfloat16"
        self.prepared.why_not_on_gpus = (
            f"{self.shard.output if self.shard else self.store} was begun on a CPU, in {dtype}, and a folder keeps one "
            "dtype. GPUs would add to it in float32, which is several times slower than bfloat16 and takes twice the "
            f"memory.\nName another output.path, or set {afresh} to replace its answers. "
            f"To keep them and go on in float32, set model.dtype={dtype}."
        )

    def _prepared(
        self, job: Job, earlier: JobRecord | None, manifest: Manifest, now: datetime, choose: FileChoice = list
    ) -> PreparedJob:
        known = {file.url: KnownFile(file.stamp, file.columns, file.rows) for file in manifest.files}
        columns = schema_from_text(manifest.columns) if manifest.columns else None
        has_index = columns is not None and job.keeps_removed_rows and bool(index_metadata(columns))
        data = open_job_input(job, self._resolve, self._data, known, has_index, choose)
        output = self.shard.output if self.shard else self.store
        check_inputs_are_outside(output, data.files)
        check_is_ours(output)
        if (
            columns and data.num_rows == 0 and not (self.shard and data.schema.names)
        ):  # an empty export says nothing about the columns
            data = data.with_columns(columns, replace_current=True)
        fitted = self.lenders.whole_job if self.shard else earlier
        fits = fitted.fits if fitted and not fitted.is_trial and not job.output.refit else {}
        if job.has_model:
            history = self.lenders.history(earlier)
            prepared = PreparedJob(job, self._make_task, data, now, self._resolve, history, fits | self.new_fits)
        else:
            prepared = PreparedWithoutModel(job, self._make_task, data)
        if columns and job.keeps_removed_rows:
            prepared.input = data.with_columns(columns)
        return prepared


def _different_job(store: Store, differences: list[str]) -> JobError:
    listed = "".join(f"\n  {line}" for line in differences)
    return JobError(
        f"{store} holds the results of a different job:{listed}\n"
        "Name another output.path, or set output.overwrite=true to replace them."
    )
