"""What becomes of finished rows that the input no longer has."""

from dataclasses import dataclass, field, replace

import numpy as np

from pipeline.errors import JobError
from pipeline.output import names
from pipeline.resume.columns import OutputColumns
from pipeline.resume.diff import ResumePlan
from pipeline.resume.keys import (
    ANSWERED,
    UNREADABLE,
    Digests,
    Mask,
    RowKeys,
    identities,
    input_row_of,
    is_in,
    joined,
    number_copies,
    row_starts,
    sorted_digests,
)
from pipeline.resume.stored import AnswerFile
from pipeline.spec.input import CHUNK_INDEX
from pipeline.spec.job import Job

MAX_DROPPED_FRACTION = 0.1  # under `auto`


@dataclass(frozen=True)
class Removed:
    """The masks have a value for each of a file's keys."""

    num_dropped: int = 0  # moved, or deleted
    num_kept: int = 0
    kept: dict[AnswerFile, Mask] = field(default_factory=dict)  # of current parts: the rows that stay in the output
    # Rows to copy to a new part in `_removed/`, from a current part, or from one there that other rows leave.
    moved: dict[AnswerFile, Mask] = field(default_factory=dict)
    outdated: list[AnswerFile] = field(default_factory=list)  # the parts in `_removed/` that rows leave
    deleted: Digests | None = None  # under `drop`: the sorted identities of the rows that leave

    def describe(self) -> str:
        fate = f"move to {names.REMOVED}/" if self.deleted is None else "are deleted"
        return f"{self.num_dropped:,} finished rows are gone from the input, and {fate}"


def settle_removed_rows(resume: ResumePlan, job: Job, has_ids: bool) -> Removed:
    """Raises `JobError` rather than remove what the user may not mean to."""
    intact = list(resume.intact.values())
    staying = set(intact)
    others = [answer_file for answer_file in resume.stored.answer_files if answer_file not in staying]
    if not others and not resume.stored.removed:
        return Removed()
    present = np.sort(identities(resume.scan.keys))
    keys = _stored_keys(intact, others, has_ids)
    is_gone = {answer_file: ~is_in(present, identities(keys[answer_file])) for answer_file in others}
    leaving = {answer_file: gone for answer_file, gone in is_gone.items() if answer_file.is_current and gone.any()}

    # A row that came back in a run that was cut off may be both in a current part and in `_removed/`.
    in_output = sorted_digests(identities(keys[answer_file][gone]) for answer_file, gone in leaving.items())
    moved, outdated = {}, []
    for answer_file in resume.stored.removed:
        rows = identities(answer_file.keys)
        if (is_back := is_in(present, rows) | is_in(in_output, rows)).any():
            outdated.append(answer_file)
            moved[answer_file] = ~is_back
    del present

    if job.keeps_removed_rows:
        kept = _kept_rows(leaving, job)
        num_kept = sum(len(row_starts(answer_file.keys[rows])) for answer_file, rows in kept.items())
        return Removed(0, num_kept, kept, moved, outdated)
    is_dropping = job.output.removed_rows == "drop"
    # Otherwise the journal's answers are set aside, and they may be a trial's, whose rows were never in the output.
    gone_keys = [keys[answer_file][gone] for answer_file, gone in is_gone.items() if answer_file.part or is_dropping]
    num_gone = _count_answered(gone_keys)
    if num_gone and not job.input.shard:  # the merge checks the share of the whole output
        _check_input_has_rows(num_gone, resume)
        if job.output.removed_rows == "auto" and job.input.chunk:
            _check_share_gone(*_count_texts(intact, is_gone), "texts", has_ids)
        elif job.output.removed_rows == "auto":
            _check_share_gone(num_gone, _count_answered(list(keys.values())), "rows", has_ids)
    if is_dropping:
        return Removed(num_gone, 0, {}, moved, outdated, sorted_digests(map(identities, gone_keys)))
    for answer_file, gone in leaving.items():
        moved[replace(answer_file, keys=keys[answer_file])] = gone & _has_an_answer(answer_file.keys)
    return Removed(num_gone, 0, {}, moved, outdated)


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


def _kept_rows(leaving: dict[AnswerFile, Mask], job: Job) -> dict[AnswerFile, Mask]:
    if job.input.is_partial:
        return leaving
    # A line that was malformed has since been mended, moved or deleted.
    kept = {answer_file: gone & (answer_file.keys["state"] != UNREADABLE) for answer_file, gone in leaving.items()}
    return {answer_file: rows for answer_file, rows in kept.items() if rows.any()}


def _check_input_has_rows(num_gone: int, resume: ResumePlan) -> None:
    if not resume.scan.slices:
        raise JobError(
            f"the input is empty, which would remove all {num_gone:,} finished rows; check it, or set "
            "output.removed_rows=keep. To empty the output, set output.overwrite=true"
        )


def _count_texts(intact: list[AnswerFile], is_gone: dict[AnswerFile, Mask]) -> tuple[int, int]:
    """Those that have lost every piece, and all. An edit may leave a text with far fewer pieces, or with other ones."""
    gone, indexes = [np.zeros(0, bool)], [np.zeros(0, np.int32)]
    files = (file for file in [*intact, *is_gone] if file.is_current and len(file.keys))
    for file in sorted(files, key=lambda file: (file.entry.slot, file.entry.index)):
        starts, column = row_starts(file.keys), file.read([CHUNK_INDEX]).column(0).to_numpy()
        indexes.append(column if len(column) == len(starts) else column[starts])  # a row for each sample
        gone.append(is_gone[file][starts] if file in is_gone else np.zeros(len(starts), bool))
    firsts = np.flatnonzero(np.concatenate(indexes) == 0)
    return int(np.logical_and.reduceat(np.concatenate(gone), firsts).sum()), len(firsts)


def _check_share_gone(num_gone: int, total: int, unit: str, has_ids: bool) -> None:
    if num_gone > MAX_DROPPED_FRACTION * total:
        edits = "" if has_ids else " (without input.id_column, an edited row counts as gone)"
        raise JobError(
            f"{num_gone:,} of {total:,} finished {unit} are gone from the input{edits}, which is over "
            f"{MAX_DROPPED_FRACTION:.0%}; check the input, or set output.removed_rows to move, drop or keep"
        )


def _has_an_answer(keys: RowKeys) -> Mask:
    """For each key, whether any key of its row does."""
    by_row: Mask = np.logical_or.reduceat(keys["state"] == ANSWERED, row_starts(keys))
    return by_row[input_row_of(keys)]


def _count_answered(arrays: list[RowKeys]) -> int:
    return len(np.unique(sorted_digests(identities(keys)[keys["state"] == ANSWERED] for keys in arrays)))
