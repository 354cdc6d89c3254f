"""`OUTPUT/_shards/`: an output folder for each shard, and the files by which shards that start together agree."""

import io
import re
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from pipeline.errors import DamagedOutputError
from pipeline.output import names
from pipeline.output.integrity import PARALLEL_READS
from pipeline.output.lease import Lease, LeaseRecord, read_lease_record
from pipeline.spec.input import Shard
from pipeline.storage.store import Store, damaged, json_bytes

FOLDER = re.compile(r"(0|[1-9]\d*)-of-([1-9]\d*)")
READ_ATTEMPTS = 25  # a file that another shard is creating may be half written
PAUSE_SECONDS = 0.2


class Split(BaseModel, frozen=True):
    """Written by the first shard to start."""

    first_run_at: datetime  # the date that templates see
    model: str
    revision: str | None
    files: dict[str, int] | None  # each input file's shard; None if every shard takes some rows of every file


class ChosenDtype(BaseModel, frozen=True):
    """What `model.dtype: auto` meant on the first shard to load the model."""

    model: str
    dtype: str
    is_chosen_by_cpu: bool = False


Agreement = TypeVar("Agreement", Split, ChosenDtype)
_FILE_NAMES = {Split: "split", ChosenDtype: "dtype"}


@dataclass(frozen=True)
class ShardFolder:
    shard: Shard
    store: Store
    last_run: LeaseRecord | None
    is_merged: bool  # the output has taken the answers of its last run

    @property
    def updated_at(self) -> float:
        return self.last_run.updated_at if self.last_run else 0.0

    @property
    def token(self) -> str | None:
        return self.last_run.fields.get("token") if self.last_run else None


def name_of(shard: Shard) -> str:
    return f"{names.SHARDS}/{shard.number}-of-{shard.total}"


def folder_of(output: Store, shard: Shard) -> Store:
    return output.within(name_of(shard))


def shard_folders(output: Store) -> list[ShardFolder]:
    """Every shard's folder, including those from when the job had another number of shards."""
    matches = filter(None, map(FOLDER.fullmatch, output.sizes(names.SHARDS)))
    shards = sorted(Shard(int(match[1]), int(match[2])) for match in matches)
    merged = _merged_runs(output) if shards else {}

    def read(shard: Shard) -> ShardFolder:
        last_run = read_lease_record(store := folder_of(output, shard))
        token = last_run and last_run.fields.get("token")
        return ShardFolder(shard, store, last_run, is_merged=bool(token) and merged.get(str(shard)) == token)

    with ThreadPoolExecutor(PARALLEL_READS) as threads:
        return list(threads.map(read, shards))


def latest_shards(output: Store) -> list[ShardFolder]:
    """Every shard of the split that ran last, with those that have not started."""
    if not (folders := shard_folders(output)):
        return []
    total = max(folders, key=lambda folder: folder.updated_at).shard.total
    found, shards = {folder.shard: folder for folder in folders}, (Shard(number, total) for number in range(total))
    return [found.get(shard) or ShardFolder(shard, folder_of(output, shard), None, False) for shard in shards]


def unmerged_shards(output: Store) -> list[ShardFolder]:
    """As `latest_shards`, but none once the output has all that they computed."""
    folders = latest_shards(output)
    return folders if any(folder.last_run and not folder.is_merged for folder in folders) else []


def note_merged(lease: Lease, folders: Iterable[ShardFolder]) -> None:
    """Later runs then need not read those shards, and `prune` may delete them."""
    if runs := {str(folder.shard): folder.token for folder in folders}:
        lease.write(names.MERGED, json_bytes(_merged_runs(lease.store) | runs))


def read_agreement(output: Store, total: int, kind: type[Agreement]) -> Agreement | None:
    return _find_agreement(output, total, kind)[0]


def agree(output: Store, total: int, proposal: Agreement) -> Agreement:
    """The first proposal stands."""
    tried = None
    while True:
        agreement, name = _find_agreement(output, total, type(proposal))
        if agreement or name == tried:
            return agreement or proposal
        tried = name
        with output.creating():
            output.make_folder(names.SHARDS)
            with suppress(FileExistsError):
                output.put(name, io.BytesIO(proposal.model_dump_json(indent=1).encode()), must_be_new=True)


def _find_agreement(output: Store, total: int, kind: type[Agreement]) -> tuple[Agreement | None, str]:
    """The agreement and the name of its file; or else None, and the name that a proposal must take.

    A shard that is killed as it proposes leaves half a file. To delete that would race with the other shards, so the
    next proposal takes the next name, and the last file counts.
    """
    listing, number = output.sizes(names.SHARDS), 0
    while _file_of(kind, total, number + 1) in listing:
        number += 1
    name = f"{names.SHARDS}/{_file_of(kind, total, number)}"
    for _ in range(READ_ATTEMPTS):
        try:
            return kind.model_validate_json(output.read(name)), name
        except FileNotFoundError:
            return None, name
        except ValidationError as error:
            if error.errors()[0]["type"] != "json_invalid":
                raise damaged(output, name, error, "delete it, and start the shards again") from None
            time.sleep(PAUSE_SECONDS)
    return None, f"{names.SHARDS}/{_file_of(kind, total, number + 1)}"


def _file_of(kind: type[Agreement], total: int, number: int) -> str:
    return f"_{_FILE_NAMES[kind]}-{total}{f'.{number}' if number else ''}.json"


def _merged_runs(output: Store) -> dict[str, str | None]:
    """For each shard, the token of the run that was merged. If the file is lost, the shards are just read again."""
    with suppress(DamagedOutputError):
        if isinstance(runs := output.read_json(names.MERGED), dict):
            return runs
    return {}
