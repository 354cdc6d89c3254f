"""Users' regular expressions have a time limit."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from jobs.structured.constraint import Constraint, grammar_of
from jobs.structured.validation import schema_fault
from pipeline.errors import BadRowError
from pipeline.spec import scoring
from pipeline.spec.decoding import DecodingSpec
from shardgen import JobError
from tests.jobs.scoring.test_eval import scored
from workers.protocol.requests import Grammar, Sample

SLOW, DIGITS = r"((?:\d|\d\d|\d,)+)[.!]$", "1234567890" * 8
DRAFT = "https://json-schema.org/draft/2020-12/schema"


@pytest.fixture(autouse=True)
def short_limit(monkeypatch):
    monkeypatch.setattr(scoring, "MAX_PATTERN_SECONDS", 0.2)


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


def test_patterns_mean_what_they_mean_to_regex():
    assert scored(["x"], ["1 e\u0301"], extract=r"\p{L}\w*")[0]["prediction"] == ["e\u0301"]


@pytest.mark.parametrize(
    ("kind", "source", "text"),
    [
        ("json", json.dumps({"type": "string", "not": {"pattern": SLOW}}), json.dumps(DIGITS)),
        ("json", json.dumps({"type": "object", "patternProperties": {SLOW: {}}}), json.dumps({DIGITS: 1})),
        ("json", json.dumps({"unevaluatedProperties": {}, "patternProperties": {SLOW: {}}}), json.dumps({DIGITS: 1})),
        ("json", json.dumps({"$schema": DRAFT, "items": {"$ref": "#"}, "pattern": SLOW}), json.dumps([DIGITS])),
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


@pytest.mark.parametrize("closing", ["additionalProperties", "unevaluatedProperties"])
def test_patterns_for_keys_give_jsonschemas_verdicts(closing):
    schema = {
        "patternProperties": {"^a": {"type": "integer"}, "b$": {"minimum": 2}},
        "properties": {"c": {"$ref": "#/patternProperties/^a"}, "d": {"$ref": "#"}},
        closing: False,
    }
    values = [{"a.": 1}, {"ab": 1}, {"ab": 2}, {"ab": 2.5}, {"x": 1}, {"": 1}, {"c": "1"}, {"d": {"a": 1}}, {}]
    verdicts = [schema_fault(json.dumps(schema), json.dumps(value)) is None for value in values]
    assert verdicts == list(map(jsonschema.Draft202012Validator(schema).is_valid, values))


@pytest.mark.parametrize(
    ("pattern", "steering", "valid", "invalid"),
    [
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", r"^[+-]?0*\d*\.?\d*$", "41.90", "."),
        (r"^(?=.*(a|[)]))[(?=)a-z]+\(?!?(?<!z)$", r"^[(?=)a-z]+\(?!?$", "ab", "az"),
    ],
)
def test_a_lookaround_is_checked_afterwards(pattern, steering, valid, invalid):
    grammar = grammar_of(DecodingSpec(json_schema={"type": "string", "pattern": pattern}))
    constraint = Constraint(grammar)
    assert json.loads(grammar.source)["pattern"] == steering
    assert constraint.parse(Sample(json.dumps(valid), [], "stop")) == valid
    with pytest.raises(BadRowError, match="breaks 'pattern'"):
        constraint.parse(Sample(json.dumps(invalid), [], "stop"))


def test_an_integer_beyond_its_column_names_the_field_and_a_pattern_for_it():
    constraint = Constraint(grammar_of(DecodingSpec(json_schema={"properties": {"id": {"type": "integer"}}})))
    with pytest.raises(BadRowError, match=r"at \$\.id does not fit 64 bits; .* string"):
        constraint.parse(Sample('{"id": 94001118992233445566}', [], "stop"))


def test_a_schemas_patterns_are_still_checked():
    constraint = Constraint(Grammar("json", json.dumps({"type": "string", "pattern": "^a+$"})))
    assert constraint.parse(Sample(tokens=[], text='"aa"', finish_reason="stop", logprobs=None)) == "aa"
    with pytest.raises(BadRowError, match="breaks 'pattern'"):
        constraint.parse(Sample(tokens=[], text='"ab"', finish_reason="stop", logprobs=None))
