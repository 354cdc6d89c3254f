"""What the earliest folders of format 1 need in order to resume.

Each rule reads what the folder stores, not its format number, which a rerun raises.

Some of these folders hold choices that were scored without the space that a chat template writes before an answer.
Which ones is not recorded, so with such a template every key has a mark.
"""

from pipeline.output.job_record import JobRecord
from pipeline.output.manifest import Manifest
from pipeline.resume.keys import Digests, Mask, RowKeys, contents, is_in, sorted_digests
from pipeline.resume.row_reader import KeyedRows, RowReader
from pipeline.resume.stored import Stored
from pipeline.sources.values import values_in_table
from pipeline.spec.job import Job

# Keys with their defaults. A folder whose record lacks one was written as if it were false.
LATER_SWITCHES = {
    ("prompt", "tools_column"): None,
    ("prompt", "reasoning"): "auto",
    ("decoding", "leading_space"): "auto",
}


def upgraded(record: JobRecord, job: Job) -> JobRecord:
    """With the switches that it lacks, as far as they apply to `job`."""
    settings = dict(record.job)
    for section, key in _switches_of(job):
        settings[section] = {key: False} | (settings.get(section) or {})
    return record.model_copy(update={"job": settings})


def with_old_switches(job: Job, record: JobRecord) -> Job:
    """A switch that is off in the upgraded record stays off, unless the job sets it."""
    for section, key in _switches_of(job):
        keys = getattr(job, section)
        if record.job[section][key] is False and getattr(keys, key) == LATER_SWITCHES[section, key]:
            job = job.model_copy(update={section: keys.model_copy(update={key: False})})
    return job


def _switches_of(job: Job) -> list[tuple[str, str]]:
    has_own_decoding = not (job.is_by_likelihood or job.questions)
    return [(section, key) for section, key in LATER_SWITCHES if section != "decoding" or has_own_decoding]


def was_begun_in_format_1(manifest: Manifest) -> bool:
    return any(file.may_have_widened_keys for file in manifest.files)


def contents_if_widened(stored: Stored) -> Digests | None:
    """The sorted contents of the stored keys, if some may have been taken from the table, where 1 may be 1.0."""
    if not was_begun_in_format_1(stored.manifest):
        return None
    return sorted_digests(contents(answer_file.keys) for answer_file in stored.all_files)


def keep_widened_keys(read: KeyedRows, reader: RowReader, stored_contents: Digests) -> None:
    """A row that was answered under such a key keeps it."""

    def is_stored(keys: RowKeys) -> Mask:
        without_order = reader.with_order_marks(keys, read.values)
        return is_in(stored_contents, contents(keys)) | is_in(stored_contents, contents(without_order))

    if (is_unknown := ~is_stored(read.keys)).any():
        values = reader.values(read.rows, values_in_table)
        without_order = reader.with_order_marks(reader.keys(values, read.marks), values)
        widened = reader.with_order_marks(without_order, read.values)
        is_answered = is_unknown & is_stored(widened)
        read.keys[is_answered] = widened[is_answered]
