import json
import math
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.reading import read, read_as_written, saved

NO_ONE_TYPE = [
    [9007199254740993, 0.5],
    [[9007199254740993], [0.5]],
    [2**70, 1],
    [1, "1"],
    [1.5, True],
    [{}, None],
    [{"a": {}}, {"b": 1}],
    [["apple"], [["oak", "elm"]]],
    [{"a": 1}, [1]],
]
ONE_TYPE = [[1, 1.5], [[1], [1.5]], [{}, {"a": 1}], [{"a": 1, "b": None}, {"c": 2, "a": 0.5}], [None, [], ["a"]]]


def write(folder, values, is_one_file):
    lines = [json.dumps({"v": value}) + "\n" for value in values]
    for number, content in enumerate(["".join(lines)] if is_one_file else lines):
        saved(folder / f"{number}.jsonl", content)


@pytest.mark.parametrize("is_one_file", [True, False])
@pytest.mark.parametrize("values", NO_ONE_TYPE, ids=repr)
def test_values_with_no_one_type_are_kept_as_json_text(tmp_path, caplog, values, is_one_file):
    write(tmp_path, values, is_one_file)
    assert [row["v"] or "null" for row in read(tmp_path)] == list(map(json.dumps, values))
    assert "'v' is kept as JSON text" in caplog.text


@pytest.mark.parametrize("is_one_file", [True, False])
@pytest.mark.parametrize("values", NO_ONE_TYPE + ONE_TYPE, ids=repr)
def test_a_rows_values_do_not_depend_on_other_rows(tmp_path, caplog, values, is_one_file):
    write(tmp_path, values, is_one_file)
    assert repr([row["v"] for row in read_as_written(tmp_path)]) == repr(values)
    assert ("JSON text" in caplog.text) == (values in NO_ONE_TYPE)


@pytest.mark.parametrize(
    ("values", "in_output"),
    [
        ([1, 0.5], [1.0, 0.5]),
        ([2**53 + 1, 0.5], ["9007199254740993", "0.5"]),
        ([Decimal("1.5"), Decimal("1.25")], [Decimal("1.50"), Decimal("1.25")]),
        ([7, "seven"], ["7", '"seven"']),
    ],
)
def test_the_same_holds_between_parquet_files(tmp_path, values, in_output):
    for number, value in enumerate(values):
        pq.write_table(pa.table({"v": [value]}), tmp_path / f"{number}.parquet")
    assert repr([row["v"] for row in read_as_written(tmp_path)]) == repr(values)
    assert repr([row["v"] for row in read(tmp_path)]) == repr(in_output)


def test_and_within_a_frame():
    columns = {"mixed": [1, "a"], "objects": [{"a": 1}, {"b": 0.5, "a": 1.5}]}
    assert repr(read_as_written(data=pd.DataFrame(columns))) == repr(pd.DataFrame(columns).to_dict("records"))
    assert [row["mixed"] for row in read(data=pd.DataFrame(columns))] == ["1", '"a"']


def test_a_type_that_parquet_lacks_is_kept_as_json_text():
    union = pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])])
    assert read(data=pa.table({"v": union})) == [{"v": "1"}, {"v": '"b"'}]


def test_an_object_whose_keys_vary_makes_no_field_for_each(tmp_path):
    values = [{f"key {number}": 1} for number in range(9000)]
    write(tmp_path, values, is_one_file=True)
    assert [json.loads(row["v"]) for row in read(tmp_path)] == values


def test_a_key_is_one_column_however_rows_spell_it_unless_a_row_has_both(tmp_path):
    path = saved(tmp_path / "a.jsonl", '{"Prompt ": "a"}\n{"prompt": "b"}\n{"prompt": "c"}\n')
    assert read(path) == read_as_written(path) == [{"prompt": text} for text in "abc"]
    assert read(saved(path, '{"a": 1, "A": 2}\n{"A": 3}\n')) == [{"a": 1, "A": 2}, {"a": None, "A": 3}]


def test_nan_in_json_is_null_beside_values_that_are_no_numbers(tmp_path):
    full = {"text": "Example Ltd", "flag": True, "tags": ["a"], "about": {"city": "Oslo"}, "share": 0.5}
    lacking = dict.fromkeys(full, math.nan)
    lines = [lacking, full, full | {"about": {"city": math.nan}}]
    first, second, third = read(saved(tmp_path / "a.jsonl", "\n".join(map(json.dumps, lines))))
    assert math.isnan(first.pop("share"))
    assert (set(first.values()), second, third["about"]) == ({None}, full, {"city": None})
