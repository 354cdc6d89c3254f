"""A user's folder: input files, and a job that is run again and again."""

import itertools
import json

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.spec.loading import apply_overrides
from shardgen import Job, run
from tests.support.commands import job_file


def rows(numbers, **extra):
    return [{"id": number, "prompt": f"text {number}", **extra} for number in numbers]


class Project:
    def __init__(self, folder, model):
        self.folder, self.data, self.out, self.model = folder, folder / "data", folder / "out", model
        self.data.mkdir(exist_ok=True)
        self.overrides, self._fresh = [], itertools.count()

    def write(self, name, records):
        (self.data / name).write_text("".join(json.dumps(record) + "\n" for record in records))

    def settings(self, *overrides):
        settings = {"model": {"name": self.model}, "input": {"path": str(self.data)}, "output": {"path": str(self.out)}}
        apply_overrides(settings, [*self.overrides, *overrides])
        return settings

    def job_file(self, *overrides):
        return job_file(self.settings(*overrides), self.folder)

    def run(self, *overrides):
        return run(Job(**self.settings(*overrides)))

    def fresh(self, *overrides):
        """The rows that a first run would give."""
        return self.run(*overrides, f"output.path={self.folder}/fresh-{next(self._fresh)}").table().to_pylist()

    def parts(self):
        return {path.name: path.stat().st_mtime_ns for path in sorted(self.out.glob("*.parquet"))}

    def files(self):
        return {path: path.read_bytes() for path in self.out.rglob("*") if path.is_file()}

    def listed(self):
        """The rows that the manifest names."""
        parts = json.loads((self.out / "_manifest.json").read_text())["parts"]
        return [row for part in parts for row in pq.read_table(self.out / part["name"]).to_pylist()]

    def assert_holds(self, expected):
        """By the manifest in order, and to a reader of the folder."""
        assert (self.out / "_SUCCESS").exists()
        assert self.listed() == expected
        assert sorted(pq.read_table(self.out).to_pylist(), key=repr) == sorted(expected, key=repr)
        assert len({str(pq.read_schema(self.out / name)) for name in self.parts()}) == 1
        folders = {path.parent.relative_to(self.out).parts[:1] for path in self.out.rglob("*.parquet")}
        assert folders <= {(), ("_removed",), ("_last_trial",), ("_shards",)}

    def removed(self):
        return [row for path in sorted(self.out.glob("_removed/*")) for row in pq.read_table(path).to_pylist()]

    def whole_run(self):
        """The files that a trial must leave as they are."""
        return {
            path.name: path.read_bytes() for path in self.out.iterdir() if path.is_file() and path.name != "_job.json"
        }

    def holds_text(self, text):
        """Whether any file in the folder does, once it is decompressed."""
        for content in self.files().values():
            if content.startswith(b"PAR1"):
                content = repr(pq.read_table(pa.BufferReader(content)).to_pylist()).encode()
            elif content.startswith(b"ARROW1"):
                content = repr(pa.ipc.open_file(content).read_all().to_pylist()).encode()
            if text.encode() in content:
                return True
        return False


def as_before_marks(patch):
    """Has runs write parts with the version of keys that formats 1 and 2 had."""
    for module in ("writer", "scan"):
        patch.setattr(f"pipeline.resume.{module}.KEYS_VERSION", 0)
    patch.setattr("pipeline.resume.writer.OutputWriter._write_part.__defaults__", (0,))
