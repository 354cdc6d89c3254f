"""Jobs whose prompts would silently lack a row's tools, or hold its answer."""

import pytest

from pipeline.errors import JobError
from tests.support.projects import rows


def test_tools_that_no_template_shows_stop_the_job_until_the_column_is_switched_off(project):
    project.write("a.jsonl", rows(range(2), tools="hammer, saw"))
    assert project.run().rows_computed == 2
    project.write("b.jsonl", rows([2], tools='[{"name": "tide"}]'))
    with pytest.raises(JobError, match=r"defines tools, .* set prompt\.tools_column to false"):
        project.run()
    assert project.run("prompt.tools_column=false").rows_computed == 1


@pytest.mark.parametrize(
    "task",
    [
        ["task=eval", "eval.reference_column=answer"],
        ["task=label", "label={choices: [a, b], reference_column: answer}"],
        ["questions.q={ask: Which, choices: [a, b], reference_column: answer}"],
    ],
    ids=["eval", "label", "question"],
)
def test_an_example_from_the_input_is_not_scored(project, task):
    project.write("a.jsonl", rows(range(3), answer="a"))
    project.overrides += [*task, f"prompt.few_shot={{path: {project.data}/a.jsonl, count: 2}}"]
    with pytest.raises(JobError, match=r"row 1 of .* is also scored"):
        project.run()
    assert project.run("input.query=SELECT * FROM input WHERE id >= 2").rows == 1
