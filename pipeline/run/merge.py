"""A merge is a run of the whole job that takes every answer from the shards. These are its checks, which come first."""

import copy
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import JobError
from pipeline.models import Models, resolve_models
from pipeline.output.integrity import PARALLEL_READS
from pipeline.output.job_record import JobRecord
from pipeline.output.manifest import Manifest
from pipeline.output.names import SHARDS
from pipeline.output.shards import ShardFolder, Split, latest_shards, read_agreement, shard_folders
from pipeline.resume import sharding
from pipeline.resume.diff import ResumePlan
from pipeline.resume.keys import input_row_of
from pipeline.run.prepare import PreparedJob
from pipeline.spec.job import Job
from pipeline.spec.resources import ModelSpec
from pipeline.spec.secrets import HIDDEN
from pipeline.storage.store import Store
from workers.protocol.engine import HeadName

MAX_LISTED = 20


class _Finished(NamedTuple):
    folder: ShardFolder
    record: JobRecord
    has_rows: bool


class Merge:
    def __init__(self, output: Store) -> None:
        """Raises `JobError` unless every shard has finished the same job."""
        self._output, self.shards = output, latest_shards(output)
        if not self.shards:
            raise JobError(f"{output} has no shards in {SHARDS}/; give the output.path of a job with input.shard")
        with ThreadPoolExecutor(PARALLEL_READS) as threads:
            found = list(threads.map(_read, self.shards))
        if problems := [each for each in found if isinstance(each, str)]:
            remedy = "Run those shards to their end, then merge again."
            if totals := {each.shard.total for each in shard_folders(output) if not each.is_merged} - {len(found)}:
                remedy += (
                    f" The folder also has shards out of {min(totals)}, but the last to run was one of {len(found)}; "
                    "give all shards the same total."
                )
            raise self._refusal(problems, remedy)
        self._finished = [each for each in found if isinstance(each, _Finished)]
        self._record = self._common_record([each for each in self._finished if each.has_rows] or self._finished)

    def recorded_settings(self) -> dict[str, Any]:
        """The job as the shards ran it. Only a job that every shard has just started afresh replaces the output."""
        settings, is_new = copy.deepcopy(self._record.job), not any(folder.is_merged for folder in self.shards)
        overwrites = all(each.record.job["output"]["overwrite"] for each in self._finished)
        settings["output"] |= {"overwrite": overwrites and is_new, "path": None}
        settings["input"]["shard"], settings["model"]["assistant"] = None, None
        return settings

    def resolve(self, spec: ModelSpec, head: HeadName | None) -> Models:
        """The shards' own weights are not read again, and need not be on this machine."""
        recorded = self._record.job["model"]
        is_recorded = (spec.name, spec.revision) == (recorded["name"], recorded["revision"])
        return resolve_models(spec, head, self._record.fingerprint["weights"] if is_recorded else None)

    def check_has_all_answers(self, prepared: PreparedJob, resume: ResumePlan) -> None:
        if not resume.rows_to_compute:
            return
        total, job, lacking = len(self.shards), prepared.job, Counter[int]()
        split, files = read_agreement(self._output, total, Split), prepared.input.files
        by_file = {}
        if files and split and split.files and sharding.may_split_by_file(job):
            shards = sharding.shards_of_files(files, job.input, split.files, total)
            by_file = dict(zip(map(str, files), shards, strict=True))
        for input_slice in resume.to_write:
            keys, places = resume.scan.keys[input_slice.positions], np.flatnonzero(resume.is_new[input_slice.positions])
            places = places[np.unique(input_row_of(keys)[places], return_index=True)[1]]
            if by_file:
                lacking[by_file[input_slice.source.name]] += len(places)
            else:
                lacking.update(sharding.shards_of_rows(keys["identity"][places], total).tolist())
        raise self._refusal(
            [
                f"shard {number}/{total} has no answer for {count:,} rows"
                for number, count in sorted((+lacking).items())
            ],
            "The input or the job has changed since they ran, or their files are damaged. Run those shards again, "
            "or run the job without input.shard, which computes only these rows.",
        )

    def _common_record(self, shards: list[_Finished]) -> JobRecord:
        """The newest record of the job that most shards have run. It decides what changes no answer, such as scores."""
        groups: list[list[_Finished]] = []
        for shard in sorted(shards, key=lambda each: each.record.job["model"]["dtype"] == "auto"):
            if group := next((each for each in groups if not _differences(each[0].record, shard.record)), None):
                group.append(shard)
            else:
                groups.append([shard])
        most, *others = sorted(groups, key=len, reverse=True)
        if others:
            raise self._refusal(
                [
                    f"shard {shard.folder.shard} is of a different job or model than shard {most[0].folder.shard}: "
                    + "; ".join(_differences(most[0].record, shard.record))
                    for group in others
                    for shard in group
                ],
                "Run the wrong shards again with the right job and, if they ask for it, output.overwrite=true.",
            )
        newest = max(most, key=lambda each: each.folder.updated_at).record
        newest.job["model"]["dtype"] = most[0].record.job["model"]["dtype"]
        return newest

    def _refusal(self, problems: list[str], remedy: str) -> JobError:
        lines = problems[:MAX_LISTED] + ([f"and {len(problems) - MAX_LISTED:,} more"] if problems[MAX_LISTED:] else [])
        listed = "".join(f"\n  {line}" for line in lines)
        return JobError(f"cannot merge {self._output}:{listed}\n{remedy}")


def check_has_no_hidden_values(job: Job) -> None:
    """A record leaves out what may be a secret."""
    few_shot = job.prompt.few_shot
    values = {
        "input.path": job.input.path,
        "input.query": job.input.query,
        "prompt.few_shot": few_shot and few_shot.path,
    }
    values |= {"export": [text for spec in job.exports for text in (str(spec.path), spec.query)]}
    values |= {"prompt.media_roots": job.prompt.media_roots}
    values |= {
        "prompt.chat_template": job.prompt.chat_template if "{" not in (job.prompt.chat_template or "") else None
    }
    if hidden := [key for key, value in values.items() if HIDDEN in str(value)]:
        raise JobError(
            f"the shards' record leaves out the constants and credentials in {hidden[0]}, since they may be secrets; "
            "give the job too: shardgen merge OUTPUT JOB"
        )


def _read(folder: ShardFolder) -> _Finished | str:
    """Or what is wrong with the shard."""
    if folder.last_run is None:
        return f"shard {folder.shard} is missing"
    if not folder.last_run.has_finished:
        return f"shard {folder.shard} is unfinished ({folder.last_run.state})"
    try:
        record, manifest = JobRecord.read(folder.store), Manifest.read(folder.store)
    except JobError as error:
        return f"shard {folder.shard}: {error}"
    if record is None or not manifest.is_complete or manifest.results_id != record.results_id:
        return f"shard {folder.shard} is unfinished"
    if (own := record.job["input"].get("shard")) != str(folder.shard):
        return f"shard {folder.shard} is missing: its folder holds a run with input.shard={own or 'null'}"
    return _Finished(folder, record, any(part.rows for part in manifest.parts))


def _differences(first: JobRecord, other: JobRecord) -> list[str]:
    """In either direction, since a folder accepts some changes, such as a higher `n`, that the other shards lack."""
    lines = first.differences(other) or other.differences(first)
    if other.job["model"]["dtype"] == "auto":  # it never loaded the model
        lines = [line for line in lines if not line.startswith("model.dtype:")]
    if first.questions.keys() != other.questions.keys():
        return lines or [f"questions: was {list(first.questions)}, is now {list(other.questions)}"]
    for name, question in first.questions.items():
        lines += question.differences(other.questions[name], name) or other.questions[name].differences(question, name)
    return lines
