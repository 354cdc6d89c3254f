"""Deletes files of an output folder: those that its manifest no longer names, and on request what was set aside."""

from collections.abc import Iterable
from typing import NamedTuple

from pipeline.errors import JobError, RunError
from pipeline.output import names
from pipeline.output.job_record import JobRecord
from pipeline.output.lease import Lease, LeasedFolder, read_lease_record, wait_for_turn
from pipeline.output.manifest import Manifest
from pipeline.output.shards import ShardFolder, name_of, shard_folders, unmerged_shards
from pipeline.storage.store import Store


class Pruned(NamedTuple):
    removed_rows: int
    questions: list[str]
    shards: int
    num_bytes: int


def remove_unlisted(folder: LeasedFolder, manifest: Manifest, needed: Iterable[str] = ()) -> int:
    """Keeps what the manifest names, and the files `needed`. Returns the number of bytes that it deleted."""
    keep = {*needed, *(part.name for part in manifest.parts)}
    keep |= {names.pending(part.name) for part in manifest.pending}
    keep |= {names.removed(part.name) for part in manifest.removed}
    for part in [*manifest.parts, *manifest.pending, *manifest.removed]:
        keep |= {names.keys_of(part.name), names.hidden_of(part.name)}
    store = folder.store
    listing = store.sizes()
    ours = {name: size for name, size in listing.items() if names.PART.fullmatch(name)}
    for inner in (names.REMOVED, names.PENDING, names.JOURNAL, names.SET_ASIDE, names.KEYS, names.HIDDEN):
        ours |= {f"{inner}/{name}": size for name, size in store.sizes(inner).items() if names.run_of(name)}
    waste = [name for name in ours if name not in keep]
    folder.remove(waste)  # it checks the lease after the listing, so none of these is a successor's
    if names.REMOVED in listing and not store.sizes(names.REMOVED):
        folder.remove_folder(names.REMOVED)
    if names.LAST_TRIAL in listing:
        folder.remove_folder(names.LAST_TRIAL)
    return sum(ours[name] for name in waste)


def prune(store: Store) -> Pruned:
    """Leaves only the output's own rows and answers. It may be cut off, and run again."""
    last_run = wait_for_turn(store)
    if unmerged_shards(store):
        raise JobError(f"{store} has shards that are not merged yet, and need what is set aside; merge them first")
    record, manifest, last = JobRecord.read(store), Manifest.read(store), read_lease_record(store)
    if record is None:
        raise JobError(f"no run has written to {store}; give the output.path of a job")
    if not manifest.is_complete or manifest.results_id != record.results_id:
        raise JobError(f"the last run on {store} did not finish, and needs what is set aside; run its job first")
    lease = Lease(store, max(last_run, manifest.run) + 1)
    folder, fields = LeasedFolder(lease), last.fields if last else {}
    lease.progress = fields.get("progress", {})  # so that `status` still tells of the last run
    try:
        if Manifest.read(store) != manifest:
            raise RunError(f"a run changed {store} as this command began; run it again")
        # The questions are forgotten last: until then their names are taken, by answers that may still be there.
        bare = manifest.model_copy(update={"removed": [], "pending": [], "run": lease.run})
        lease.write(names.MANIFEST, bare.to_bytes())
        num_bytes = remove_unlisted(folder, bare)
        shards = shard_folders(store)
        remove_shards(folder, shards)
        folder.remove_folder(names.SHARDS)
        lease.remove([names.MERGED])
        if record.other_questions:
            asked = record.model_copy(update={"other_questions": []})
            lease.write(
                names.MANIFEST, bare.model_copy(update={"job_record": asked.model_dump(mode="json")}).to_bytes()
            )
            lease.write(names.JOB, asked.to_bytes())
    finally:
        state = fields.get("state", "succeeded")
        lease.release("died" if state == "running" else state, fields.get("error"))
    questions = [question.stored_as.partition("#")[0] for question in record.other_questions]
    return Pruned(sum(part.rows for part in manifest.removed), list(dict.fromkeys(questions)), len(shards), num_bytes)


def remove_shards(folder: LeasedFolder, shards: list[ShardFolder]) -> None:
    """A shard's record of its runs goes first, so that one that is half deleted is not taken for finished."""
    for shard in shards:
        folder.remove_folder(f"{name_of(shard.shard)}/{names.RUNS}")
        folder.remove_folder(name_of(shard.shard))
