"""`input.shard`: which rows are a shard's.

With many files of similar size, each file belongs to one shard. Otherwise a row's identity decides, and the copies of a
row without an id stay together, so that they are numbered as in the whole input. Adding rows moves no other row.
"""

import heapq
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np
import numpy.typing as npt
import xxhash

from pipeline.output.integrity import PARALLEL_READS
from pipeline.resume.row_reader import RowReader
from pipeline.sources.combined import Input
from pipeline.sources.listing import root_of
from pipeline.sources.opening import reading
from pipeline.sources.source import Rows, Source
from pipeline.sources.unification import conform
from pipeline.spec.input import InputSpec, Shard
from pipeline.spec.job import Job
from pipeline.spec.section import as_list
from pipeline.storage.files import File, locate

MIN_FILES_PER_SHARD = 2
MAX_IMBALANCE = 1.25  # the largest shard's bytes, over the mean


def may_split_by_file(job: Job) -> bool:
    """A query sees all the files. A sample of a row without an id depends on the row's copies in the other files."""
    is_sampled = any(each.decoding.temperature > 0 for each in job.plain_jobs.values())
    return job.input.query is None and bool(job.input.id_column or not is_sampled)


def deal_files(files: list[File], spec: InputSpec, total: int) -> dict[str, int] | None:
    """A shard for each file's name, or None if whole files cannot give the shards similar amounts."""
    if total == 1 or len(files) < MIN_FILES_PER_SHARD * total:
        return None
    sizes: dict[str, int] = {}
    with ThreadPoolExecutor(PARALLEL_READS) as threads:
        for name, size in zip(_names_of(files, spec), threads.map(_size_of, files), strict=True):
            sizes[name] = sizes.get(name, 0) + size
    loads, dealt = [(0, number) for number in range(total)], {}
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        load, dealt[name] = loads[0]
        heapq.heapreplace(loads, (load + sizes[name], dealt[name]))
    return dealt if max(loads)[0] * total <= MAX_IMBALANCE * sum(sizes.values()) else None


def shards_of_files(files: list[File], spec: InputSpec, dealt: dict[str, int], total: int) -> list[int]:
    """A file that came after the others were dealt goes by its name."""
    names = _names_of(files, spec)
    return [dealt.get(name, xxhash.xxh3_64_intdigest(name.encode()) % total) for name in names]


def shards_of_rows(identities: npt.NDArray[np.uint64], total: int) -> npt.NDArray[np.uint64]:
    """`identities` is [rows, 2]. The copies of a row differ only in the second word."""
    return identities[:, 0] % np.uint64(total)


def own_rows(data: Input, reader: RowReader, shard: Shard) -> Input:
    def of_shard(source: Source) -> Source:
        def read() -> Iterator[Rows]:
            for rows in (batch for whole in source.read() for batch in whole.batches()):
                identities = reader.identities(conform(rows, data.schema, source.name))
                yield rows.take(np.flatnonzero(shards_of_rows(identities, shard.total) == shard.number))

        return replace(source, num_rows=None, read=read)

    return replace(data, sources=[of_shard(source) for source in data.sources])


def _names_of(files: list[File], spec: InputSpec) -> list[str]:
    """Relative to `input.path`, which Ray unpacks or a machine mounts at a place of its own."""
    roots = {each for url in as_list(spec.path) for each in (locate(url)[1].rstrip("/"), root_of(locate(url)[1]))}
    names = []
    for path in (PurePosixPath(file.path) for file in files):
        root = next((parent for parent in path.parents if str(parent) in roots), path.parent)
        names.append(ascii(str(path.relative_to(root)))[1:-1])
    return names


def _size_of(file: File) -> int:
    with reading(str(file)):
        return int(file.ask(lambda: file.filesystem.info(file.path))["size"] or 0)
