"""What a run with `input.shard` does differently: it reads only its own rows, and agrees with the other shards."""

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime

from pipeline.errors import JobError, RunError
from pipeline.output.shards import ChosenDtype, Split, agree, read_agreement
from pipeline.resume import sharding
from pipeline.resume.row_reader import RowReader
from pipeline.run.prepare import PreparedJob
from pipeline.sources.combined import Input
from pipeline.sources.discovery import FileChoice
from pipeline.spec.job import Job
from pipeline.storage.files import File
from pipeline.storage.store import Store


class ShardRun:
    def __init__(self, job: Job, will_run: bool) -> None:
        assert job.input.own_shard
        self._job, self._shard, self._will_run = job, job.input.own_shard, will_run
        self.output = Store(str(job.output.path))  # of the whole job
        self._split = read_agreement(self.output, self._shard.total, Split)
        self._dealt = self._split.files if self._split else None
        self._files: list[File] | None = None  # its own, if the input is split by file
        self.is_dtype_chosen_by_cpu = False  # if it takes its dtype from another shard

    def pin(self, job: Job, now: datetime) -> tuple[Job, datetime]:
        """With the date, and the revision and dtype that the job leaves open, as the first shard had them."""
        model, split = job.model, self._split
        if split and split.model == model.name and not model.revision:
            model = model.model_copy(update={"revision": split.revision})
        chosen = read_agreement(self.output, self._shard.total, ChosenDtype)
        if chosen and chosen.model == model.name and model.dtype == "auto":
            model = model.model_copy(update={"dtype": chosen.dtype})
            self.is_dtype_chosen_by_cpu = chosen.is_chosen_by_cpu
        return job.model_copy(update={"model": model}), split.first_run_at if split else now

    def prepare(self, prepare: Callable[[FileChoice], PreparedJob]) -> PreparedJob:
        try:
            prepared = prepare(self._own_files)
        except JobError:
            if self._files is None:
                raise
            prepared = prepare(list)  # the job may read a column that only the other shards' files have
        if awaited := sorted(prepared.awaited_fits):
            raise JobError(
                f"input.shard: other questions follow '{awaited[0]}', whose calibration needs the rows of all shards. "
                "Run the shards without those questions and without output.refit, merge, and then add the questions"
            )
        return prepared

    def has_agreed(self, prepared: PreparedJob) -> bool:
        """Proposes its own split if there is none yet. False if another shard's came first."""
        if self._split or not self._will_run:
            return True
        model, revision = self._job.model.name, prepared.models.target.revision
        proposal = Split(first_run_at=prepared.chat.now, model=model, revision=revision, files=self._dealt)
        self._split = agree(self.output, self._shard.total, proposal)
        self._dealt = self._split.files
        return self._split == proposal

    def agree_on_dtype(self, job: Job, dtype: str, *, is_cpu: bool) -> None:
        """`job` is as it was pinned, and `dtype` is what its actors have loaded."""
        if job.model.dtype == "auto":
            proposal = ChosenDtype(model=job.model.name, dtype=dtype, is_chosen_by_cpu=is_cpu)
            chosen = agree(self.output, self._shard.total, proposal)
            if chosen.model == job.model.name and chosen.dtype != dtype:
                raise RunError(
                    f"model.dtype: this shard's devices chose {dtype}, and another shard's chose {chosen.dtype} first; "
                    f"run the same command again, and it uses {chosen.dtype}"
                )

    def own_rows(self, data: Input, reader: RowReader) -> Input:
        if self._files is None:
            return sharding.own_rows(data, reader, self._shard)
        names = set(map(str, self._files))
        return replace(data, sources=[source for source in data.sources if source.name in names])

    def _own_files(self, files: list[File]) -> list[File]:
        spec, (number, total) = self._job.input, self._shard
        if self._split is None:
            self._dealt = sharding.deal_files(files, spec, total)
        if self._dealt is None or not sharding.may_split_by_file(self._job):
            self._files = None
            return files
        shards = sharding.shards_of_files(files, spec, self._dealt, total)
        self._files = [file for file, shard in zip(files, shards, strict=True) if shard == number]
        return self._files
