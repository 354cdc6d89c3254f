"""`input.sample`, and a list for `input.id_column`."""

import random
from collections import Counter

import pandas as pd
import pytest

import shardgen
from shardgen import JobError
from tests.support.projects import rows

SAMPLED = ["decoding.temperature=1", "decoding.n=2"]
IDS = ["input.id_column=id"]


def ids(table_rows):
    return {row["id"] for row in table_rows}


def in_order(table_rows):
    return sorted(table_rows, key=lambda row: (row["id"], row["sample_index"]))


@pytest.mark.parametrize("keys", [[], SAMPLED, SAMPLED + IDS])
def test_the_full_run_reuses_a_sample_and_a_later_sample_removes_nothing(project, keys):
    project.overrides = keys
    project.write("a.jsonl", [{"id": number, "prompt": f"text {number % 9}"} for number in range(30)])
    project.write("b.jsonl", [*rows(range(30, 40)), {"id": 40, "prompt": None}])
    expected = project.fresh()

    sample = project.run("input.sample=12", "output.max_error_rate=1").table().to_pylist()
    assert len(ids(sample)) == 12
    assert sample == [row for row in expected if row["id"] in ids(sample)]
    assert project.run().rows_reused >= 12
    project.assert_holds(expected)

    again = project.run("input.sample=5", "input.sample_seed=3")
    assert (again.rows, again.rows_computed, again.rows_kept) == (5, 0, 36)
    assert in_order(project.listed()) == expected
    assert project.run().rows_computed == 0
    project.assert_holds(expected)


@pytest.mark.parametrize("keys", [[], IDS])
def test_a_sample_depends_on_the_seed_and_the_rows_but_not_on_their_places(project, keys):
    project.overrides = [*keys, "input.sample=40"]
    records = rows(range(400))
    project.write("a.jsonl", records)
    first = ids(project.fresh())
    assert min(Counter(number // 100 for number in first)[quarter] for quarter in range(4)) >= 4
    assert len(first & ids(project.fresh("input.sample_seed=1"))) < 15
    assert ids(project.fresh("input.sample=10")) < first

    random.Random(0).shuffle(records)
    project.write("a.jsonl", records[:150])
    project.write("b.jsonl", records[150:])
    assert ids(project.fresh()) == first
    project.write("0.jsonl", rows(range(400, 500)))
    assert {number for number in ids(project.fresh()) if number < 400} < first


def test_a_sample_comes_from_the_rows_within_the_limit_and_may_be_all_of_them(project):
    project.write("a.jsonl", rows(range(50)))
    assert ids(project.fresh("input.sample=5", "input.limit=10")) < set(range(10))
    assert project.fresh("input.sample=99") == project.fresh()


def test_a_malformed_line_that_is_drawn_keeps_its_place(project):
    (project.data / "a.jsonl").write_text("".join(f'{{"prompt": "{n}"}}\n{{bad\n' for n in range(10)))
    project.overrides = ["output.max_error_rate=1"]
    expected, sample = project.fresh(), project.fresh("input.sample=10")
    assert {row["error"] is None for row in sample} == {True, False}
    assert sample == [row for row in expected if row in sample]
    project.run()
    assert project.run("input.sample=3").rows_kept == 17


def test_a_sample_of_a_frame_says_which_rows_it_took(project):
    frame = pd.DataFrame({"prompt": [f"text {number}" for number in range(20)]})
    answers = shardgen.run(project.settings("input.path=null", "input.sample=4"), data=frame).to_pandas()
    assert list(answers["prompt"]) == [f"text {number}" for number in answers.index]


def test_several_columns_make_one_id(project):
    pairs = [("a", "bc"), ("ab", "c"), ("bc", "a"), ("a", "a")]
    records = [{"x": x, "y": y, "prompt": "same"} for x, y in pairs]
    project.overrides = ["input.id_column=[x, y]", "decoding.temperature=1", "output.max_error_rate=1"]
    project.write("a.jsonl", records)
    first = project.run().table().to_pylist()
    assert len({row["generated_text"] for row in first}) == 4

    project.write("a.jsonl", [*reversed(records), {"x": "a", "prompt": "same"}])
    *second, without_id = project.run().table().to_pylist()
    assert (second, without_id["error"]) == (first[::-1], "its id, 'y', is null")
    project.fresh()
    compared = shardgen.compare(project.out, project.folder / "fresh-0")
    assert (compared["paired_by"], compared["rows"]) == ("x, y", 5)

    project.write("b.jsonl", records[1:2])
    with pytest.raises(JobError, match="the id 'ab', 'c' appears twice in 'x', 'y'"):
        project.run()
    with pytest.raises(JobError, match="names the column 'z'"):
        project.fresh("input.id_column=[x, z]")


def test_a_list_of_one_id_is_that_id(project):
    project.write("a.jsonl", rows(range(5)))
    project.run(*SAMPLED, *IDS)
    assert project.run(*SAMPLED, "input.id_column=[id]").rows_computed == 0
