"""Folders whose parquet files are not their rows: Delta and Iceberg tables."""

import shutil
import sys

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg.catalog.sql import SqlCatalog

from pipeline.errors import JobError
from pipeline.sources.discovery import open_input
from pipeline.spec.input import InputSpec
from tests.support.reading import read

ROWS = [{"id": n, "prompt": f"text {n}", "day": day} for n, day in enumerate(["a b/c%", "a b/c%", "01", None])]
TABLE = pa.Table.from_pylist(ROWS)


def by_id(path, **keys):
    return sorted(read(path, **keys), key=lambda row: row["id"])


def stamps(path):
    return {(source.name, source.stamp) for source in open_input(InputSpec(path=path)).sources}


def iceberg_table(folder):
    catalog = SqlCatalog("test", uri="sqlite:///:memory:", warehouse=f"file://{folder}")
    catalog.create_namespace("shop")
    table = catalog.create_table("shop.tickets", TABLE.schema, location=f"file://{folder}/table")
    table.append(TABLE)
    return table


def test_a_delta_table_has_only_its_current_rows(tmp_path):
    write_deltalake(tmp_path, TABLE, partition_by="day")
    DeltaTable(tmp_path).delete("id = 1")
    DeltaTable(tmp_path).update(predicate="id = 2", new_values={"prompt": "edited"})
    expected = [ROWS[0], ROWS[2] | {"prompt": "edited"}, ROWS[3]]
    assert by_id(tmp_path) == by_id(tmp_path, format="delta") == expected
    before = stamps(tmp_path)
    write_deltalake(tmp_path, pa.Table.from_pylist([ROWS[1] | {"n": 1}]), mode="append", schema_mode="merge")
    assert [row["n"] for row in by_id(tmp_path)] == [None, 1, None, None]
    assert not before & stamps(tmp_path)
    DeltaTable(tmp_path).delete()
    assert read(tmp_path) == []


def test_a_delta_table_with_deletion_vectors(tmp_path):
    write_deltalake(tmp_path, TABLE, configuration={"delta.enableDeletionVectors": "true"})
    DeltaTable(tmp_path).delete("id = 1")
    assert by_id(tmp_path) == [ROWS[0], *ROWS[2:]]


def test_an_iceberg_table_has_only_its_current_rows(tmp_path):
    table, path = iceberg_table(tmp_path), tmp_path / "table"
    first_version, before = table.metadata_location, stamps(path)
    table.append(pa.Table.from_pylist([ROWS[0] | {"id": 4}]))
    assert before < stamps(path)
    table.delete("id in (1, 4)")
    table.update_schema().rename_column("prompt", "text").commit()
    expected = [{"id": row["id"], "text": row["prompt"], "day": row["day"]} for row in (ROWS[0], *ROWS[2:])]
    assert by_id(path) == by_id(path, format="iceberg") == expected
    assert by_id(first_version) == ROWS
    with pytest.raises(JobError, match=r"is a table \(iceberg\)"):
        read(path / "data")
    newest = max((path / "metadata").glob("*.metadata.json"))
    shutil.copy(newest, newest.with_name(f"{newest.name[:5]}-failed.metadata.json"))
    with pytest.raises(JobError, match="conflicting metadata files"):
        read(path)


def test_a_table_is_never_read_as_loose_files(tmp_path, monkeypatch):
    path = tmp_path / "table"
    write_deltalake(path, TABLE, partition_by="day")
    for place, keys in [
        (tmp_path, {}),
        (path / "*/*.parquet", {}),
        (path / "day=01", {}),
        (path, {"format": "parquet"}),
    ]:
        with pytest.raises(JobError, match=r"table is a table \(delta\)"):
            read(place, **keys)
    with pytest.raises(JobError, match="no such table"):
        read(path, format="iceberg")
    with pytest.raises(JobError, match="delimiter does not apply to Delta"):
        read(path, delimiter=";")
    next(path.glob("day=01/*")).unlink()
    with pytest.raises(JobError, match=r"cannot read .*day=01"):
        read(path)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(JobError, match=r"Delta tables.*pip install deltalake.*\[delta\]"):
        read(path)
