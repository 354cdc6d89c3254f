import gzip
import json

import datasets
import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.errors import JobError
from pipeline.sources import limits
from pipeline.sources.combined import Input
from pipeline.sources.source import Rows, regroup
from pipeline.sources.tables import open_hub
from tests.support.reading import faults, read, rows_of, saved

ROWS = [{"id": "007", "text": 'café; "a, b"\nnext'}, {"id": "NA", "text": "2024-01-31"}]
TABLE = pa.Table.from_pylist(ROWS)
CSV = 'id,text\n007,"café; ""a, b""\nnext"\nNA,2024-01-31\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.csv", CSV.encode()),
        ("ROWS.CSV", CSV.encode("utf-8-sig")),
        ("rows.csv", CSV.encode("utf-16")),
        ("rows.csv", CSV.encode("utf-16-le")),
        ("rows.csv", CSV.encode("utf-16-be")),
        ("rows.csv", CSV.encode("utf-32")),
        ("rows.csv", 'sep=;\r\n id ; text\r\n\r\n007;"café; ""a, b""\nnext"\r\n;\r\nNA;2024-01-31'.encode()),
        ("rows.tsv", 'id\ttext\n007\t"café; ""a, b""\nnext"\nNA\t2024-01-31\n'.encode()),
        ("rows.csv", 'id, "text"\n007, "café; ""a, b""\nnext"\nNA, 2024-01-31\n'.encode()),
        ("rows.csv", f"Ticket export\n\n{CSV}".encode()),
        ("rows.csv", f"Ticket export,\n,\nMade on Monday,\n{CSV}".encode()),
        ("rows.csv", 'Export, of Monday\nid;text\n007;"café; ""a, b""\nnext"\nNA;2024-01-31'.encode()),
        ("rows.csv", 'id,text,\n007,"café; ""a, b""\nnext",\nNA,2024-01-31,\n'.encode()),
        ("rows.csv.gz", gzip.compress(CSV.encode())),
        ("rows.jsonl", JSONL.encode()),
        ("rows [1].jsonl", JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("rows.jsonl.zst", pa.compress(JSONL.encode(), "zstd", asbytes=True)),
        ("rows.json", JSONL.encode()),
        ("rows.json", json.dumps(ROWS).encode()),
        ("rows.json", json.dumps({"data": ROWS}, indent=1).encode()),
        ("rows.json", json.dumps({"data": ROWS}).encode()),
        ("rows.json", ('{"data": [\n' + ",\n".join(map(json.dumps, ROWS)) + "]}").encode()),
        ("rows.json", pd.DataFrame(ROWS).to_json().encode()),
        ("rows.json", pd.DataFrame(ROWS).to_json(indent=2).encode()),
        ("rows.json", pd.DataFrame(ROWS).to_json(orient="index").encode()),
        ("rows.json", pd.DataFrame(ROWS).to_json(orient="split").encode()),
        ("rows.json", pd.DataFrame(ROWS).to_json(orient="table", index=False).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_files_as_they_are_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == ROWS


def test_columnar_files_and_urls(tmp_path):
    pq.write_table(TABLE, tmp_path / "rows.parquet")
    for name, writer in (("file.arrow", pa.ipc.new_file), ("stream.arrow", pa.ipc.new_stream)):
        with writer(tmp_path / name, TABLE.schema) as file:
            file.write(TABLE)
    fsspec.filesystem("memory").pipe_file("/bucket/rows.jsonl", JSONL.encode())
    paths = [tmp_path / "rows.parquet", tmp_path / "*.arrow", "memory://bucket", tmp_path / "file.arrow"]
    assert read(paths) == ROWS * 4
    assert read(paths, limit=3) == (ROWS * 2)[:3]


def test_in_memory_tables():
    assert read(data=TABLE) == ROWS
    assert read(data=pd.DataFrame(ROWS)) == ROWS
    assert read(data=pd.DataFrame(ROWS).set_index("id")) == ROWS
    assert read(data=datasets.Dataset(TABLE).select([1, 0])) == ROWS[::-1]
    with pytest.raises(JobError, match="not list"):
        read(data=ROWS)


def test_saved_data_sets(tmp_path):
    datasets.DatasetDict(train=datasets.Dataset(TABLE[:1]), test=datasets.Dataset(TABLE)).save_to_disk(tmp_path)
    assert read(tmp_path, split="test") == read(tmp_path / "test") == ROWS
    with pytest.raises(JobError, match="train, test"):
        read(tmp_path)


def test_a_repository_streams_through_datasets(tmp_path):
    """A folder laid out like a Hub repository goes through the same loader as a Hub name."""
    pq.write_table(TABLE, tmp_path / "test.parquet")
    pq.write_table(TABLE[:1], tmp_path / "train.parquet")
    assert rows_of(Input.of([open_hub(str(tmp_path), None, "test")], None)) == ROWS
    for name in ("nobody/nothing", "hf://datasets/nobody/nothing"):
        with pytest.raises(JobError, match=r"'nobody/nothing'.*Hub data set"):
            read(name)


def test_one_schema_over_all_files_loses_no_column(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"n": 1, "note": null, "meta": {"x": 1}}\n' * 2000 + '{"late": true}\n')
    (tmp_path / "b.jsonl").write_text('{"n": 1.5, "note": "filled", "meta": {"y": "z"}}\n')
    (tmp_path / "c.jsonl").touch()
    (tmp_path / "_summary.json").write_text("{}")
    rows = read(tmp_path)
    assert rows[0] == {"n": 1, "note": None, "meta": {"x": 1, "y": None}, "late": None}
    assert rows[-2]["late"] is True
    assert rows[-1] == {"n": 1.5, "note": "filled", "meta": {"x": None, "y": "z"}, "late": None}


def test_a_malformed_line_is_a_row_with_its_place(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"a": "1"}\n\n{"a": \n[1]\n{"a": "\\ud83d"}\n{"a": "\\ud83d\\ude42"}\n')
    assert [(row, fault.split(", ")[1][:6]) for row, fault in faults(tmp_path / "rows.jsonl")] == [
        (1, "line 3"),
        (2, "line 4"),
        (3, "line 5"),
    ]
    (tmp_path / "rows.csv").write_text('a,b\n"1\n1",2\n3,4,5\n6,7\n')
    ((row, fault),) = faults(tmp_path / "rows.csv")
    assert (row, len(read(tmp_path / "rows.csv"))) == (1, 3)
    assert "line 4: 3 fields where the header has 2" in fault


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.json", b'[\n{"a": 1},\n{"a": }\n]', "line 3: not valid JSON"),
        ("rows.csv", b'a,b\n1,"never closed\n2,3\n', "line 2"),
        ("rows.csv", "a\nné\n".encode() + b"n\xe9e\n", "line 3: a byte is not valid utf-8"),
        ("rows.csv.gz", gzip.compress(CSV.encode() * 99)[:-20], "cannot read"),
        ("rows.parquet", b"PAR1", "cannot read"),
        ("rows.json", b"[" * 100_000, "nested over 32 deep"),
        ("rows.jsonl", b"".join(b'{"%d": 1}\n' % key for key in range(9000)), "1,000 that few rows share"),
        ("rows.json", b'[{"v": %s}]' % (b"9" * 5000), "over 4,300 digits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_files_are_explained(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(JobError, match=message):
        read(tmp_path / name)


def test_a_header_is_not_mistaken_for_a_title_and_can_be_named(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text(",text\n0,a\n1,b\n")
    assert read(path) == [{"column_1": "0", "text": "a"}, {"column_1": "1", "text": "b"}]
    path.write_text("prompt\nHello, world\nYes, please\nThanks\n")
    assert (list(read(path)[0]), len(faults(path))) == (["prompt"], 2)
    path.write_text("About,Details\nid,text\n1,a\n")
    assert read(path, header_line=2) == [{"id": "1", "text": "a"}]


def test_a_column_is_one_however_its_files_spell_it(tmp_path):
    (tmp_path / "a.csv").write_text("Body,id\none,1\n")
    (tmp_path / "b.csv").write_text("ID; body \n2;two\n")
    assert read(tmp_path) == [{"Body": "one", "id": "1"}, {"Body": "two", "id": "2"}]


def test_hive_partitions_become_columns(tmp_path):
    root = tmp_path / "not=this"
    table = pa.table({"n": [1, 2, 3], "day": ["01", "a/b", None]})
    pq.write_to_dataset(table, root, ["day"])
    assert read(root) == read(root / "*/*.parquet") == [table.to_pylist()[index] for index in (0, 2, 1)]


def test_rows_past_the_limits_are_refused(tmp_path, monkeypatch):
    nested = "".join(f'{{"a": {"[" * depth}{"]" * depth}}}\n' for depth in (20, 40, 100_000))
    (tmp_path / "rows.jsonl").write_text(nested)
    assert [(row, "nested over 32" in fault) for row, fault in faults(tmp_path / "rows.jsonl")] == [
        (1, True),
        (2, True),
    ]
    monkeypatch.setattr(limits, "MAX_LINE_CHARACTERS", 1000)
    with pytest.raises(JobError, match="line 3: over 1,000 characters"):
        read(tmp_path / "rows.jsonl")


def test_groups_are_bounded_in_bytes_however_uneven_the_rows():
    table = pa.table({"text": ["a"] * 500 + ["b" * 1000] * 20 + ["c" * 9000] + ["a"] * 500})
    groups = [rows.table for rows in regroup([Rows(table[:7]), Rows(table[:0]), Rows(table[7:])], [400] * 99, 4000)]
    assert pa.concat_tables(groups).equals(table)
    assert all(len(group) <= 400 and (group.nbytes <= 4000 or len(group) == 1) for group in groups)
    assert len(groups) < 12


@pytest.mark.parametrize("table", [TABLE.to_pydict(), pd.DataFrame(ROWS, index=["x", "y"]).to_dict()])
def test_an_object_that_is_a_table_or_one_row_needs_the_format(tmp_path, table):
    path = saved(tmp_path / "rows.json", json.dumps(table))
    with pytest.raises(JobError, match=r"2 rows stored by column, or one row; set input\.format"):
        read(path)
    assert (read(path, format="json"), read(path, format="jsonl")) == (ROWS, [table])


def test_a_document_is_one_row_unless_it_is_said_to_wrap_rows(tmp_path, caplog):
    for row in ({"messages": [{"role": "user", "content": "a"}]}, {"ids": [1, 2]}, {"title": "a", "items": ROWS}):
        assert read(saved(tmp_path / "row.json", json.dumps(row))) == [row]
    assert "for the rows in its 'items', set input.format=json" in caplog.text
    assert read(tmp_path / "row.json", format="json") == ROWS


def test_a_stray_byte_is_named_by_its_line_wherever_the_utf8_is(tmp_path):
    plain = b"plain text\n" * 100_000  # over a megabyte
    for content, line in ((b"it\x92s\n" + plain + "é\n".encode(), 1), ("é\n".encode() + plain + b"it\x92s", 100_002)):
        with pytest.raises(JobError, match=rf"line {line}: a byte is not valid utf-8.*input\.encoding"):
            read(saved(tmp_path / "rows.txt", content))


@pytest.mark.parametrize(
    ("text", "codec"), [("café", "cp1252"), ("Привет", "cp1251"), ("Zażółć", "cp1250"), ("你好", "gbk")]
)
def test_a_code_page_is_never_guessed(tmp_path, text, codec):
    path = saved(tmp_path / "a.csv.gz", gzip.compress(f"id,text\n1,{text}\n".encode(codec)))
    with pytest.raises(JobError, match=r"line 2: a byte is not valid utf-8.*input\.encoding.*cp1252"):
        read(path)
    assert read(path, encoding=codec) == [{"id": "1", "text": text}]


@pytest.mark.parametrize(("text", "codec"), [("Привет", "cp1251"), ("こんにちは", "shift_jis"), ("Ã©", "latin-1")])
def test_the_encoding_can_be_named(tmp_path, text, codec):
    assert read(saved(tmp_path / "a.csv", f"p\n{text}\n".encode(codec)), encoding=codec) == [{"p": text}]
    assert read(saved(tmp_path / "a.csv", f"p\n{text}\n".encode("utf-8-sig")), encoding="utf-8") == [{"p": text}]


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("a.csv", {"encoding": "hex"}, "no text codec 'hex'"),
        ("a.csv", {"delimiter": "||"}, "one character"),
        ("a.csv", {"header_line": 0}, r"input\.column_names"),
        ("a.csv", {"sheet": "One"}, "sheet does not apply to csv"),
        ("a.jsonl", {"quoting": False}, "quoting does not apply to jsonl"),
        ("a.parquet", {"encoding": "utf-8"}, "encoding does not apply to parquet"),
    ],
)
def test_a_reading_key_is_never_ignored(tmp_path, name, keys, message):
    with pytest.raises(ValueError, match=message):
        read(saved(tmp_path / name, ""), **keys)


@pytest.mark.parametrize("pattern", ["", "*", "*/*.csv", "**/*.csv"])
def test_a_linked_folder_is_read_and_none_twice(tmp_path, pattern):
    root = tmp_path / "data"
    for folder in (root / "monday", tmp_path / "elsewhere"):
        folder.mkdir(parents=True)
        saved(folder / "rows.csv", f"day\n{folder.name}\n")
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    (root / "latest").symlink_to(root / "monday")
    (root / "monday" / "loop").symlink_to(root)
    assert read(root / pattern) == [{"day": "elsewhere"}, {"day": "monday"}]


@pytest.mark.parametrize("pattern", ["", "*", "*/*.csv", "**/*.csv", "*/**"])
def test_a_link_to_a_folder_that_is_missing_stops_the_run(tmp_path, pattern):
    (tmp_path / "monday").mkdir()
    saved(tmp_path / "monday/rows.csv", "day\nmonday\n")
    (tmp_path / ".#lock").symlink_to("nowhere")
    assert read(tmp_path / pattern) == [{"day": "monday"}]
    (tmp_path / "tuesday").symlink_to(tmp_path / "unmounted")
    with pytest.raises(JobError, match=r"tuesday links to .*unmounted, which is missing"):
        read(tmp_path / pattern)


def test_a_workbook_beside_a_note_is_two_formats(tmp_path):
    saved(tmp_path / "README.txt", "About the tickets\n")
    pd.DataFrame(ROWS).to_excel(tmp_path / "rows.xlsx", index=False)
    with pytest.raises(JobError, match=r"several formats \(text, xlsx\)"):
        read(tmp_path)
    assert read(tmp_path, format="xlsx") == ROWS


@pytest.mark.parametrize("kind", [pa.string_view(), pa.dictionary(pa.int32(), pa.string())])
def test_text_is_text_in_any_layout(tmp_path, kind):
    expected = [{"text": text, "tags": [text], "meta": {"a": text}} for text in ("Late parcel", "Wrong size")]
    for row, text in zip(expected, (pa.string(), kind), strict=True):
        schema = pa.schema({"text": text, "tags": pa.list_(text), "meta": pa.struct({"a": text})})
        pq.write_table(pa.Table.from_pylist([row], schema), tmp_path / f"{row['text']}.parquet")
    assert read(tmp_path) == expected
