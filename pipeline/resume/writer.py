"""Changes an output folder, in an order that is safe to cut off anywhere.

Whatever the manifest does not name is waste, and is swept away; so a file is written before the
manifest names it, and removed only after the manifest has stopped naming it.
"""

import itertools
import threading
import time
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.errors import RunError
from pipeline.output import names
from pipeline.output.integrity import digest_of, refuse_stray_parquet, whole_parts, with_hidden_checked
from pipeline.output.job_record import JobRecord
from pipeline.output.lease import Lease
from pipeline.output.manifest import HiddenColumns, Manifest, PartEntry
from pipeline.resume.columns import OutputColumns
from pipeline.resume.diff import ResumePlan
from pipeline.resume.keys import QUESTION_KEY, RowKeys, joined
from pipeline.resume.named_files import NAMED_FILES
from pipeline.resume.removed import Removed
from pipeline.resume.scan import Slice
from pipeline.resume.stored import AnswerFile
from pipeline.sources.source import schema_to_text
from pipeline.storage.store import json_bytes

COMMIT_SECONDS = 5.0
Place = tuple[int, int, str | None]  # a part's slot, index and checksum


class OutputWriter:
    def __init__(
        self, lease: Lease, record: JobRecord, columns: OutputColumns, resume: ResumePlan, removed: Removed
    ) -> None:
        self.lease, self.record = lease, record
        self._columns, self._resume, self._removed = columns, resume, removed
        self.parts = {input_slice: self._entry_of(answer_file) for input_slice, answer_file in resume.intact.items()}
        current = {file.name: file.part for file in resume.stored.answer_files if file.part and file.is_current}
        self._before = [current[part.name] for part in resume.stored.manifest.parts if part.name in current]
        self._visible = {part.name for part in self._before}
        self._whole = [self._entry_of(answer_file) for answer_file in removed.kept if self._stays_whole(answer_file)]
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
            if self._has_begun:
                return
            self.lease.remove(self._present(names.RESULT_FILES))
            self.save_record()
            manifest = self._commit()
            self._sweep(manifest, self._resume.stored.answer_files)
            self._has_begun = True

    def save_record(self) -> None:
        self.lease.write(names.JOB, json_bytes(self.record.model_dump(mode="json")))

    def write_segment(self, content: bytes) -> str:
        name = f"{names.JOURNAL}/{self.lease.run:06d}_{next(self._numbers):08d}.arrow"
        self.lease.write(name, content)
        return name

    def write_slice(
        self, input_slice: Slice, table: pa.Table, keys: RowKeys, covered_segments: list[str]
    ) -> AnswerFile:
        """`covered_segments` hold no answer that is not in a part once this one is written."""
        name = names.part_name(input_slice.slot, input_slice.index, self.lease.run)
        place = input_slice.slot, input_slice.index, input_slice.checksum
        answer_file = self._write_part(name, table, keys, place, self._columns.omitted_inputs)
        self.parts[input_slice] = self._entry_of(answer_file)
        self._covered_segments += covered_segments
        if time.monotonic() - self._committed_at > COMMIT_SECONDS:
            self._commit()
        return answer_file

    def complete(self) -> Manifest:
        """Makes the parts exactly those of the current input, and the rows that are kept."""
        kept = [self._kept_part(answer_file) for answer_file in self._removed.kept]
        parts = self._in_order([*self.parts.values(), *kept]) or [self._empty_part()]
        if parts != self._before:
            self.begin()
        for part in parts:
            if part.name not in self._visible:
                self.lease.write(part.name, self.lease.store.read(names.pending(part.name)))
        parts = self._checked(parts)
        self.save_record()
        spare = self._removed.spare
        manifest = self._save_manifest(
            parts, [answer_file.part for answer_file in spare if answer_file.part], is_complete=True
        )
        self._sweep(manifest, spare)
        return manifest

    def finish(self, summary: bytes, succeeded: bool) -> None:
        self.lease.write(names.SUMMARY, summary)
        if not succeeded:
            self.lease.remove(self._present([names.SUCCESS]))
        elif not self._present([names.SUCCESS]):
            self.lease.write(names.SUCCESS, b"")

    def _checked(self, parts: list[PartEntry]) -> list[PartEntry]:
        """Someone may have changed the folder while the run wrote to it."""
        refuse_stray_parquet(self.lease.store)
        whole = whole_parts(self.lease.store, {part.name: part for part in parts})
        changed = [part.name for part in parts if part.name not in whole]
        changed += (names.hidden_of(part.name) for part in parts if not with_hidden_checked(self.lease.store, part))
        if changed:
            self.lease.remove(self._present([names.SUCCESS]))
            raise RunError(f"{self.lease.store}/{changed[0]} was changed while the job ran; the same command mends it")
        return list(whole.values())

    def _commit(self) -> Manifest:
        """While parts are being replaced, the old set stays current, so that no row is listed twice."""
        ours = list(self.parts.values())
        parts = self._before
        if not self._is_replacing:
            parts = self._in_order([part for part in [*ours, *self._whole] if part.name in self._visible])
        hidden = [
            answer_file.part
            for answer_file in self._resume.stored.answer_files
            if answer_file.part and not answer_file.is_current
        ]
        hidden += (part for part in ours if part.name not in self._visible)
        manifest = self._save_manifest(parts, list({part.name: part for part in hidden}.values()), is_complete=False)
        self.lease.remove(self._covered_segments)
        self._covered_segments, self._committed_at = [], time.monotonic()
        return manifest

    def _save_manifest(self, parts: list[PartEntry], pending: list[PartEntry], is_complete: bool) -> Manifest:
        manifest = Manifest(
            results_id=self.record.results_id,
            run=self.lease.run,
            is_complete=is_complete,
            parts=parts,
            pending=pending,
            files=self._resume.scan.files,
            columns=schema_to_text(self._columns.inputs),
            job_record=self.record.model_dump(mode="json"),
        )
        self.lease.write(names.MANIFEST, manifest.model_dump_json(indent=1).encode())
        return manifest

    def _write_part(self, name: str, whole: pa.Table, keys: RowKeys, place: Place, omitted: list[str]) -> AnswerFile:
        self.begin()
        table, hidden_table = self._columns.split(whole, omitted)
        content, stored_as = _parquet_bytes(table), names.pending(name) if self._is_replacing else name
        self.lease.write(names.keys_of(name), keys.tobytes())
        hidden = self._write_hidden(name, hidden_table) if hidden_table.num_columns else None
        self.lease.write(stored_as, content)
        if stored_as == name:
            self._visible.add(name)
        errors, first_error = self._columns.errors(whole, keys)
        slot, index, checksum = place
        entry = PartEntry(
            name=name,
            rows=len(table),
            bytes=len(content),
            slot=slot,
            index=index,
            checksum=checksum,
            layout=self._columns.layout,
            errors=errors,
            first_error=first_error,
            digest=digest_of(content),
            keys_digest=digest_of(keys.tobytes()),
            stamp=self.lease.store.version(stored_as),
            hidden=hidden,
            omitted=omitted,
            num_question_keys=len(keys) if keys.dtype == QUESTION_KEY else None,
        )
        return AnswerFile(stored_as, keys, entry)

    def _write_hidden(self, part: str, table: pa.Table) -> HiddenColumns:
        name, content = names.hidden_of(part), _parquet_bytes(table)
        self.lease.write(name, content)
        return HiddenColumns(names=table.column_names, digest=digest_of(content), stamp=self.lease.store.version(name))

    def _stays_whole(self, answer_file: AnswerFile) -> bool:
        return (
            bool(self._removed.kept[answer_file].all()) and self._entry_of(answer_file).layout == self._columns.layout
        )

    def _kept_part(self, answer_file: AnswerFile) -> PartEntry:
        old, is_kept = self._entry_of(answer_file), self._removed.kept[answer_file]
        if self._stays_whole(answer_file):
            return old
        table, keys = self._columns.rebuild(self.lease.store, answer_file, is_kept)
        name = names.part_name(old.slot, old.index, self.lease.run).replace(".", f"_{next(self._numbers)}.")
        omitted = [column for column in self._columns.unneeded_inputs if column in old.omitted]
        return self._entry_of(self._write_part(name, table, keys, (old.slot, old.index, None), omitted))

    def _empty_part(self) -> PartEntry:
        """Readers still get the schema."""
        if [(part.rows, part.layout) for part in self._before] == [(0, self._columns.layout)]:
            return self._before[0]
        name = names.part_name(0, 0, self.lease.run)
        return self._entry_of(self._write_part(name, self._columns.empty_table(), joined([]), (0, 0, None), []))

    def _in_order(self, parts: list[PartEntry]) -> list[PartEntry]:
        """Kept rows of a file that is gone come last."""
        ranks = {file.slot: rank for rank, file in enumerate(self._resume.scan.files)}
        return sorted(parts, key=lambda part: (ranks.get(part.slot, len(ranks)), part.slot, part.index))

    def _sweep(self, manifest: Manifest, needed: list[AnswerFile]) -> None:
        keep = {answer_file.name for answer_file in needed} | {part.name for part in manifest.parts}
        keep |= {names.pending(part.name) for part in manifest.pending}
        for part in [*manifest.parts, *manifest.pending]:
            keep |= {names.keys_of(part.name), names.hidden_of(part.name)}
        store = self.lease.store
        waste = [name for name in store.sizes() if names.PART.fullmatch(name)]
        for folder in (names.PENDING, names.JOURNAL, names.KEYS, names.HIDDEN):
            waste += (f"{folder}/{name}" for name in store.sizes(folder) if names.run_of(name))
        # `remove` checks the lease after the listing, so none of these is a successor's.
        self.lease.remove([name for name in waste if name not in keep])

    def _present(self, wanted: Iterable[str]) -> list[str]:
        present = self.lease.store.sizes()
        return [name for name in wanted if name in present]

    @staticmethod
    def _entry_of(answer_file: AnswerFile) -> PartEntry:
        assert answer_file.part
        return answer_file.part


def _parquet_bytes(table: pa.Table) -> bytes:
    buffer = pa.BufferOutputStream()
    pq.write_table(table, buffer, compression="zstd")
    return bytes(buffer.getvalue())
