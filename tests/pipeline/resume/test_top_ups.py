import json
import os
import shutil
from contextlib import nullcontext
from dataclasses import replace
from datetime import datetime
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.cluster.sizing import Node
from pipeline.run import plan as run_plan
from pipeline.storage import files
from shardgen import Job, JobError, RunError, run
from tests.support.commands import invoke
from tests.support.projects import rows
from tests.support.stand_in import FLAKY_CHUNK_TOKENS, StandIn, text_of

SAMPLED = ["decoding.temperature=1", "decoding.n=2"]


def test_a_rerun_with_nothing_to_do_starts_no_actor_and_touches_no_part(project):
    project.write("a.jsonl", [*rows(range(30)), {"id": 30, "prompt": None}])
    first, parts = project.run(), project.parts()
    second = project.run("engine.chunk_tokens=7", "cluster.actors=3")
    assert (second.rows, second.rows_computed, second.rows_reused, second.rows_failed) == (31, 0, 31, 1)
    assert (second.actors, second.first_error, project.parts()) == ([], first.first_error, parts)
    project.assert_holds(first.table().to_pylist())


def test_unchanged_files_are_not_read_and_their_parts_stay(project, asked, monkeypatch):
    project.write("b.jsonl", rows(range(20)))
    project.write("c.jsonl", rows(range(20, 40)))
    project.run()
    parts, opened, open_bytes = project.parts(), set(), files.File.open_bytes
    project.write("a.jsonl", rows([40, 41]))
    project.write("c.jsonl", rows([*range(20, 40), 42]))
    expected = project.fresh()
    asked.clear()
    monkeypatch.setattr(files.File, "open_bytes", lambda file: opened.add(file.path) or open_bytes(file))
    summary = project.run()

    assert (summary.rows_computed, summary.rows_reused, len(asked)) == (3, 40, 3)
    assert str(project.data / "b.jsonl") not in opened
    assert len(parts.items() & project.parts().items()) == 5, "only the last part of c.jsonl changes"
    assert [row["id"] for row in pq.read_table(project.out).to_pylist()] == [*range(40), 42, 40, 41]
    project.assert_holds(expected)


def test_an_edit_that_keeps_size_and_time_is_noticed(project):
    project.write("a.jsonl", rows(range(20)))
    project.run()
    before = (project.data / "a.jsonl").stat()
    project.write("a.jsonl", [*rows(range(19)), {"id": 19, "prompt": "TEXT 19"}])
    os.utime(project.data / "a.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert project.run().rows_computed == 1


@pytest.mark.parametrize("keys", [[], ["input.id_column=id"]])
def test_only_columns_that_the_job_reads_make_an_edit(project, keys):
    project.overrides = SAMPLED + keys
    project.write("a.jsonl", rows(range(10), note="old"))
    project.run()
    project.write("a.jsonl", rows(reversed(range(10)), note="new", added=1))
    summary = project.run()
    assert (summary.rows_computed, summary.actors) == (0, [])
    project.assert_holds(project.fresh())


def test_raising_n_adds_only_the_new_samples_and_lowering_it_is_refused(project, asked):
    project.write("a.jsonl", rows(range(5)))
    project.run(*SAMPLED)
    asked.clear()
    project.run(*SAMPLED, "decoding.n=5")
    assert [(request.first_sample, request.width) for request in asked] == [(2, 3)] * 5
    project.assert_holds(project.fresh(*SAMPLED, "decoding.n=5"))
    with pytest.raises(JobError, match=r"decoding\.n: was 5, is now 2"):
        project.run(*SAMPLED)


def test_equal_greedy_prompts_are_computed_once_and_equal_sampled_ones_each(project, asked):
    project.overrides = ["prompt.template={{ prompt | lower }}"]
    project.write("a.jsonl", [{"id": i, "prompt": ["same", "other", "SAME"][i % 3]} for i in range(30)])
    answers = project.run("input.id_column=id").table()["generated_text"].to_pylist()
    assert (len(asked), answers) == (2, [answers[0], answers[1], answers[0]] * 10)
    assert len({row["generated_text"] for row in project.fresh("decoding.temperature=1")}) == 30


def test_only_transient_errors_are_tried_again(project, asked):
    project.write("a.jsonl", [*rows(range(9)), *({"id": 9, "prompt": text} for text in ("FLAKY", None, "x" * 300))])
    project.overrides = ["output.max_error_rate=0.2"]
    first = project.run(f"engine.chunk_tokens={FLAKY_CHUNK_TOKENS}")
    assert (first.rows_failed, first.succeeded, (project.out / "_SUCCESS").exists()) == (3, False, False)
    asked.clear()
    second = project.run()
    assert (second.rows_computed, second.rows_failed, ["FLAKY" in text_of(sent) for sent in asked]) == (1, 2, [True])
    project.assert_holds(project.fresh())


def test_kept_rows_keep_their_columns_and_gain_new_ones(project):
    project.overrides = ["output.removed_rows=keep"]
    project.write("monday.jsonl", [{"prompt": "same", "old": 1}, {"prompt": "first", "old": 2}])
    project.run()
    (project.data / "monday.jsonl").unlink()
    project.write("tuesday.jsonl", [{"prompt": "second", "new": "x"}])
    table = project.run().table().select(["prompt", "old", "new"])
    assert table.to_pydict() == {"prompt": ["second", "same", "first"], "old": [None, 1, 2], "new": ["x", None, None]}


def test_a_copy_that_goes_from_one_file_leaves_another_files_part_alone(project):
    for name in "ab":
        project.write(f"{name}.jsonl", [{"prompt": "thanks", "day": name}])
    project.run()
    parts = project.parts()
    (project.data / "a.jsonl").unlink()
    assert project.run("output.removed_rows=keep").table()["day"].to_pylist() == ["b", "a"]
    assert project.parts() == parts


@pytest.mark.parametrize("content", ["", "id,prompt\n"])
@pytest.mark.parametrize("policy", ["auto", "drop", "keep"])
def test_an_empty_export_destroys_nothing(project, policy, content):
    (project.data / "a.csv").write_text("id,prompt\n1,one\n2,two\n")
    expected = project.run().table().to_pylist()
    (project.data / "a.csv").write_text(content)
    if policy == "keep":
        project.run("output.removed_rows=keep")
    else:
        with pytest.raises(JobError, match="the input is empty"):
            project.run(f"output.removed_rows={policy}")
    project.assert_holds(expected)


def test_a_templates_date_is_frozen_at_the_first_run(project, asked, monkeypatch):
    (project.folder / "chat.jinja").write_text("{{ strftime_now('%Y') }}:{{ messages[0].content }}")
    project.overrides = [f"prompt.chat_template={project.folder}/chat.jinja"]
    for year in (2031, 2032):
        monkeypatch.setattr(run_plan, "datetime", type("Clock", (), {"now": lambda year=year: datetime(year, 1, 1)}))
        project.write(f"{year}.jsonl", rows([year]))
        project.run()
    assert list(map(text_of, asked)) == ["2031:text2031", "2031:text2032"]


@pytest.mark.parametrize(
    ("override", "difference"),
    [
        ("prompt.system=Be brief", 'prompt.system: was null, is now "Be brief"'),
        ("decoding.max_new_tokens=9", "decoding.max_new_tokens: was 256, is now 9"),
        ("model.dtype=bfloat16", 'model.dtype: was "float32", is now "bfloat16"'),
        ("engine.cache_dtype=int8", "engine.cache_dtype"),
        ("input.id_column=id", "input.id_column"),
    ],
)
def test_a_different_job_is_refused_with_the_difference(project, override, difference):
    project.write("a.jsonl", rows(range(3)))
    project.run()
    before = project.files()
    with pytest.raises(JobError, match=difference):
        project.run(override)
    assert project.files() == before


@pytest.fixture
def use_devices(monkeypatch):
    """Sets how many GPUs Ray has, and the dtype that `auto` means there. Returns the dtypes that are then loaded."""

    def use(gpus, auto):
        loaded, resources = [], {"CPU": 1, "GPU": gpus}
        cluster = SimpleNamespace(nodes=lambda: [Node(resources, resources)], can_grow=False, is_connected=True)

        def ready(self):
            loaded.append(auto if self._settings.dtype == "auto" else self._settings.dtype)
            return replace(original(self), dtype=loaded[-1])

        monkeypatch.setattr("pipeline.run.session.connect", lambda: nullcontext(cluster))
        monkeypatch.setattr(StandIn, "ready", ready)
        return loaded

    original = StandIn.ready
    return use


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_gpus_add_to_a_folder_that_a_cpu_began_only_if_the_job_names_its_dtype(project, use_devices, dtype):
    project.write("a.jsonl", rows(range(6)))
    use_devices(0, dtype)
    project.run("input.limit=1")
    project.run("input.limit=2")
    before, loaded = project.whole_run(), use_devices(1, "bfloat16")
    with pytest.raises(JobError, match=rf"(?s)on a CPU, in {dtype}.*overwrite=true to replace.*model.dtype={dtype}"):
        project.run()
    assert (project.whole_run(), loaded) == (before, [])
    assert project.run(f"model.dtype={dtype}").rows_reused == 2
    assert project.run().rows_reused == 6  # with nothing to compute, the devices do not matter
    assert project.run("output.overwrite=true").rows_reused == 0
    project.write("b.jsonl", rows([6]))
    assert project.run().rows_reused == 6
    assert loaded == [dtype, "bfloat16", "bfloat16"]


def test_gpus_choose_the_dtype_again_if_the_cpu_answered_nothing(project, use_devices):
    project.write("a.jsonl", [{"prompt": "FLAKY"}])
    use_devices(0, "int16")
    assert project.run(f"engine.chunk_tokens={FLAKY_CHUNK_TOKENS}").rows_failed == 1
    loaded = use_devices(1, "bfloat16")
    assert (project.run().rows_failed, loaded) == (0, ["bfloat16"])


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_a_shard_on_gpus_is_refused_the_dtype_of_a_shard_on_a_cpu(project, use_devices, dtype):
    project.write("a.jsonl", rows(range(12)))
    use_devices(0, dtype)
    project.run("input.shard=0/2")
    loaded = use_devices(1, "bfloat16")
    with pytest.raises(JobError, match=r"overwrite=true and model\.dtype=bfloat16"):
        project.run("input.shard=1/2")
    project.run("input.shard=0/2", "output.overwrite=true", "model.dtype=bfloat16")
    assert loaded == ["bfloat16"]


def test_answers_depend_on_the_context_that_a_longrope_model_runs_at(project, zoo):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    project.model = zoo.path("phi3", original_max_position_embeddings=48, rope_parameters=rope)
    project.write("a.jsonl", rows(range(3)))
    assert "a longer context with model.long_context" in invoke("plan", project.job_file()).stdout
    project.run()
    with pytest.raises(JobError, match=r"model\.long_context: was false, is now true"):
        project.run("model.long_context=true")


def test_weights_count_and_their_path_does_not(project, zoo):
    project.write("a.jsonl", rows(range(3)))
    project.run()
    project.model = str(shutil.copytree(zoo.path(), project.folder / "moved"))
    assert project.run().rows_reused == 3
    shutil.copy(f"{zoo.path(blur=0.01)}/model.safetensors", project.model)
    with pytest.raises(JobError, match="the weights changed"):
        project.run()


def test_overwrite_starts_afresh_and_removes_only_our_files(project):
    project.write("a.jsonl", rows(range(20)))
    project.run()
    mine = [project.out / name for name in ("notes.txt", "_mine.json", "part-1.txt")]
    for path in mine:
        path.write_text("mine")
    project.write("a.jsonl", rows(range(3)))
    for _ in range(2):
        assert project.run("output.overwrite=true", "prompt.system=New").rows_computed == 3
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert len(project.parts()) == 1


def test_a_job_that_gave_only_errors_may_be_mended(project):
    project.write("a.jsonl", rows(range(3), note=None))
    assert project.run("prompt.column=note").rows_failed == 3
    assert project.run().rows_failed == 0


def test_a_repeated_id_is_named_before_any_work(project, asked):
    project.write("a.jsonl", rows(range(20)))
    project.write("b.jsonl", rows([*range(20, 31), 7]))
    with pytest.raises(JobError, match=r"the id 7 appears twice in 'id', the second time in row 12 of .*b\.jsonl"):
        project.run("input.id_column=id", *SAMPLED)
    assert (asked, project.out.exists()) == ([], False)


def test_tables_in_memory_are_topped_up_too(project):
    job = Job(**project.settings("input.path=null"))
    assert [run(job, pa.Table.from_pylist(rows(range(count)))).rows_computed for count in (10, 12)] == [10, 2]


def test_an_input_that_changes_during_the_run_is_never_mixed(project, monkeypatch):
    project.write("a.jsonl", rows(range(20)))
    settle = run_plan.settle_removed_rows
    with monkeypatch.context() as patch:
        patch.setattr(
            run_plan, "settle_removed_rows", lambda *a: project.write("a.jsonl", rows(range(1, 21))) or settle(*a)
        )
        with pytest.raises(RunError, match="changed while the job ran"):
            project.run()
    project.run()
    project.assert_holds(project.fresh())


def test_a_job_whose_rows_nearly_all_fail_stops_early(project, monkeypatch):
    monkeypatch.setattr("pipeline.run.feed.BATCH_ROWS", 64)
    monkeypatch.setattr("pipeline.resume.scan.PART_ROWS", 512)
    project.write("a.jsonl", [{"prompt": f"FLAKY {i}", "big": f"{i:300}"} for i in range(1500)])
    with pytest.raises(JobError, match=r"stopped early, because \d+ of the first \d+ rows failed.*319 tokens"):
        project.run("prompt.column=big")
    with pytest.raises(RunError, match=r"stopped early.*flaked"):
        project.run(f"engine.chunk_tokens={FLAKY_CHUNK_TOKENS}")
    assert project.run("prompt.column=big", "output.max_error_rate=1").rows_failed == 1500


def test_a_later_format_is_refused(project):
    project.write("a.jsonl", rows(range(3)))
    project.run()
    record = json.loads((project.out / "_job.json").read_text())
    (project.out / "_job.json").write_text(json.dumps(record | {"format_version": 99}))
    with pytest.raises(JobError, match="upgrade shardgen"):
        project.run()


def test_any_arrow_type_passes_through_with_several_samples(project):
    kinds = {"prompt": pa.string_view(), "coded": pa.dictionary(pa.int32(), pa.string()), "wide": pa.large_string()}
    data = pa.table({name: pa.array(["a", "b"], kind) for name, kind in kinds.items()})
    table = run(Job(**project.settings("input.path=null", *SAMPLED)), data).table().select(list(kinds))
    assert (table.schema, table.to_pydict()) == (data.schema, {name: list("aabb") for name in kinds})


@pytest.mark.parametrize(("name", "encoding"), [("a.csv", "utf-8"), ("a.txt", "utf-16")])
def test_a_half_copied_file_changes_nothing(project, name, encoding):
    path, whole = project.data / name, "text\n" + "".join(f"do not cancel order {number}\n" for number in range(20))
    project.overrides = ["prompt.column=text"]
    path.write_text(whole, encoding)
    expected = project.run().table().to_pylist()
    project.run()
    path.write_text(whole.removesuffix("not cancel order 19\n"), encoding)
    with pytest.raises(JobError, match="ends in mid-line"):
        project.run()
    project.assert_holds(expected)
    path.write_text(whole.removesuffix("do not cancel order 19\n"), encoding)
    assert project.run().rows == len(expected) - 1
    path.write_text(whole + "a last line with no break", encoding)
    assert project.run().rows == len(expected) + 1
    path.write_text(whole + "a shorter one", encoding)
    assert project.run().rows_computed == 1
