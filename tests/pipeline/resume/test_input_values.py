"""From a file to the prompt and the output, with nothing changed on the way."""

import json

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.resume import row_reader
from pipeline.run import plan as run_plan
from pipeline.sources.values import values_in_table
from shardgen import Job, RunError, run
from tests.support.projects import rows
from tests.support.stand_in import text_of

CHATS = [
    [{"role": "system", "content": "Brief"}, {"role": "user", "content": [{"type": "text", "text": "Fruit"}]}],
    [{"role": "user", "content": "Tree"}],
]


def test_a_new_file_changes_no_other_rows_prompt(project, asked):
    project.overrides = ["prompt.chat=false", "prompt.template={{ row | tojson }}{% if meta.b %}!{% endif %}"]
    project.write("a.jsonl", [{"qty": 1, "meta": {"a": 1}}])
    project.run()
    project.write("b.jsonl", [{"qty": 1.5, "meta": {"b": 2}, "new": None}, {"qty": 1.0, "meta": {"a": 1}}])
    assert project.run().rows_computed == 2
    assert sorted(map(text_of, asked)) == [
        '{"meta":{"a":1},"qty":1.0}',
        '{"meta":{"a":1},"qty":1}',
        '{"meta":{"b":2},"new":null,"qty":1.5}!',
    ]
    project.assert_holds(project.fresh())


@pytest.mark.parametrize("keys", [[], ["input.id_column=id", "decoding.temperature=1", "decoding.n=2"]])
def test_rows_that_the_first_release_keyed_by_widened_numbers_keep_their_answers(project, monkeypatch, keys):
    project.overrides = ["prompt.template={{ '%.2f' | format(price) }}", *keys]
    records = [{"id": number, "price": number or 0.5} for number in range(10)]
    project.write("a.jsonl", records)
    with monkeypatch.context() as patch:
        patch.setattr(row_reader.RowReader.values, "__defaults__", (values_in_table,))
        before = project.run().table().to_pylist()
    manifest = json.loads((project.out / "_manifest.json").read_text())
    del manifest["files"][0]["may_have_widened_keys"]
    (project.out / "_manifest.json").write_text(json.dumps(manifest))
    for number in (10, 11):
        records.append({"id": number, "price": number})
        project.write("a.jsonl", records)
        summary = project.run()
        assert (summary.rows_computed, summary.rows_dropped) == (1, 0)
        assert summary.table().to_pylist()[: len(before)] == before


def test_a_column_that_the_job_does_not_read_never_stops_it(project):
    values = [["apple"], [["oak", "elm"]], {}, 2**70]
    project.write("a.jsonl", [{"prompt": "Name one", "reference": value, "meta": {}} for value in values])
    summary = project.run("decoding.n=2")
    assert summary.rows_failed == 0
    assert list(map(json.loads, pq.read_table(project.out)["reference"].to_pylist()[::2])) == values
    assert summary.table()["meta"].to_pylist() == ["{}"] * 8


@pytest.mark.parametrize("as_parquet", [False, True])
def test_messages_may_mix_text_with_lists_of_parts(project, asked, as_parquet):
    project.write("a.jsonl", [{"messages": chat} for chat in CHATS])
    if as_parquet:
        features = datasets.Features(messages=datasets.List(datasets.Json()))
        datasets.Dataset.from_dict({"messages": CHATS}, features).to_parquet(project.folder / "a.parquet")
        project.overrides = [f"input.path={project.folder}/a.parquet"]
    assert project.run("input.limit=0").rows == 0
    summary = project.run("decoding.n=2", "output.overwrite=true")
    assert sorted(map(text_of, asked)) == ["systemBriefuserFruitassistant", "userTreeassistant"]
    assert summary.dataset()["messages"][::2] == CHATS


def test_a_prompt_of_another_type_fails_alone(project, asked):
    project.write("a.jsonl", [{"prompt": value} for value in ("Tree", CHATS[1], 7)])
    errors = project.run().table()["error"].to_pylist()
    assert (len(asked), errors[:2]) == (1, [None, None])
    assert "'prompt' is not text" in errors[2]


def test_features_of_datasets_survive(project):
    features = datasets.Features(
        prompt=datasets.Value("string"),
        label=datasets.ClassLabel(names=["neg", "pos"]),
        tags=datasets.List(datasets.ClassLabel(names=["a", "b"])),
        image=datasets.Image(),
        audio=datasets.Audio(sampling_rate=8000),
        extra=datasets.Json(),
    )
    media = {"bytes": b"any", "path": "a"}
    row = {"prompt": "Hello", "label": 1, "tags": [0], "image": media, "audio": media, "extra": '{"a": 1}'}
    table = pa.Table.from_pylist([row], features.arrow_schema)
    pq.write_table(table, project.data / "a.parquet")
    in_memory = Job(**project.settings("input.path=null", f"output.path={project.folder}/other"))
    for summary in (project.run(), run(in_memory, datasets.Dataset(table))):
        assert {name: summary.dataset().features[name] for name in features} == features
        assert summary.table().select(list(row)).to_pylist() == [row]


def test_files_that_number_their_labels_differently_give_the_names(project):
    for names in (["neg", "pos"], ["pos", "neg"]):
        features = datasets.Features(prompt=datasets.Value("string"), label=datasets.ClassLabel(names=names))
        table = pa.table({"prompt": ["Hello"], "label": [0]}, features.arrow_schema)
        pq.write_table(table, project.data / f"{names[0]}.parquet")
    assert project.run().table()["label"].to_pylist() == ["neg", "pos"]


@pytest.mark.parametrize("index", [pd.Index([5, 3]), pd.Index(["a", "b"], name="key"), pd.RangeIndex(4, 6)])
def test_a_frames_index_is_kept(project, index):
    summary = run(Job(**project.settings("input.path=null")), pd.DataFrame({"prompt": ["one", "two"]}, index))
    pd.testing.assert_index_equal(summary.table().to_pandas().index, index, exact=False)


@pytest.mark.parametrize("half", [b'{"id": 20, "prom', b'{"id": 20, "prompt": "\xc3'])
def test_half_a_line_that_arrives_during_the_run_is_a_change_of_the_input(project, monkeypatch, half):
    project.write("a.jsonl", rows(range(20)))
    settle, path = run_plan.settle_removed_rows, project.data / "a.jsonl"
    monkeypatch.setattr(
        run_plan, "settle_removed_rows", lambda *a: path.write_bytes(path.read_bytes() + half) and settle(*a)
    )
    with pytest.raises(RunError, match=r"a\.jsonl changed while the job ran"):
        project.run()
