"""What the driver does in Arrow for usual rows gives exactly what it does row by row for the others."""

import json
import random

import numpy as np
import pyarrow as pa
import pytest

from jobs.tasks.registry import make_task
from pipeline.resume.scan import checksum_of
from pipeline.run.plan import RunPlan
from pipeline.sources import json_files
from pipeline.sources.discovery import open_input
from pipeline.sources.source import Rows, regroup
from pipeline.sources.values import values_as_written
from pipeline.spec.input import InputSpec
from pipeline.storage.store import Store
from shardgen import Job

ODD_LINES = [
    '{"id": 1.0, "text": "a"}',
    '{"id": 1e3, "text": "a"}',
    '{"id": -0, "text": "2020-01-01"}',
    '{"id": 01, "text": "a"}',
    '{"id": 9223372036854775808, "text": "a"}',
    '{"id": true, "text": "a"}',
    '{"id": "7", "text": 7}',
    '{"id": NaN, "text": "a"}',
    '{"id": 1, "text": null}',
    '{"id": 1}',
    '{"text": "b", "id": 2}',
    '{"id": 1, "Text": "a"}',
    '{"id": 1, "text": "a", "text": "b"}',
    '{"id": 1, "text": "a", "more": [1]}',
    '{"id": 1, "text": "a",}',
    '{"id": 1, "text": "a"}{"id": 2, "text": "b"}',
    '{"id": 1,\n"text": "a"}',
    '{"id": 1, "text": "a"} ',
    '{"id": 1, "text": "a"}\r',
    '{"id": 1, "text": "\\ud83d"}',
    '{"id": 1, "text": "\\ude00"}',
    '{"id": 1, "text": "\\ud83d\\ude00 \\u0000 \u2028 \x85 \u4e16"}',
    '{"id": 1, "text": "a\tb"}',
    '{"id": 1, "text": "\\q"}',
    '\ufeff{"id": 1, "text": "a"}',
    "{}",
    "",
]


def read(path):
    data = open_input(InputSpec(path=str(path)))
    (rows,) = regroup(data.read(data.sources[0]), [1000])
    return (
        data.num_rows,
        rows.table.schema,
        repr((rows.table.to_pylist(), rows.faults, values_as_written(rows, ["id", "text"]))),
    )


@pytest.mark.parametrize("odd", ODD_LINES)
def test_json_lines_read_the_same_in_blocks(tmp_path, monkeypatch, odd):
    monkeypatch.setattr(json_files, "BLOCK_CHARACTERS", 60)
    lines, tables, flat_table = (
        [json.dumps({"id": number, "text": f"text {number}"}) for number in range(12)],
        [],
        json_files._flat_table,
    )
    for place in (3, 4, 12):
        (path := tmp_path / f"{place}.jsonl").write_text("\n".join([*lines[:place], odd, *lines[place:]]), newline="")
        with monkeypatch.context() as patch:
            patch.setattr(json_files, "_json_blocks", json_files.json_lines)
            expected = read(path)
        with monkeypatch.context() as patch:
            patch.setattr(json_files, "_flat_table", lambda *block: tables.append(flat_table(*block)) or tables[-1])
            assert read(path) == expected
    assert any(table is not None for table in tables)


@pytest.mark.parametrize("max_bytes", [1 << 30, 1_500_000])
def test_parts_have_the_same_checksums_wherever_blocks_end(tmp_path, max_bytes):
    """Otherwise an edit to one row would have every later part written again."""

    def checksums(first_text, limit):
        texts = [first_text, *(f"text {number} " * 50 for number in range(9000))]
        (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        data = open_input(InputSpec(path=str(path), limit=limit))  # with a limit, Python parses every line
        return list(map(checksum_of, regroup(data.read(data.sources[0]), [3000] * 9, max_bytes)))

    expected = checksums("a", limit=10**6)
    assert checksums("a", limit=None) == expected
    assert checksums("a" * 2000, limit=None)[1:] == expected[1:]


def test_a_part_that_its_bytes_ended_has_the_same_checksum_when_read_again():
    batches = [Rows(pa.table({"text": [f"{row} " * 900 for row in range(1024)]}))] * 2
    groups = list(regroup(batches, [3000] * 9, 3_000_000))
    assert list(map(checksum_of, regroup(batches, map(len, groups)))) == list(map(checksum_of, groups))


@pytest.mark.parametrize(
    "sections",
    [
        {},
        {"input": {"id_column": "id"}, "decoding": {"n": 3, "temperature": 1}},
        {"input": {"id_column": "name"}},
        {"questions": {"a": {"ask": "{{ name }}", "n": 2, "temperature": 1}, "b": {"ask": "?", "when": "id > 2"}}},
    ],
)
def test_keys_are_the_same_by_columns(zoo, tmp_path, sections):
    generator = random.Random(0)
    table = pa.table(
        {
            "id": pa.array(range(-20, 20), pa.int16()),
            "name": pa.array([f"n\u4e16{number}" for number in range(40)], pa.large_string()),
            "text": [generator.choice([None, "", "a\0b", "\U0001f600\u00e9", "7"]) for _ in range(40)],
            "count": [generator.choice([None, 0, -(2**63), 7]) for _ in range(40)],
        }
    )
    job = Job(model={"name": zoo.path()}, prompt={"template": "{{ text }}{{ count }}"}, **sections)
    reader = RunPlan(job, make_task, table, Store(str(tmp_path))).prepared.reader
    rows = Rows(pa.concat_tables([table[:7], table[7:]]))
    assert np.array_equal(reader.keys_by_columns(rows), reader.read(rows).keys)
    assert np.array_equal(reader.identities(rows), reader.identities(Rows(table, as_written=table.to_pylist())))
    assert reader.keys_by_columns(Rows(table.set_column(3, "count", pa.array([1.0] * 40)))) is None
