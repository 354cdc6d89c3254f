import json
import re
from typing import Literal

import jsonschema
import pyarrow as pa
import pydantic
import pytest

from jobs.structured.schema import shape_of
from shardgen import Job, JobError, run
from tests.support.models import byte_tokenizer
from tests.support.projects import rows
from workers.protocol.requests import Decoding, Grammar, OutputFormat
from workers.sampling.grammar import Guides


class Part(pydantic.BaseModel, extra="forbid"):
    count: int = pydantic.Field(ge=0, le=99)


class Order(pydantic.BaseModel, extra="forbid"):
    kind: Literal["new", "réturn"]
    note: str | None = pydantic.Field(max_length=3)
    parts: list[Part] = pydantic.Field(max_length=2)


def test_every_sample_validates_and_an_assistant_changes_none(project, zoo):
    project.model = zoo.path(max_position_embeddings=1024)
    project.write("a.jsonl", rows(range(4)))
    settings = project.settings() | {
        "decoding": {"json_schema": Order, "temperature": 1, "n": 3, "max_new_tokens": 900}
    }
    table = run(Job(**settings)).table()
    assert table["parsed"].type == pa.struct(
        {"kind": pa.string(), "note": pa.string(), "parts": pa.list_(pa.struct({"count": pa.int64()}))}
    )
    assert [Order.model_validate_json(text).model_dump() for text in table["generated_text"].to_pylist()] == table[
        "parsed"
    ].to_pylist()

    settings["model"]["assistant"] = zoo.path(blur=0.01, max_position_embeddings=1024)
    helped = run(Job(**settings | {"engine": {"speculation": "always"}, "output": {"path": project.folder / "helped"}}))
    assert helped.table().equals(table)
    assert 0 < helped.draft_tokens_accepted < helped.draft_tokens


def test_a_regex_is_followed_and_a_cut_off_answer_is_an_error_row(project):
    project.write("a.jsonl", rows(range(5)))
    project.overrides = [r"decoding.regex=[A-C]{2}-\d{3}(é|!)", "decoding.temperature=1"]
    assert [bool(re.fullmatch(r"[A-C]{2}-\d{3}(é|!)", row["generated_text"])) for row in project.fresh()] == [True] * 5
    for constraint in ([], ["decoding.regex=null", 'decoding.json_schema={"type": "string", "minLength": 9}']):
        for row in project.fresh("decoding.max_new_tokens=4", *constraint):
            assert (row["finish_reason"], row["error_kind"], "cut off" in row["error"]) == (
                "error",
                "invalid_output",
                True,
            )


def test_whitespace_is_bounded():
    tokenizer = byte_tokenizer()
    decoding = Decoding(grammar=Grammar("json", '{"type": "object"}'), format=OutputFormat(frozenset([1])))
    guide, (space,) = Guides(tokenizer, 272).for_sequence(decoding), tokenizer.encode(" ")
    masks = [guide.allowed(tokenizer.encode("{" + " " * count)) for count in (0, 24)]
    assert [int.from_bytes(mask, "little") >> space & 1 for mask in masks] == [1, 0]


def test_a_keyword_that_cannot_guide_is_checked_afterwards(project, caplog):
    schema = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    project.write("a.jsonl", rows(range(20)))
    table = project.run(
        f"decoding.json_schema={json.dumps(schema)}", "decoding.temperature=1", "decoding.max_new_tokens=200"
    ).table()
    assert "checked afterwards" in caplog.text
    verdicts = [
        jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
        for text in table["generated_text"].to_pylist()
    ]
    assert verdicts == table["error"].is_null().to_pylist() == table["parsed"].is_valid().to_pylist()
    assert set(verdicts) == {True, False}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "string", "maxLenght": 3}, "did you mean 'maxLength'"),
        ({"properties": {"a": {"dependencies": {}}}}, "another draft"),
        ({"$ref": "#/parts/a", "parts": {"a": {"$ref": "b.json"}}}, "outside the schema"),
        ({"$ref": "http://127.0.0.1/a.json"}, "outside the schema"),
        ({"$ref": "#/$defs/missing"}, "cannot be enforced"),
        ({"type": "text"}, "not a valid schema"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "cannot be enforced"),
    ],
)
def test_a_schema_that_nothing_would_enforce_is_refused(project, schema, message):
    project.write("a.jsonl", rows([0]))
    (project.folder / "schema.json").write_text(json.dumps(schema))
    with pytest.raises(JobError, match=message):
        project.run(f"decoding.json_schema={project.folder}/schema.json")


def test_a_dead_end_is_an_error_row_with_its_text(project):
    # llguidance allows a comma after the only key, and then no key.
    closed = {"required": ["a"], "additionalProperties": False, "patternProperties": {"^a$": {"enum": [1]}}}
    schema = {"properties": {"a": {"enum": [1]}}, **closed}
    project.write("a.jsonl", rows(range(12)))
    found = project.fresh(f"decoding.json_schema={json.dumps(schema)}", "decoding.temperature=9")
    outcomes = {("".join(row["generated_text"].split()), row["error_kind"]) for row in found}
    assert outcomes == {('{"a":1}', None), ('{"a":1,', "invalid_output")}


def test_what_has_no_one_type_is_json_text():
    properties = {
        "any": {},
        "mixed": {"type": ["string", "integer"]},
        "child": {"$ref": "#"},
        "n": {"enum": [1, 2.5, None]},
    }
    shape = shape_of({"type": "object", "properties": properties})
    value = shape.convert({"any": [1], "mixed": "1", "child": {"n": 1}, "n": 1})
    assert pa.scalar(value, shape.arrow).as_py() == {"any": "[1]", "mixed": '"1"', "child": '{"n": 1}', "n": 1.0}


def test_batch_lines_bring_their_own_response_format(project):
    formats = [
        {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": [word]}}} for word in ("up", "down")
    ]
    formats += [{"type": "json_schema", "json_schema": {"schema": {"type": "text"}}}, {"type": "yaml"}]
    bodies = [{"messages": [{"role": "user", "content": "Hi"}], "response_format": form} for form in formats]
    request = {"method": "POST", "url": "/v1/chat/completions"}
    project.write("batch.jsonl", [{"custom_id": str(i), **request, "body": body} for i, body in enumerate(bodies)])
    table = project.run().table()
    assert table["generated_text"].to_pylist() == ['"up"', '"down"', None, None]
    assert table["error_kind"].to_pylist() == [None, None, "input", "input"]
