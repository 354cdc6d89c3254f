"""What becomes of finished rows that the input no longer has."""

from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from pipeline.errors import JobError
from pipeline.resume.columns import OutputColumns
from pipeline.resume.diff import ResumePlan
from pipeline.resume.keys import (
    ANSWERED,
    UNREADABLE,
    RowKeys,
    identities,
    joined,
    number_copies,
    positions_in,
    row_starts,
)
from pipeline.resume.stored import AnswerFile
from pipeline.spec.job import Job

MAX_DROPPED_FRACTION = 0.1  # under `auto`


@dataclass(frozen=True)
class Removed:
    num_dropped: int = 0
    num_kept: int = 0
    kept: dict[AnswerFile, npt.NDArray[np.bool_]] = field(default_factory=dict)  # which rows of each current part
    spare: list[AnswerFile] = field(default_factory=list)  # not in the output, but with answers to keep for later


def settle_removed_rows(resume: ResumePlan, job: Job, has_ids: bool) -> Removed:
    """Raises `JobError` rather than drop what the user may not mean to lose."""
    intact = list(resume.intact.values())
    staying = set(intact)
    others = [answer_file for answer_file in resume.stored.answer_files if answer_file not in staying]
    if not others:
        return Removed()
    present = np.sort(identities(resume.scan.keys))
    keys = _stored_keys(intact, others, has_ids)
    is_gone = {answer_file: positions_in(present, identities(keys[answer_file])) < 0 for answer_file in others}
    del present
    if job.keeps_removed_rows:
        return _keep(is_gone, job)

    num_gone = _count_answered([keys[answer_file][is_gone[answer_file]] for answer_file in others])
    if not num_gone:
        return Removed()
    if not resume.scan.slices:
        raise JobError(
            f"the input is empty, which would remove all {num_gone:,} finished rows; check it, or set "
            "output.removed_rows=keep. To empty the output, set output.overwrite=true"
        )
    if job.output.removed_rows == "auto" and num_gone > MAX_DROPPED_FRACTION * (
        total := _count_answered(list(keys.values()))
    ):
        edits = "" if has_ids else " (without input.id_column, an edited row counts as gone)"
        raise JobError(
            f"{num_gone:,} of {total:,} finished rows are gone from the input{edits}, which is over "
            f"{MAX_DROPPED_FRACTION:.0%}; check the input, or set output.removed_rows to drop or keep"
        )
    return Removed(num_dropped=num_gone)


def check_kept_columns(removed: Removed, columns: OutputColumns) -> None:
    """A kept row is written again from what is stored, since this run does not read it."""
    omitted = {name for answer_file in removed.kept if answer_file.part for name in answer_file.part.omitted}
    if lacking := [name for name in columns.inputs.names if name in omitted and name not in columns.unneeded_inputs]:
        raise JobError(
            f"the job needs the column '{lacking[0]}' of finished rows that this run does not read, and output.columns "
            "left it out when they were written; run once on an input that has them, without input.limit or "
            "input.sample, or do without the column"
        )


def _stored_keys(intact: list[AnswerFile], others: list[AnswerFile], has_ids: bool) -> dict[AnswerFile, RowKeys]:
    keys = {answer_file: answer_file.keys for answer_file in [*intact, *others]}
    if not has_ids and not any(file_keys["is_sampled"].any() for file_keys in keys.values()):
        # A part stays intact while copies of its rows come and go in other files, so its numbers may be old.
        current = [answer_file for answer_file in keys if answer_file.is_current]
        renumbered = joined([answer_file.keys for answer_file in current])
        number_copies(renumbered)
        ends = np.cumsum([len(answer_file.keys) for answer_file in current])
        keys.update(zip(current, np.split(renumbered, ends), strict=False))
    return keys


def _keep(is_gone: dict[AnswerFile, npt.NDArray[np.bool_]], job: Job) -> Removed:
    if not job.input.is_partial:  # a line that was malformed has since been mended, moved or deleted
        is_gone = {
            answer_file: gone & (answer_file.keys["state"] != UNREADABLE) for answer_file, gone in is_gone.items()
        }
    kept = {answer_file: gone for answer_file, gone in is_gone.items() if answer_file.is_current and gone.any()}
    return Removed(
        num_kept=sum(len(row_starts(answer_file.keys[gone])) for answer_file, gone in kept.items()),
        kept=kept,
        spare=[answer_file for answer_file, gone in is_gone.items() if not answer_file.is_current and gone.any()],
    )


def _count_answered(arrays: list[RowKeys]) -> int:
    answered = [identities(keys)[keys["state"] == ANSWERED] for keys in arrays]
    return len(np.unique(np.concatenate(answered)))
