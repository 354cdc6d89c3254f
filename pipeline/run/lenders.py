"""The other folders whose answers a run may take, so that shards compute no row twice.

A shard borrows from the output of the whole job. That output borrows from its shards, which is all that a merge does.
A run never writes to a lender.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from pipeline.errors import JobError
from pipeline.output.cleanup import remove_shards
from pipeline.output.integrity import PARALLEL_READS
from pipeline.output.job_record import JobRecord
from pipeline.output.lease import Lease, LeasedFolder, wait_for_turn
from pipeline.output.manifest import Manifest
from pipeline.output.shards import ShardFolder, note_merged, shard_folders
from pipeline.resume.stored import Stored
from pipeline.resume.version_1 import upgraded, was_begun_in_format_1
from pipeline.run.prepare import PreparedJob
from pipeline.spec.job import Job
from pipeline.storage.store import Store


@dataclass(frozen=True, eq=False)
class Lender:
    store: Store
    folder: ShardFolder | None  # None for the output of the whole job
    record: JobRecord
    stored: Stored
    is_binding: bool  # the run takes its date, revision and dtype, and is refused if it is a different job

    def differences(self, record: JobRecord, prepared: PreparedJob) -> list[str]:
        """Those that a folder's own record cannot have."""
        dates = self.record.first_run_at, record.first_run_at
        template = prepared.prompts.chat_template if prepared.prompts else None
        lines = []
        if dates[0] != dates[1] and "strftime_now" in (template or ""):
            lines.append("the date that the chat template sees: was {}, is now {}".format(*dates))
        limits = {question.id: question.limit for question in self.record.known_questions}
        for name, question in record.questions.items():
            if limits.get(question.id, 0) > question.limit:
                lines.append(f"questions.{name}.max_new_tokens: was {limits[question.id]}, is now {question.limit}")
        return lines


class Lenders:
    def __init__(self, job: Job, store: Store, merging: list[ShardFolder], has_own_record: bool) -> None:
        """`merging` are the shards of a merge."""
        shard, lends = job.input.own_shard, job.has_model and not job.output.overwrite
        output = Store(str(job.output.path)) if shard else store
        folders = shard_folders(output) if job.has_model else []
        siblings = [folder for folder in folders if shard and folder.shard.total == shard.total]
        taken = {folder.shard for folder in [*siblings, *merging]}
        others = [
            folder
            for folder in folders
            if lends and folder.shard not in taken and not folder.is_merged and not _is_running(folder)
        ]
        are_others_binding = not (shard or merging or has_own_record)
        with ThreadPoolExecutor(PARALLEL_READS) as threads:
            found = [*threads.map(partial(_of_shard, True), merging)]
            found += threads.map(partial(_of_shard, are_others_binding), others)
            # A question's id depends on what its folder was asked before, and all shards need the same ids.
            records = threads.map(_record_of, siblings if job.questions else [])
            self._siblings = list(filter(None, records))
        whole = _of_whole_job(job, output) if shard and lends else None
        self.whole_job = whole.record if whole else None
        self.lending = list(filter(None, [whole, *found]))
        self._job, self._merging = job, merging

    def settle(self, lease: Lease) -> None:
        """Call once the output is complete. Under `removed_rows: drop`, no earlier shard may keep a copy of a row."""
        if self._job.input.shard:
            return
        note_merged(lease, [*self._merging, *(lender.folder for lender in self.lending if lender.folder)])
        if self._job.output.removed_rows == "drop":
            current = {folder.shard for folder in self._merging}  # these have dropped it themselves
            earlier = [each for each in shard_folders(lease.store) if each.is_merged and each.shard not in current]
            remove_shards(LeasedFolder(lease), earlier)

    def binding_records(self, own: JobRecord | None) -> list[JobRecord]:
        """The first one that has a value for what the job leaves open decides it."""
        return list(filter(None, [own, *(lender.record for lender in self.lending if lender.is_binding)]))

    def history(self, own: JobRecord | None) -> JobRecord | None:
        """One record with all the questions and limits under which answers may be stored."""
        lent = [lender.record for lender in self.lending if lender.folder]
        records = list(filter(None, [self.whole_job, own, *self._siblings, *lent]))
        return records[0].with_history_of(records[1:]) if records else None


def wait_for_lenders(job: Job, store: Store) -> None:
    """Raises `RunError` while one is running, since it deletes files as it goes."""
    if job.input.shard:
        wait_for_turn(Store(str(job.output.path)))
        return
    for folder in filter(_is_running, shard_folders(store)):
        wait_for_turn(folder.store)


def _is_running(folder: ShardFolder) -> bool:
    return bool(folder.last_run and folder.last_run.state == "running")


def _record_of(folder: ShardFolder) -> JobRecord | None:
    try:
        return JobRecord.read(folder.store)
    except JobError:  # that shard's own run, and the merge, say what is wrong with it
        return None


def _of_shard(is_binding: bool, folder: ShardFolder) -> Lender | None:
    if (record := _record_of(folder)) is None:
        return None
    stored = Stored.read(folder.store, Manifest.read(folder.store), record.results_id)
    if not any(len(file.keys) for file in stored.all_files):
        return None
    return Lender(folder.store, folder, record, stored, is_binding)


def _of_whole_job(job: Job, output: Store) -> Lender | None:
    if (record := JobRecord.read(output)) is None:
        return None
    stored = Stored.read(output, Manifest.read(output), record.results_id)
    if was_begun_in_format_1(stored.manifest):
        raise JobError(f"shards cannot add to {output}, which was begun in format 1; name another output.path")
    return Lender(output, None, upgraded(record, job), stored, is_binding=True) if stored.has_answers else None
