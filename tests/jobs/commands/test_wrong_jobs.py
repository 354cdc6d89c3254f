"""A wrong job ends with exit 2 and one message, before Ray starts."""

import json

import fsspec
import pyarrow.parquet as pq
import pytest
from transformers import ViTConfig

from pipeline.run import session
from pipeline.spec.loading import read_settings
from shardgen import Job, JobError
from tests.support.commands import invoke
from tests.support.models import byte_tokenizer


@pytest.fixture(autouse=True)
def project(zoo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(session, "connect", lambda: pytest.fail("Ray was started"))
    (tmp_path / "rows.csv").write_text("Body,error\nhello,none\n")
    (tmp_path / "job.yaml").write_text(
        f"model:\n  name: {zoo.path()}\ninput:\n  path: rows.csv\nprompt:\n  template: '{{{{ Body }}}}'\n"
        "decoding:\noutput:\n  path: out\n  prefix: new_\n"
    )


def assert_refused(message, *arguments):
    result = invoke(*arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("error: ")) == (2, "", 1)
    assert message in result.stderr


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("decoding.temprature=1", "did you mean 'temperature'"),
        ("max_new_tokens=5", "did you mean 'decoding.max_new_tokens'"),
        ("decoding.top_p=2", "decoding.top_p should be less than or equal to 1, but it is 2"),
        ("decoding.temperature=.nan", "finite"),
        ("decoding.min_new_tokens=999", "exceeds max_new_tokens"),
        ("engine.chunk_tokens=0", "'auto' or greater than or equal to 1"),
        ("engine.cache_memory=lots", "a size such as 2GiB"),
        ("cluster.gpus_per_actor=1.5", "must be a whole number"),
        ("model=gpt2", "such as model.name"),
        ("model=null", "model.name is required"),
        ("model.name=./nowhere", "there is no folder"),
        ("model.name=.", "has no config.json"),
        ("model.name=nobody/nothing", "cannot load 'nobody/nothing'"),
        ("model.revision=main", "is a folder"),
        ("input.path=null", "input.path is required"),
        ("input.path=row.csv", "there is nothing at"),
        ("input.path=*.parquet", "there is nothing at"),
        ("input.path=odd://rows.csv", "cannot open odd://rows.csv"),
        ("input.path=job.yaml", "set input.format"),
        ("input.format=parquet", "cannot read"),
        ("input.format=jsonl", "no readable row"),
        ("input.split=test", "input.split does not apply"),
        ("input.id_column=id", "input.id_column names the column 'id'"),
        ("prompt.template={{body}}", "did you mean 'Body'"),
        ("prompt.template={Body}", "two braces"),
        ("prompt.template={{Body", "prompt.template, line 1"),
        ("prompt.template=null", "set prompt.template or prompt.column"),
        ("prompt.column=Body", "not both"),
        ("prompt.chat_template=none.jinja", "does not exist"),
        ("prompt.template_args.think=true", "not used by the chat template"),
        ("output.prefix=", "already has the column 'error'"),
        ("output.path=.", "holds files of the input"),
        ("output.path=job.yaml", "is a file"),
        ("output.path=job.yaml/out", "not a folder"),
        ("output.path=session/runtime_resources/working_dir_files/_ray_pkg_1/out", "which Ray deletes"),
        ("decoding={num_beams: 2, temperature: 1}", "beam search does not sample"),
        ("decoding={num_beams: 2, n: 3}", "cannot exceed num_beams"),
        ("prompt.language=fr", "prompt.language does not apply to a decoder-only model"),
        ("prompt.audio_column=Body", "prompt.audio_column does not apply"),
        ("model.adapter=.", "has no adapter_config.json"),
        ("prompt.truncate=error", "a column of text that the prompt uses"),
        ("output.openai_jsonl=true", "not an OpenAI batch file"),
        ("task=label", "needs label.choices"),
        ("label.choices=[a, b]", "label.choices does not apply to task 'generate'"),
        ("task=eval", "eval.reference_column names the column 'answer'"),
        ("prompt.few_shot={path: rows.csv, cuont: 1}", "did you mean 'count'"),
        ("prompt.few_shot={path: rows.csv, count: 3}", "wants 3 examples, but rows.csv has 1"),
        ("prompt.few_shot={path: rows.csv}", "set prompt.few_shot.answer"),
        ("decoding.regex=(a", "decoding.regex cannot be enforced"),
        ("decoding={regex: a, min_new_tokens: 2}", "min_new_tokens does not go with"),
        ("oops", "key=value"),
        ("decoding.n=1000000000", "decoding.n should be less than or equal to 100000"),
        ("decoding.num_beams=1000000000", "less than or equal to 1024"),
        ("decoding.no_repeat_ngram_size=1000000000", "less than or equal to 1000"),
        ("decoding.max_new_tokens=100000000000000000000", "decoding.max_new_tokens should be less than"),
        ("decoding.top_k=100000000000000000000", "decoding.top_k should be less than"),
        ("decoding.temperature=1e-300", "or at least 1e-30"),
        ("decoding.temperature=1e300", "decoding.temperature should be less than"),
        ("decoding.repetition_penalty=1e-300", "greater than or equal to 0.001"),
        ("engine.chunk_tokens=1000000000", "less than or equal to 1048576"),
        ("engine.max_sequences=1000000000", "less than or equal to 100000"),
        ("engine.draft_tokens=1000000000", "less than or equal to 256"),
        ("engine.cache_memory=1EiB", "less than or equal to"),
        ("eval.extract=a{99999999999}", "extract is not a regular expression"),
    ],
)
def test_wrong_keys(overrides, message, tmp_path):
    assert_refused(message, "run", "job.yaml", overrides)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt:\n  template: {{ body }} now", "line 2: not valid YAML"),
        ("model: {name: a}\nmodel: {name: b}", "line 2: not valid YAML: 'model' is given twice"),
        ("- a list", "should hold sections"),
        ("", "should hold sections"),
    ],
)
def test_wrong_job_files(text, message, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    assert_refused(message, "run", "job.yaml")


def repeated_aliases(first, form):
    levels = [f"a{n}: &a{n} " + form.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12)]
    return f"{{a0: &a0 {first}, {', '.join(levels)}}}"


EXPENSIVE = {
    "deep": ('{"k": ' + "[" * 2000 + "]" * 2000 + "}", "limit of 100 levels"),
    "rather deep": ('{"k": ' + "[" * 150 + "]" * 150 + "}", "limit of 100 levels"),
    "long number": ('{"k": ' + "9" * 5000 + "}", "limit of 100 digits"),
    "aliases": (repeated_aliases("[x]", "[{}]"), "limit of 1,000,000 values"),
    "merges": (repeated_aliases("{x: 1}", "{{<<: [{}]}}"), "limit of 1,000,000 values"),
    "cycle": ("&a {k: *a}", "limit of 100 levels"),
}


@pytest.mark.parametrize("kind", EXPENSIVE)
def test_expensive_values_are_refused_wherever_they_come_from(kind, tmp_path):
    text, message = EXPENSIVE[kind]
    assert_refused(message, "run", "job.yaml", f"prompt.template_args={text}")
    (tmp_path / "big.yaml").write_text(f"prompt:\n  template_args: {text}")
    assert_refused(message, "run", "big.yaml")
    if "&" not in text:
        (tmp_path / "big.json").write_text(text)
        assert_refused(message, "run", "big.json")
        assert_refused(message, "run", "job.yaml", "decoding.json_schema=big.json")
        assert_refused(message, "run", "job.yaml", "task=label", "label.choices=big.json")


def test_a_job_from_python_has_the_same_limits():
    value = ["x" * 10**6] * 1000
    with pytest.raises(JobError, match="prompt is over the limit of 20,000,000 characters"):
        Job(model={"name": "m"}, output={"path": "o"}, prompt={"template_args": {"k": value}})


def test_a_few_aliases_are_fine(tmp_path):
    (tmp_path / "small.yaml").write_text("a: &a {x: [1, 2]}\nb: {<<: *a, y: *a}")
    assert read_settings("small.yaml")["b"] == {"x": [1, 2], "y": {"x": [1, 2]}}


def test_a_schema_whose_references_multiply_is_refused():
    levels = {f"d{n}": {"properties": {key: {"$ref": f"#/$defs/d{n + 1}"} for key in "abcdef"}} for n in range(20)}
    schema = {"$ref": "#/$defs/d0", "$defs": {name: level | {"type": "object"} for name, level in levels.items()}}
    assert_refused("limit of 100,000 parts", "run", "job.yaml", f"decoding.json_schema={json.dumps(schema)}")


def test_wrong_models(zoo, tmp_path):
    ViTConfig().save_pretrained("vit")
    assert_refused("(model type 'vit') is not supported", "run", "job.yaml", "model.name=vit")
    assert_refused("different kinds of model", "run", "job.yaml", f"model.assistant={zoo.path('t5')}")
    assert_refused("prompt.template does not apply", "run", "job.yaml", f"model.name={zoo.path('whisper')}")
    assert_refused(
        "this model has none", "run", "job.yaml", f"model.name={zoo.path('mamba2')}", "engine.cache_dtype=int8"
    )
    assert_refused("runs on one GPU", "run", "job.yaml", f"model.name={zoo.path('t5')}", "cluster.gpus_per_actor=2")


def test_a_hybrid_model_may_be_split(zoo):
    result = invoke("plan", "job.yaml", f"model.name={zoo.path('qwen3_5_text')}", "cluster.gpus_per_actor=2")
    assert result.exit_code == 0, result.stderr

    other = zoo.path(num_hidden_layers=1)
    byte_tokenizer().train_new_from_iterator(["another language altogether"], 270).save_pretrained(other)
    assert_refused("different tokenizers", "run", "job.yaml", f"model.assistant={other}")


def test_an_empty_input_gives_an_empty_output(zoo, tmp_path):
    (tmp_path / "empty.csv").write_text("prompt\n")
    command = ["generate", "--model", zoo.path(), "--input", "empty.csv", "--output", "out"]
    assert invoke(*command).exit_code == 0
    assert pq.read_table("out").column_names[:2] == ["prompt", "sample_index"]

    (tmp_path / "out" / "notes.txt").write_text("mine")
    result = invoke(*command, "--overwrite", "--system", "Be: brief", "decoding.top_k=3", "decoding.stop=###")
    assert "decoding.top_k: no effect" in result.stderr
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"
    job = json.loads((tmp_path / "out" / "_job.json").read_text())["job"]
    assert (job["prompt"]["system"], job["decoding"]["stop"]) == ("Be: brief", ["###"])


def test_a_folder_of_other_files_is_never_used(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "part-00000000.parquet").write_text("from another tool")
    assert_refused("holds other files", "run", "job.yaml", "output.overwrite=true")


@pytest.mark.parametrize(
    ("override", "section", "key", "value"),
    [
        ("prompt.template=Sum up: {{ Body }} # now", "prompt", "template", "Sum up: {{ Body }} # now"),
        ("prompt.answer_prefix=[1]", "prompt", "answer_prefix", "[1]"),
        ('decoding.stop=["\\n", END]', "decoding", "stop", ["\n", "END"]),
        ("decoding.temperature=1e-3", "decoding", "temperature", 0.001),
        ("engine.cache_memory=2GiB", "engine", "cache_memory", 2 << 30),
        ("prompt.template_args.enable_thinking=false", "prompt", "template_args", {"enable_thinking": False}),
    ],
)
def test_overrides_reach_the_job_as_typed(override, section, key, value, tmp_path):
    assert invoke("run", "job.yaml", "input.limit=0", override).exit_code == 0
    assert json.loads((tmp_path / "out" / "_job.json").read_text())["job"][section][key] == value


def test_the_output_may_be_a_url():
    command = ["run", "job.yaml", "input.limit=0", "output.path=memory://bucket-of-results/out"]
    assert invoke(*command).exit_code == 0
    assert fsspec.filesystem("memory").exists("/bucket-of-results/out/_TRIAL")
    assert invoke(*command, "output.overwrite=true").exit_code == 0
