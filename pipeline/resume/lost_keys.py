"""Mends parts that were damaged, or whose keys file is gone, as far as the input still has their rows."""

import logging
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import JobError
from pipeline.output import names
from pipeline.output.integrity import digest_of, with_hidden_checked
from pipeline.output.manifest import PartEntry
from pipeline.resume.columns import OutputColumns
from pipeline.resume.keys import ANSWERED, KEYS_VERSION, RETRY, UNREADABLE, RowKeys
from pipeline.resume.scan import InputScan
from pipeline.resume.stored import AnswerFile, Stored
from pipeline.spec.job import Job
from pipeline.storage.store import Store

log = logging.getLogger("shardgen")


def check_damaged_parts(store: Store, stored: Stored, scan: InputScan, job: Job) -> None:
    """Raises `JobError` rather than replace a changed part whose rows may not be in the input any more."""
    places = {(input_slice.slot, input_slice.index, input_slice.checksum) for input_slice in scan.slices}
    slots = {slot for slot, _, _ in places}
    for part in stored.changed:
        if (part.slot, part.index, part.checksum) not in places and not _may_replace(part, slots, job):
            raise JobError(
                f"{store}/{part.name} was changed, and may hold rows that the input no longer has; "
                "restore it, or move it out of the folder to give them up"
            )
    for part in [*stored.changed, *stored.missing]:
        log.warning(
            "%s/%s is missing or was changed, so those of its rows that are in the input are computed again",
            store,
            part.name,
        )


def _may_replace(part: PartEntry, slots: set[int], job: Job) -> bool:
    return job.output.overwrite or (part.slot in slots and not job.keeps_removed_rows) or not part.rows


def recover_keys(store: Store, stored: Stored, scan: InputScan, columns: OutputColumns, job: Job) -> Stored:
    """While a part's input rows are unchanged, their keys are its keys.

    Raises `JobError` rather than drop a part whose rows may not be in the input any more.
    """
    slices = {(input_slice.slot, input_slice.index, input_slice.checksum): input_slice for input_slice in scan.slices}
    slots = {slot for slot, _, _ in slices}
    # Without ids, a sample depends on which copy of its row it is, and so on the rows before.
    keys_are_stable = job.input.id_column or not scan.keys["is_sampled"].any() or _only_grew(stored, scan)
    recovered = []
    for part in stored.keyless:
        has_answers = with_hidden_checked(store, part) is not None
        lost_file = names.keys_of(part.name) if has_answers else names.hidden_of(part.name)
        lost = f"{store}/{lost_file} is missing or damaged"
        input_slice = slices.get((part.slot, part.index, part.checksum or ""))
        is_outdated = input_slice and part.keys_version < KEYS_VERSION and scan.upgrade.has_marks(input_slice.positions)
        if has_answers and input_slice and part.layout == columns.layout and keys_are_stable and not is_outdated:
            log.warning("%s, so it is made again from the input", lost)
            keys = scan.keys[input_slice.positions]
            keys = _with_states(keys, columns.read_answers(AnswerFile(store, part.name, keys, part)))
            entry = part.model_copy(update={"keys_digest": digest_of(keys.tobytes()), "keys_version": KEYS_VERSION})
            recovered.append(AnswerFile(store, part.name, keys, entry))
        elif _may_replace(part, slots, job):
            log.warning("%s, so the rows of its part are computed again", lost)
        else:
            raise JobError(
                f"{lost}, and its part may hold rows that the input no longer has; "
                f"restore it, or delete {part.name} to give them up"
            )
    return replace(stored, answer_files=[*stored.answer_files, *recovered], keyless=[], recovered=recovered)


def _only_grew(stored: Stored, scan: InputScan) -> bool:
    before = [(file.slot, file.checksums) for file in stored.manifest.files]
    return stored.manifest.is_complete and before == [(file.slot, file.checksums) for file in scan.files[: len(before)]]


def _with_states(input_keys: RowKeys, answers: pa.Table) -> RowKeys:
    """A part does not say whether an error is transient, so each row without an answer is tried again."""
    has_answer = pc.equal(answers["error_kind"], "invalid_output").fill_null(True).to_numpy()
    keys = input_keys.copy()
    keys["state"] = np.where(keys["state"] == UNREADABLE, UNREADABLE, np.where(has_answer, ANSWERED, RETRY))
    return keys
