"""An Arrow array holds at most 2 GiB of text, and a part's answers may have more."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.resume import columns, parts
from pipeline.sources.source import take_rows
from tests.support.projects import rows


def test_rows_are_taken_from_a_column_of_over_2_gib():
    size = 1 << 30
    offsets, untouched = pa.py_buffer(np.array([0, size], np.int32)), pa.py_buffer(np.zeros(size, np.uint8))
    large = pa.Array.from_buffers(pa.string(), 1, [None, offsets, untouched])
    table = pa.table({"text": pa.chunked_array([["first"], large, large, ["last"]])})
    assert take_rows(table, np.array([3, 0]))["text"].to_pylist() == ["last", "first"]


def test_a_large_part_is_written_and_read_in_pieces(project, monkeypatch):
    project.overrides = ["questions.a={ask: A, n: 2, temperature: 1}"]
    project.write("a.jsonl", rows(range(4)))
    expected = project.fresh()
    for module in (columns, parts):
        monkeypatch.setattr(module, "MAX_CHUNK_BYTES", 100)
    project.run()
    project.write("a.jsonl", rows(reversed(range(4))))
    assert project.run().rows_computed == 0
    project.assert_holds(expected[::-1])
    assert all(pq.ParquetFile(project.out / name).num_row_groups > 1 for name in project.parts())
