"""Inputs that something else keeps: a Delta table, and another job's output."""

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from pipeline.sources import discovery
from shardgen import JobError
from tests.support.projects import rows
from tests.support.reading import read


def test_a_delta_table_is_topped_up_by_file(project, monkeypatch):
    project.overrides = ["input.id_column=id"]
    for numbers in (range(10), range(10, 20)):
        write_deltalake(project.data, pa.Table.from_pylist(rows(numbers)), mode="append")
    project.run()
    table = DeltaTable(project.data)
    before = set(table.file_uris())
    table.delete("id = 11")
    table.update(predicate="id = 12", new_values={"prompt": "edited"})
    opened, read_data_file = set(), discovery.read_data_file
    monkeypatch.setattr(discovery, "read_data_file", lambda f, data: opened.add(str(f)) or read_data_file(f, data))
    summary = project.run()
    assert (summary.rows, summary.rows_computed) == (19, 1)
    assert opened == set(table.file_uris()) - before
    project.assert_holds(project.fresh())


def test_an_unfinished_output_is_no_input(project):
    project.write("a.jsonl", rows(range(10)))
    project.run()
    join = f"SELECT id FROM input JOIN '{project.out}/*.parquet' USING (id)"
    inputs = [(project.out, {}), (project.out / "*.parquet", {}), (project.data, {"query": join})]
    assert [len(read(path, **keys)) for path, keys in inputs] == [10] * 3
    (project.out / "_SUCCESS").unlink()
    for path, keys in inputs:
        with pytest.raises(JobError, match="out is an unfinished shardgen output"):
            read(path, **keys)
    assert len(read(sorted(project.out.glob("*.parquet")))) == 10
