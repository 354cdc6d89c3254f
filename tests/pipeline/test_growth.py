"""Eight times the choices, columns or questions take about eight times as long. A quadratic step would take 64."""

import gc
import time

import pyarrow as pa
import pytest

import shardgen
from pipeline.task import with_schema
from tests.support.projects import Project
from tests.support.stand_in import without_ray

pytestmark = pytest.mark.slow


def assert_is_linear(work, size):
    def seconds(size):
        start = time.process_time()
        work(size)
        return time.process_time() - start

    work(2)  # which imports what it needs
    gc.disable()  # one collection would walk all that earlier tests have left
    try:
        assert seconds(8 * size) < 24 * seconds(size)
    finally:
        gc.enable()


@pytest.fixture
def project(zoo, tmp_path, monkeypatch):
    without_ray(monkeypatch)
    project = Project(tmp_path, zoo.path())
    project.write("a.jsonl", [{"prompt": "a"}])
    return project


@pytest.mark.parametrize("method", ["exact", "greedy"])
def test_choices(project, method):
    def plan(count):
        label = {"method": method, "choices": [f"choice {number}" for number in range(count)]}
        shardgen.plan(project.settings("task=label") | {"label": label})

    assert_is_linear(plan, 2000)


def test_columns(project):
    def run(count):
        project.write("a.jsonl", [{"prompt": "a"} | {f"c{number}": "x" for number in range(count)}])
        project.run("output.overwrite=true")

    assert_is_linear(run, 800)


def test_each_question_taking_its_own_answers():
    def take_each(count):
        schemas = [pa.schema({f"q{number}": pa.null()}) for number in range(count)]
        answers = pa.unify_schemas(schemas).empty_table()
        for schema in schemas:
            with_schema(answers, schema)

    assert_is_linear(take_each, 2000)
