"""NaN is null in a prompt, and answers to prompts that printed it are not kept."""

import json

import numpy as np
import pytest

from pipeline.prompts import template
from pipeline.resume import keys, row_reader

ASK = "To {{ firm | default('you') }}{% if about.note %}: {{ about.note }}{% endif %}"


@pytest.mark.parametrize("as_question", [False, True])
def test_rows_with_nan_are_computed_again_as_if_it_were_null(project, monkeypatch, as_question):
    cells = [("A", 1.5), (np.nan, 1.5), ("B", np.nan), (None, 1.5), ("B", None)]
    project.write("a.jsonl", [{"prompt": "Hi", "firm": firm, "about": {"note": note}} for firm, note in cells])
    project.overrides += [f"{'questions.q.ask' if as_question else 'prompt.template'}={json.dumps(ASK)}"]
    with monkeypatch.context() as older:
        older.setattr(template, "is_null", lambda value: value is None)
        for module in (keys, row_reader):
            older.setattr(module, "nan_marks", lambda rows, names: np.uint64(0))
        project.run()
    manifest = project.out / "_manifest.json"
    manifest.write_text(manifest.read_text().replace("has_nan_marks", "absent"))
    summary = project.run()
    assert (summary.rows_computed, summary.rows_dropped, summary.rows_failed) == (2, 0, 0)
    answers = summary.table().drop_columns(["firm", "about"]).to_pylist()
    assert answers[1:3] == answers[3:]
    assert project.run().rows_computed == 0
