"""A job with `input.query` that runs every night."""

import pandas as pd

import shardgen
from tests.support.projects import rows


def test_a_rerun_computes_only_the_rows_that_are_new_to_the_result(project, asked):
    project.overrides = ["input.query=FROM input WHERE id % 2 = 0 ORDER BY id DESC", "prompt.template={{ id }} {{ n }}"]
    project.write("a.jsonl", rows(range(20), n=1))
    assert project.run().rows == 10
    project.write("b.jsonl", rows(range(20, 26), n=0.5))  # which makes floats of the others' `n`
    assert (project.run().rows_computed, len(asked)) == (3, 13)
    assert project.run("input.sample=4").rows_computed == 0
    assert project.run("input.query=null").rows_computed == 13
    project.assert_holds(project.fresh("input.query=null"))


def test_a_query_over_a_frame_keeps_its_index(project):
    frame = pd.DataFrame({"prompt": ["a", "b", "c"]})
    job = project.settings("input.path=null", "input.query=FROM input WHERE prompt > 'a'")
    assert shardgen.run(job, data=frame).to_pandas()["prompt"].to_dict() == {1: "b", 2: "c"}
