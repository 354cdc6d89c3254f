"""What the earliest folders of format 1 need in order to resume.

Each rule reads what the folder stores, not its format number, which a rerun raises.
"""

import numpy as np

from pipeline.output.job_record import JobRecord
from pipeline.resume.keys import Digests, RowKeys, contents, joined, positions_in
from pipeline.resume.row_reader import RowReader
from pipeline.resume.stored import Stored
from pipeline.sources.source import Rows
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


def contents_if_widened(stored: Stored) -> Digests | None:
    """The sorted contents of the stored keys, if some may have been taken from the table, where 1 may be 1.0."""
    if not any(file.may_have_widened_keys for file in stored.manifest.files):
        return None
    return np.sort(contents(joined([answer_file.keys for answer_file in stored.answer_files])))


def keep_widened_keys(keys: RowKeys, rows: Rows, reader: RowReader, stored_contents: Digests) -> None:
    """A row that was answered under such a key keeps it."""
    is_unknown = positions_in(stored_contents, contents(keys)) < 0
    if is_unknown.any():
        widened = reader.keys(reader.values(rows, values_in_table))
        is_answered = is_unknown & (positions_in(stored_contents, contents(widened)) >= 0)
        keys[is_answered] = widened[is_answered]
