"""Users' regular expressions have a time limit, and Python's meaning."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from jobs import timed
from jobs.structured.constraint import Constraint
from pipeline.errors import BadRowError
from shardgen import JobError
from tests.scoring.test_eval import scored
from workers.protocol.requests import Grammar, Sample

SLOW, DIGITS = r"((?:\d+,?)+)\.$", "1234567890" * 5


@pytest.fixture(autouse=True)
def short_limit(monkeypatch):
    monkeypatch.setattr(timed, "MAX_SECONDS", 0.2)


def test_a_slow_extraction_is_named_and_loses_no_answer(project, asked):
    project.overrides = ["task=eval", "decoding.max_new_tokens=2"]
    project.write("a.jsonl", [{"prompt": f"q{i}", "answer": f"It is {DIGITS} apples"} for i in range(3)])
    with pytest.raises(JobError, match=r"takes longer than the limit of .* on 'It is 1234") as raised:
        project.run(f"eval.extract={SLOW}")
    assert (SLOW in str(raised.value), len(asked)) == (True, 3)
    assert (project.run(r"eval.extract=\d+").rows_reused, len(asked)) == (3, 3)


def test_the_limit_holds_in_any_thread():
    with ThreadPoolExecutor(2) as threads:
        slow, quick = (threads.submit(scored, ["1"], [text], extract=SLOW) for text in (DIGITS, "so 1."))
    assert isinstance(slow.exception(), JobError)
    assert quick.result()[0]["prediction"] == ["1"]


@pytest.mark.parametrize(
    ("pattern", "text", "expected"), [(r"\w+", "x²", "x²"), (r"a{e}", "a{e} b", "a{e}"), (r"\w+", "e\u0301", "e")]
)
def test_patterns_mean_what_they_mean_to_re(pattern, text, expected):
    assert scored(["x"], [text], extract=pattern)[0]["prediction"] == [expected]


@pytest.mark.parametrize(
    ("kind", "source", "text"),
    [
        ("json", json.dumps({"type": "string", "not": {"pattern": SLOW}}), json.dumps(DIGITS)),
        ("json", json.dumps({"type": "object", "patternProperties": {SLOW: {}}}), json.dumps({DIGITS: 1})),
    ],
)
def test_a_slow_check_of_an_answer_is_an_error_row_that_names_the_pattern(kind, source, text):
    with pytest.raises(BadRowError, match="longer than the limit") as raised:
        Constraint(Grammar(kind, source)).parse(Sample(tokens=[], text=text, finish_reason="length", logprobs=None))
    assert SLOW[:-1] in str(raised.value)


def test_a_regex_that_would_backtrack_is_checked_at_once():
    constraint = Constraint(Grammar("regex", SLOW[:-1]))
    assert constraint.parse(Sample(DIGITS + ".", [], "length")) is None
    for finish_reason, cause in (("length", "cut off"), ("stop", "ended before")):
        with pytest.raises(BadRowError, match=cause):
            constraint.parse(Sample(DIGITS, [], finish_reason))


def test_references_that_multiply_are_timed_too():
    levels = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 6} for n in range(14)}
    schema = {"$ref": "#/$defs/d0", "$defs": levels | {"d14": {"type": "integer"}}}
    with pytest.raises(BadRowError, match="simplify the schema"):
        Constraint(Grammar("json", json.dumps(schema))).parse(Sample("1", [], "stop"))


def test_a_schemas_patterns_are_still_checked():
    constraint = Constraint(Grammar("json", json.dumps({"type": "string", "pattern": "^a+$"})))
    assert constraint.parse(Sample(tokens=[], text='"aa"', finish_reason="stop", logprobs=None)) == "aa"
    with pytest.raises(BadRowError, match="breaks 'pattern'"):
        constraint.parse(Sample(tokens=[], text='"ab"', finish_reason="stop", logprobs=None))
