"""The ends of each number's range run on the real engine, and a batch line has the job's limits."""

import pytest

from pipeline.spec.decoding import MAX_FACTOR, MIN_FACTOR
from pipeline.spec.section import MAX_COUNT
from tests.support.projects import rows


@pytest.mark.parametrize(
    "keys",
    [
        f"decoding.max_new_tokens={MAX_COUNT} decoding.min_new_tokens={MAX_COUNT}",
        f"decoding.top_k={MAX_COUNT} decoding.temperature={MAX_FACTOR} decoding.seed={10**99}",
        f"decoding.repetition_penalty=0.001 decoding.temperature={MIN_FACTOR}",
        f"decoding.repetition_penalty={MAX_FACTOR} decoding.temperature={MIN_FACTOR}",
        "decoding.no_repeat_ngram_size=1000 engine.draft_tokens=256 engine.speculation=always",
        "engine.chunk_tokens=1048576 engine.max_sequences=100000",
    ],
)
def test_the_largest_and_smallest_values_work(project, keys):
    project.write("a.jsonl", rows([1]))
    summary = project.run("decoding.max_new_tokens=4", *keys.split())
    assert (summary.rows, summary.first_error) == (1, None)


def test_a_batch_line_over_a_limit_is_an_error_row(project):
    bodies = [{"n": 10**9}, {"n": 129}, {"top_k": 10**30}, {"max_tokens": 10**30}, {"temperature": 1e-300}, {}]
    line = {"method": "POST", "url": "/v1/completions"}
    project.write(
        "a.jsonl", [{"custom_id": str(i), **line, "body": {"prompt": "a", **body}} for i, body in enumerate(bodies)]
    )
    *errors, last = project.run("decoding.max_new_tokens=2").table()["error"].to_pylist()
    named = ["decoding.n", "at most 128", "top_k", "max_new_tokens", "temperature"]
    assert ([name in error for name, error in zip(named, errors, strict=True)], last) == ([True] * 5, None)
