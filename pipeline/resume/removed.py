"""What becomes of finished rows that the input no longer has."""

from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from pipeline.errors import JobError
from pipeline.resume.diff import Work
from pipeline.resume.keys import ANSWERED, UNREADABLE, RowKeys, identities, joined, number_copies, positions_in
from pipeline.resume.stored import Holding
from pipeline.spec.job import Job

MOST_DROPPED = 0.1  # under `auto`


@dataclass(frozen=True)
class Removed:
    num_dropped: int = 0
    num_kept: int = 0
    kept: dict[Holding, npt.NDArray[np.bool_]] = field(default_factory=dict)  # which rows of each current part
    spare: list[Holding] = field(default_factory=list)  # not in the output, but with answers to keep for later


def keeps_removed_rows(job: Job) -> bool:
    return job.input.limit is not None or job.output.removed_rows == "keep"


def settle_removed_rows(work: Work, job: Job, has_ids: bool) -> Removed:
    """Raises `JobError` rather than drop what the user may not mean to lose."""
    intact = list(work.intact.values())
    staying = set(intact)
    others = [holding for holding in work.stored.holdings if holding not in staying]
    if not others:
        return Removed()
    present = np.sort(identities(work.survey.keys))
    keys = _stored_keys(intact, others, has_ids)
    is_gone = {holding: positions_in(present, identities(keys[holding])) < 0 for holding in others}
    del present
    if keeps_removed_rows(job):
        return _keep(is_gone, job)

    num_gone = _count_answered([keys[holding][is_gone[holding]] for holding in others])
    if not num_gone:
        return Removed()
    if not work.survey.slices:
        raise JobError(
            f"the input is empty, which would remove all {num_gone:,} finished rows; check it, or set "
            "output.removed_rows=keep. To empty the output, set output.overwrite=true"
        )
    if job.output.removed_rows == "auto" and num_gone > MOST_DROPPED * (total := _count_answered(list(keys.values()))):
        edits = "" if has_ids else " (without input.id_column, an edited row counts as gone)"
        raise JobError(
            f"{num_gone:,} of {total:,} finished rows are gone from the input{edits}, which is over "
            f"{MOST_DROPPED:.0%}; check the input, or set output.removed_rows to drop or keep"
        )
    return Removed(num_dropped=num_gone)


def _stored_keys(intact: list[Holding], others: list[Holding], has_ids: bool) -> dict[Holding, RowKeys]:
    keys = {holding: holding.keys for holding in [*intact, *others]}
    if not has_ids and not any(own["is_sampled"].any() for own in keys.values()):
        # A part stays intact while copies of its rows come and go in other files, so its numbers may be old.
        current = [holding for holding in keys if holding.is_current]
        number_copies(renumbered := joined([holding.keys for holding in current]))
        keys.update(zip(current, np.split(renumbered, np.cumsum([len(each.keys) for each in current])), strict=False))
    return keys


def _keep(is_gone: dict[Holding, npt.NDArray[np.bool_]], job: Job) -> Removed:
    if job.input.limit is None:  # a line that was malformed has since been mended, moved or deleted
        is_gone = {holding: gone & (holding.keys["state"] != UNREADABLE) for holding, gone in is_gone.items()}
    kept = {holding: gone for holding, gone in is_gone.items() if holding.is_current and gone.any()}
    return Removed(
        num_kept=sum(int((holding.keys["sample"][gone] == 0).sum()) for holding, gone in kept.items()),
        kept=kept,
        spare=[holding for holding, gone in is_gone.items() if not holding.is_current and gone.any()],
    )


def _count_answered(arrays: list[RowKeys]) -> int:
    answered = [identities(keys)[keys["state"] == ANSWERED] for keys in arrays]
    return len(np.unique(np.concatenate(answered)))
