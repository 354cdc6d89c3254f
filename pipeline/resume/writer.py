"""Changes an output folder, in an order that is safe to cut off anywhere.

Whatever the manifest does not name is waste, and is swept away; so a file is written before the
manifest names it, and removed only after the manifest has stopped naming it.
"""

import itertools
import threading
import time
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from pipeline.errors import RunError
from pipeline.output import names
from pipeline.output.cleanup import remove_unlisted
from pipeline.output.integrity import refuse_stray_parquet, whole_parts, with_hidden_checked
from pipeline.output.job_record import JobRecord
from pipeline.output.lease import Lease, LeasedFolder
from pipeline.output.manifest import Manifest, PartEntry
from pipeline.resume.columns import OutputColumns
from pipeline.resume.diff import ResumePlan
from pipeline.resume.keys import KEYS_VERSION, RowKeys, identities, is_in, joined
from pipeline.resume.named_files import NAMED_FILES
from pipeline.resume.parts import copy_to_removed, write_part
from pipeline.resume.removed import Removed
from pipeline.resume.scan import Slice
from pipeline.resume.set_aside import segments_to_set_aside
from pipeline.resume.stored import AnswerFile, AnswerIndex, Stored, segment_bytes
from pipeline.sources.source import schema_to_text, take_rows

COMMIT_SECONDS = 5.0
Place = tuple[int, int, str | None]  # a part's slot, index and checksum


class OutputWriter:
    def __init__(
        self, lease: Lease, record: JobRecord, columns: OutputColumns, resume: ResumePlan, removed: Removed
    ) -> None:
        self.folder, self.record = LeasedFolder(lease), record
        self._lease, self._columns, self._resume, self._removed = lease, columns, resume, removed
        # An intact part's keys are those that the input has now.
        self.parts = {
            input_slice: answer_file.entry.model_copy(update={"keys_version": KEYS_VERSION})
            for input_slice, answer_file in resume.intact.items()
        }
        current = {file.name: file.entry for file in resume.stored.answer_files if file.is_current}
        self._before = [current[part.name] for part in resume.stored.manifest.parts if part.name in current]
        self._visible = {part.name for part in self._before}
        self._whole = [answer_file.entry for answer_file in removed.kept if self._stays_whole(answer_file)]
        self._is_replacing = bool(self._visible - {part.name for part in [*self.parts.values(), *self._whole]})
        self._covered_segments: list[str] = []
        self._committed_at = time.monotonic()
        self._numbers = itertools.count()
        self._has_begun, self._beginning = False, threading.Lock()
        for answer_file in resume.stored.recovered:
            lease.write(names.keys_of(answer_file.name), answer_file.keys.tobytes())
        if resume.scan.named_files:
            lease.write(NAMED_FILES, resume.scan.named_files)

    def begin(self) -> None:
        """Call just before anything is written, from any thread. Until then, the earlier output stands."""
        with self._beginning:
            if not self._has_begun:
                self._begin()
                self._has_begun = True

    def save_record(self) -> None:
        self.folder.write(names.JOB, self.record.to_bytes())

    def write_segment(self, answers: pa.Table, keys: RowKeys, folder: str = names.JOURNAL) -> str:
        name = f"{folder}/{self._lease.run:06d}_{next(self._numbers):08d}.arrow"
        self._lease.write(name, segment_bytes(answers, keys, self.record.results_id))
        return name

    def write_slice(
        self, input_slice: Slice, table: pa.Table, keys: RowKeys, covered_segments: list[str]
    ) -> AnswerFile:
        """`covered_segments` hold no answer that is not in a part once this one is written."""
        name = names.part_name(input_slice.slot, input_slice.index, self._lease.run)
        place = input_slice.slot, input_slice.index, input_slice.checksum
        answer_file = self._write_part(name, table, keys, place, self._columns.omitted_inputs)
        self.parts[input_slice] = answer_file.entry
        self._covered_segments += covered_segments
        if time.monotonic() - self._committed_at > COMMIT_SECONDS:
            self._commit()
        return answer_file

    def complete(self) -> Manifest:
        """Makes the parts exactly those of the current input, and the rows that are kept."""
        not_current = AnswerIndex([file for file in self._resume.stored.all_files if not file.is_current])
        kept = [self._kept_part(answer_file, not_current) for answer_file in self._removed.kept]
        parts = self._in_order([*self.parts.values(), *(file.entry for file in kept)]) or [self._empty_part()]
        if [part.name for part in parts] != [part.name for part in self._before]:
            self.begin()
        removed, removed_entries = self._move_removed_rows()
        set_aside = self._set_aside([*self._resume.intact.values(), *kept, *removed])
        return self._publish(parts, removed_entries, set_aside)

    def derive_again(self, columns: OutputColumns, manifest: Manifest) -> Manifest:
        """After `complete`: replaces every part by one whose derived columns are those of `columns`."""
        self.folder.remove(self._present(names.RESULT_FILES))
        self.save_record()
        self._columns, self._is_replacing, self._has_begun = columns, True, True
        stored, successors = Stored.read(self.folder.store, manifest, manifest.results_id), {}
        for part in (file for file in stored.answer_files if file.is_current):
            old, table = part.entry, columns.derived_again(part)
            place = old.slot, old.index, old.checksum
            new = self._write_part(self._name_after(old), table, part.keys, place, old.omitted, old.keys_version)
            successors[old.name] = new.entry
        if changed := [part.name for part in manifest.parts if part.name not in successors]:
            raise self._changed(changed[0])
        self.parts = {input_slice: successors[part.name] for input_slice, part in self.parts.items()}
        parts = [successors[part.name] for part in manifest.parts]
        return self._publish(parts, manifest.removed, [file.name for file in stored.set_aside])

    def finish(self, summary: bytes, succeeded: bool) -> None:
        earned = [names.TRIAL if self.record.is_trial else names.SUCCESS] if succeeded else []
        present = self._present(names.MARKERS)
        self.folder.remove([marker for marker in present if marker not in earned])
        self.folder.write(names.SUMMARY, summary)
        if earned and earned[0] not in present:
            self.folder.write(earned[0], b"")

    def _publish(self, parts: list[PartEntry], removed: list[PartEntry], set_aside: list[str]) -> Manifest:
        for part in parts:
            if part.name not in self._visible:
                self.folder.write(part.name, self.folder.store.read(names.pending(part.name)))
        parts = self._checked(parts)
        self.save_record()
        manifest = self._save_manifest(parts, [], removed, is_complete=True)
        remove_unlisted(self.folder, manifest, set_aside)
        return manifest

    def _begin(self) -> None:
        self.folder.remove(self._present(names.RESULT_FILES))
        self.save_record()
        stored = self._resume.stored
        remove_unlisted(self.folder, self._commit(), (file.name for file in [*stored.answer_files, *stored.set_aside]))

    def _move_removed_rows(self) -> tuple[list[AnswerFile], list[PartEntry]]:
        """The parts that `_removed/` then holds answers in; and its entries, with those that someone has changed."""
        stored, outdated = self._resume.stored, {file.entry.name for file in self._removed.outdated}
        files = [file for file in stored.removed if file.entry.name not in outdated]
        files += (
            copy_to_removed(self.folder, self._name_after(file.entry), file, is_moved)
            for file, is_moved in self._removed.moved.items()
            if is_moved.any()
        )
        entries = {part.name: part for part in stored.manifest.removed if part.name not in outdated}
        return files, list((entries | {file.entry.name: file.entry for file in files}).values())

    def _set_aside(self, staying: list[AnswerFile]) -> list[str]:
        """Saves the answers that only the other files hold. Returns the names of all that is set aside."""
        stored, deleted, segments = self._resume.stored, self._removed.deleted, {}
        for file in stored.set_aside:
            rows = np.flatnonzero(~is_in(deleted, identities(file.keys))) if deleted is not None else None
            if rows is None or len(rows) == len(file.keys):
                segments[file.name] = file.keys
                continue
            if len(rows):
                keys = file.keys[rows]
                segments[self.write_segment(take_rows(file.read(), rows), keys, names.SET_ASIDE)] = keys
            self.folder.remove([file.name])  # now, since after the commit no run would know that these rows left
        staying_names = {file.name for file in staying}
        outgoing = [file for file in [*stored.answer_files, *stored.removed] if file.name not in staying_names]
        staying_keys = [self._resume.scan.keys, *(file.keys for file in staying), *segments.values(), stored.outdated]
        new = segments_to_set_aside(outgoing, staying_keys, self._columns, self.record, deleted)
        return [*segments, *(self.write_segment(answers, keys, names.SET_ASIDE) for answers, keys in new)]

    def _checked(self, parts: list[PartEntry]) -> list[PartEntry]:
        """Someone may have changed the folder while the run wrote to it."""
        store = self.folder.store
        refuse_stray_parquet(store)
        whole = whole_parts(store, {part.name: part for part in parts})
        changed = [part.name for part in parts if part.name not in whole]
        changed += (names.hidden_of(part.name) for part in parts if not with_hidden_checked(store, part))
        if changed:
            self.folder.remove(self._present(names.MARKERS))
            raise self._changed(changed[0])
        return list(whole.values())

    def _changed(self, name: str) -> RunError:
        return RunError(f"{self.folder.store}/{name} was changed while the job ran; the same command mends it")

    def _commit(self) -> Manifest:
        """While parts are being replaced, the old set stays current, so that no row is listed twice."""
        ours, stored = list(self.parts.values()), self._resume.stored
        parts = self._before
        if not self._is_replacing:
            parts = self._in_order([part for part in [*ours, *self._whole] if part.name in self._visible])
        hidden = [file.part for file in stored.answer_files if file.part and not file.is_current]
        hidden += (part for part in ours if part.name not in self._visible)
        pending = list({part.name: part for part in hidden}.values())
        manifest = self._save_manifest(parts, pending, stored.manifest.removed, is_complete=False)
        self.folder.remove(self._covered_segments)
        self._covered_segments, self._committed_at = [], time.monotonic()
        return manifest

    def _save_manifest(
        self, parts: list[PartEntry], pending: list[PartEntry], removed: list[PartEntry], is_complete: bool
    ) -> Manifest:
        manifest = Manifest(
            results_id=self.record.results_id,
            run=self._lease.run,
            is_complete=is_complete,
            parts=parts,
            pending=pending,
            removed=removed,
            files=self._resume.scan.files,
            columns=schema_to_text(self._columns.inputs),
            job_record=self.record.model_dump(mode="json"),
        )
        self.folder.write(names.MANIFEST, manifest.to_bytes())
        return manifest

    def _write_part(
        self,
        name: str,
        whole: pa.Table,
        keys: RowKeys,
        place: Place,
        omitted: list[str],
        keys_version: int = KEYS_VERSION,
    ) -> AnswerFile:
        self.begin()
        errors, first_error = self._columns.errors(whole, keys)
        slot, index, checksum = place
        entry = PartEntry(
            name=name,
            rows=0,
            bytes=0,
            slot=slot,
            index=index,
            checksum=checksum,
            layout=self._columns.layout,
            errors=errors,
            first_error=first_error,
            omitted=omitted,
            keys_version=keys_version,
        )
        stored_as = names.pending(name) if self._is_replacing else name
        table, hidden_table = self._columns.split(whole, omitted)
        answer_file = write_part(self.folder, stored_as, entry, table, hidden_table, keys)
        if stored_as == name:
            self._visible.add(name)
        return answer_file

    def _stays_whole(self, answer_file: AnswerFile) -> bool:
        return bool(self._removed.kept[answer_file].all()) and answer_file.entry.layout == self._columns.layout

    def _kept_part(self, answer_file: AnswerFile, others: AnswerIndex) -> AnswerFile:
        if self._stays_whole(answer_file):
            return answer_file
        old = answer_file.entry
        table, keys = self._columns.rebuild(answer_file, self._removed.kept[answer_file], others)
        omitted = [column for column in self._columns.unneeded_inputs if column in old.omitted]
        place = old.slot, old.index, None
        return self._write_part(self._name_after(old), table, keys, place, omitted, old.keys_version)

    def _name_after(self, old: PartEntry) -> str:
        """For some of that part's rows."""
        return names.part_name(old.slot, old.index, self._lease.run).replace(".", f"_{next(self._numbers)}.")

    def _empty_part(self) -> PartEntry:
        """Readers still get the schema."""
        if [(part.rows, part.layout) for part in self._before] == [(0, self._columns.layout)]:
            return self._before[0]
        name = names.part_name(0, 0, self._lease.run)
        return self._write_part(name, self._columns.empty_table(), joined([]), (0, 0, None), []).entry

    def _in_order(self, parts: list[PartEntry]) -> list[PartEntry]:
        """Kept rows of a file that is gone come last."""
        ranks = {file.slot: rank for rank, file in enumerate(self._resume.scan.files)}
        return sorted(parts, key=lambda part: (ranks.get(part.slot, len(ranks)), part.slot, part.index))

    def _present(self, wanted: Iterable[str]) -> list[str]:
        present = self.folder.store.sizes()
        return [name for name in wanted if name in present]


class TrialWriter(OutputWriter):
    """Writes a trial as an output of its own, inside a folder whose rows it must leave as they are.

    Its answers also stay in that folder's journal, where later runs find them.
    """

    def __init__(
        self, lease: Lease, record: JobRecord, columns: OutputColumns, resume: ResumePlan, outer_record: JobRecord
    ) -> None:
        super().__init__(lease, record, columns, resume, Removed())
        self.folder, self._outer_record = LeasedFolder(lease, names.LAST_TRIAL), outer_record

    def write_slice(
        self, input_slice: Slice, table: pa.Table, keys: RowKeys, covered_segments: list[str]
    ) -> AnswerFile:
        return super().write_slice(input_slice, table, keys, [])

    def _begin(self) -> None:
        for inner in (names.KEYS, names.HIDDEN, names.PENDING):
            self.folder.store.make_folder(inner)
        if (record := self._outer_record.knowing(self.record.known_questions)) != self._outer_record.knowing([]):
            self._lease.write(names.JOB, record.to_bytes())
        super()._begin()
