"""`input.query`, up to the rows that a job is given."""

import json
import threading
import uuid
from decimal import Decimal
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import datasets
import duckdb
import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.errors import JobError
from pipeline.sources.discovery import open_input
from pipeline.sources.features import features_of
from pipeline.sources.values import values_as_written
from pipeline.spec.input import InputSpec


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def select(query, data=None, **keys):
    return open_input(InputSpec(query=query, **keys), data)


def batches(data):
    return [rows for source in data.sources for rows in data.read(source)]


def table_of(data):
    return pa.concat_tables([rows.table for rows in batches(data)])


def values_of(data):
    return [values for rows in batches(data) for values in values_as_written(rows, data.schema.names)]


def write(name, *lines):
    with open(name, "w") as file:
        file.writelines(f"{line}\n" for line in lines)
    return name


def test_a_query_may_read_the_input_twice_and_join_another_file():
    write("rows.csv", "id;team;score", "007;a;1", "008;a;3", "009;b;2")
    write("teams.csv", "team,floor", "a,4", "b,5")
    query = """
        SELECT id, floor, (SELECT sum(score::INT) FROM input) AS total FROM input JOIN 'teams.csv' USING (team)
        QUALIFY row_number() OVER (PARTITION BY team ORDER BY score DESC) = 1 ORDER BY id DESC;  -- the best
    """
    expected = [{"id": "009", "floor": 5, "total": 6}, {"id": "008", "floor": 4, "total": 6}]
    assert repr(table_of(select(query, path="rows.csv")).to_pylist()) == repr(expected)
    assert table_of(select(query, path="rows.csv", limit=1)).to_pylist() == expected[:1]


def test_both_sides_of_a_join_may_be_in_object_storage(bucket):
    fsspec.filesystem("s3").pipe({f"{bucket}/a.jsonl": b'{"id": 1}\n{"id": 2}\n', f"{bucket}/b.csv": b"id,x\n2,y\n"})
    data = select(f"FROM input JOIN '{bucket}/*.csv' USING (id)", path=f"{bucket}/a.jsonl")
    assert values_of(data) == [{"id": 2, "x": "y"}]


COLUMNS = {
    "zoned": pa.array([1001, None], pa.timestamp("ns", "Europe/Paris")),
    "seconds": pa.array([1, None], pa.timestamp("s")),
    "wait": pa.array([1001, None], pa.duration("ns")),
    "waits": pa.array([[{"for": 7}], None], pa.list_(pa.struct({"for": pa.duration("s")}))),
    "half": pa.array([1.5, None], pa.float16()),
    "wide": pa.array([Decimal("1" * 45 + ".10"), None], pa.decimal256(50, 2)),
    "big": pa.array([2**64 - 1, None], pa.uint64()),
    "nothing": pa.nulls(2),
    "json": pa.array(['{"b": 1,  "a": 2}', None], pa.json_()),
    "uuid": pa.array([uuid.UUID(int=5).bytes, None], pa.uuid()),
    "pair": pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2)),
    "map": pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int8())),
    "keys": pa.array([[{"": 1, "a": {"": 2}, "A": 3}], None]),
    "text": pa.array(["a\0b", ""], pa.large_string()),
    "Text": pa.array(["view", None], pa.string_view()),
    "": pa.array([b"ab", None], pa.binary(2)),
}


def test_columns_that_are_passed_on_keep_their_names_types_and_values():
    table = pa.table(COLUMNS)
    result = table_of(select("SELECT * FROM input ORDER BY big", table))
    assert result.schema == table.schema
    assert result.equals(table)


def test_prompts_see_values_as_their_file_has_them(caplog):
    lines = [
        '{"n": 1, "m": [{"role": "user", "content": "hi"}], "any": "text"}',
        '{"n": 1.5, "m": [{"content": null, "role": "assistant", "calls": [{"z": 2, "a": 0.5}]}], "any": [1]}',
        '{"n": 2.0, "m": [{"role": "tool", "calls": [{"a": 3}]}], "any": {"k": 100000000000000000000}}',
    ]
    data = select('SELECT n, m, "any" FROM input ORDER BY n DESC', path=write("rows.jsonl", *lines))
    assert list(map(json.dumps, values_of(data))) == lines[::-1]
    assert "one value in SQL" not in caplog.text

    data = select("SELECT n AS renamed, n * 1 AS computed FROM input", path=write("both.jsonl", *lines, '{"n": 1.0}'))
    assert repr(values_of(data)[0]) == "{'renamed': 1, 'computed': 1.0}"
    assert "'n' has both 1 and 1.0" in caplog.text


@pytest.mark.parametrize(
    ("query", "labelled"),
    [
        ("FROM input", ["label"]),
        ("WITH t AS (SELECT i.label AS a, n FROM input i) SELECT a AS b, a, n FROM t", ["b", "a"]),
        ("WITH t AS (SELECT label AS a FROM input) SELECT a FROM t", ["a"]),
        ("SELECT * RENAME (label AS y) FROM input", ["y"]),
        ("SELECT arg_max(label, n) AS label FROM input", ["label"]),
        ("SELECT 1 - label AS label FROM input", []),
        ("SELECT label FROM (SELECT * REPLACE (n AS label) FROM input)", []),
        ("SELECT n AS label FROM input", []),
        ("SELECT o.label FROM input JOIN 'other.csv' o USING (n)", []),
    ],
)
def test_a_feature_follows_its_values(query, labelled):
    write("other.csv", "n,label", "1,0")
    features = datasets.Features(label=datasets.ClassLabel(names=["no", "yes"]), n=datasets.Value("int64"))
    data = select(query, datasets.Dataset.from_dict({"label": [0, 1], "n": [1, 0]}, features))
    assert {name: feature["names"] for name, feature in features_of(data.schema).items()} == {
        name: ["no", "yes"] for name in labelled
    }


def test_no_filter_hides_a_malformed_line():
    write("rows.jsonl", '{"n": 1}', "{broken", '{"n": 2}')
    good, bad = batches(select("FROM input WHERE n = (SELECT count(*) FROM input)", path="rows.jsonl"))
    assert (good.table.to_pylist(), good.faults, len(bad)) == ([{"n": 2}], {}, 1)
    assert "rows.jsonl, line 2" in bad.faults[0]


def test_a_batch_file_stays_one_while_it_has_its_columns():
    write("batch.jsonl", json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"n": 1}}))
    assert select("FROM input WHERE body->>'n' = '1'", path="batch.jsonl").is_openai_batch
    assert not select("SELECT body AS prompt FROM input", path="batch.jsonl").is_openai_batch


def test_a_query_that_leaves_the_order_to_chance_gives_the_same_rows_each_time():
    table = pa.table({"n": range(5000)})
    query = "SELECT n % 999 AS k, first(n) FROM (FROM input USING SAMPLE 3000) WHERE random() < 0.5 GROUP BY k"
    assert table_of(select(query, table)).equals(table_of(select(query, table)))


@pytest.mark.slow
def test_a_sort_may_be_larger_than_the_memory():
    duckdb.sql("COPY (SELECT range AS n, repeat(md5(n::TEXT), 20) AS text FROM range(150000)) TO 'a.parquet'")
    data = select("FROM input ORDER BY n DESC", path="a.parquet", query_memory="48MB")
    assert table_of(data)["n"].to_pylist() == list(range(149_999, -1, -1))
    with pytest.raises(JobError, match=r"raise input\.query_memory"):
        select("SELECT list(text) FROM input", path="a.parquet", query_memory="48MB")


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("SELEC n", "Parser Error: syntax error"),
        ("SELECT m FROM input", 'Binder Error: Referenced column "m" not found'),
        ("FROM connection", "Table with name connection does not exist"),
        ("FROM input JOIN 'gone.csv' USING (n)", "gone.csv"),
        ("SELECT n::INT FROM input", "Conversion Error: Could not convert string 'x'"),
        ("SELECT n, n FROM input", "two columns named 'n'"),
        ("COPY input TO 'out.csv'", "one SELECT statement, but DuckDB reads it as: COPY"),
        ("SELECT 1; SELECT 2", "one SELECT statement"),
        ("-- later", "one SELECT statement"),
    ],
)
def test_a_wrong_query_is_refused_with_its_cause(query, message, tmp_path):
    with pytest.raises(JobError, match=f"(?s)^input.query.*{message}"):
        select(query, pa.table({"n": ["x"]}))
    assert not list(tmp_path.iterdir())


def test_no_extension_is_downloaded():
    query = "SELECT current_setting('autoinstall_known_extensions') AS installs"
    assert values_of(select(query, pa.table({"n": [1]}))) == [{"installs": False}]


def test_a_damaged_input_is_reported_as_it_is_without_a_query(tmp_path):
    pq.write_table(pa.table({"n": range(1000)}), "a.parquet")
    content = (tmp_path / "a.parquet").read_bytes()
    (tmp_path / "a.parquet").write_bytes(content[:4] + bytes(100) + content[104:])
    with pytest.raises(JobError, match=r"^cannot read .*a\.parquet"):
        select("FROM input", path="a.parquet")


@pytest.mark.parametrize("clause", ["USING SAMPLE 10%", "TABLESAMPLE 10%", "USING SAMPLE 10% (bernoulli)"])
def test_a_percentage_is_a_sample_of_rows_and_repeats(clause):
    data = pa.table({"n": range(1000)})
    first, second = (table_of(select(f"SELECT n FROM input {clause}", data)) for _ in range(2))
    assert first.equals(second)
    assert 70 < len(first) < 130


def test_other_files_may_be_on_a_web_server(tmp_path):
    write("t.csv", "id,z", "1,2")
    pq.write_table(pa.table({"id": [1], "z": [2]}), "t.parquet")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def join(name):
            query = f"SELECT * FROM input JOIN 'http://127.0.0.1:{server.server_port}/{name}' USING (id)"
            return values_of(select(query, pa.table({"id": [0, 1]})))

        try:
            assert join("t.csv") == join("t.parquet") == join("t.csv?key=1") == [{"id": 1, "z": 2}]
            with pytest.raises(JobError, match=r"absent\.csv") as error:
                join("absent.csv?key=secret")
            assert "secret" not in str(error.value)
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("query", "index"),
    [
        ("SELECT text FROM input WHERE k = 1", [2, 3]),
        ("SELECT upper(text) AS t FROM input i ORDER BY 1 DESC LIMIT 2", [3, 2]),
        ("SELECT DISTINCT k FROM input", None),
        ("SELECT k, count(*) FROM input GROUP BY ALL", None),
        ("SELECT k, count(*) FROM input GROUP BY k", None),
        ("SELECT 0 AS k UNION SELECT k FROM input", None),
        ("SELECT text FROM (SELECT text FROM input WHERE k = 1)", None),
    ],
)
def test_a_frame_s_index_follows_rows_that_are_still_its_own(query, index):
    table = table_of(select(query, pd.DataFrame({"text": list("abcd"), "k": [0, 0, 1, 1]})))
    assert len(table) == 2
    assert (table.schema.pandas_metadata and list(table.to_pandas().index)) == index
