"""The reference of job keys and the JSON Schema, which `make docs` writes."""

import json

import pytest
import yaml
from jsonschema import Draft202012Validator

from docs.reference import GENERATED
from pipeline.spec.parsing import parse_yaml
from shardgen import Job, JobError
from tests.docs.test_docs import BASE_JOB, job_files
from tests.support.commands import CHECKOUT


@pytest.fixture(scope="module")
def schema():
    text = json.loads((CHECKOUT / "docs/job.schema.json").read_text())
    Draft202012Validator.check_schema(text)
    return Draft202012Validator(text)


@pytest.mark.parametrize("file", GENERATED, ids=lambda file: file.name)
def test_it_is_up_to_date(file):
    assert file.read_text(encoding="utf-8") == GENERATED[file](), "run `make docs`"


def test_the_schema_accepts_every_job_in_the_examples_and_the_docs(schema):
    examples = [yaml.safe_load(path.read_text()) for path in CHECKOUT.glob("examples/*/*.yaml")]
    assert examples
    for settings in examples + [case.values[1] for case in job_files()]:
        schema.validate(settings)


@pytest.mark.parametrize(
    ("sections", "is_valid"),
    [
        ("{task: label, decoding: , label: {choices: [1, 2, true]}}", True),
        ("{decoding: {stop: END}, output: {columns: id}, engine: {cache_memory: 2GiB}}", True),
        ("{export: {path: a.csv}}", True),
        ("{decodng: {n: 2}}", False),
        ("{decoding: {temprature: 1}}", False),
        ("{decoding: {top_p: 2}}", False),
        ("{model: {name: a, dtype: int3}}", False),
        ("{questions: {gist: {max_new_tokens: 3}}}", False),
        ("{export: [{path: a.csv, qurey: b}]}", False),
    ],
)
def test_the_schema_agrees_with_the_job(schema, sections, is_valid):
    settings = BASE_JOB | yaml.safe_load(sections)
    assert schema.is_valid(settings) == is_valid
    if is_valid:
        Job(**parse_yaml(json.dumps(settings), "the job"))
    else:
        with pytest.raises(JobError):
            Job(**settings)
