"""`plan`, `status`, and OpenAI batch files."""

import json

import pytest

from shardgen import JobError
from tests.support.commands import invoke
from tests.support.projects import rows
from tests.support.stand_in import text_of


def test_plan_shows_prompts_totals_and_what_is_done(project, asked):
    project.overrides = [
        "prompt.template={{ prompt }}. " + "A long, fixed instruction that comes too late. ",
        "decoding.max_new_tokens=10",
    ]
    project.write("a.jsonl", rows(range(4)))
    assert "already done: 0; to do: 4" in invoke("plan", project.job_file()).stdout
    assert (project.out.exists(), asked) == (False, [])

    project.run()
    project.write("b.jsonl", [*rows([10, 11, 11]), {"prompt": "x" * 300}, {"prompt": "\x1b[2J"}])
    before, shown = project.files(), invoke("plan", project.job_file()).stdout
    assert project.files() == before
    for line in (
        "--- prompt 1 (75 tokens)\n<s><|turn|>user\ntext 10. A long",
        "user\n\\x1b[2J.",
        "rows: 9; already done: 4; to do: 5",
        "computed once: 1",
        "prompt tokens: 222 (the longest prompt has 75; the context is 256); new tokens: at most 30",
        "rows too long: 1;",
        "prefix caching saves 9%",
        "hint: 49 tokens of fixed text come after {{ prompt }}",
    ):
        assert line in shown
    assert "KV cache on a GPU: about 42.5 KiB for the longest row" in shown  # in the first run's float32
    assert project.run().prompt_tokens == 222


@pytest.mark.parametrize(
    ("overrides", "device", "sequences", "kibibytes"),
    [
        ([], "GPU", "1,024", 0.25),
        (["model.dtype=fp8", "cluster.gpus_per_actor=2"], "GPU", "1,536", 0.25),
        (["model.dtype=float32"], "GPU", "1,024", 0.5),
        (["model.dtype=int8", "cluster.gpus_per_actor=0"], "CPU", "128", 0.5),
    ],
)
def test_plan_sizes_the_kv_cache_for_the_device(project, overrides, device, sequences, kibibytes):
    project.write("a.jsonl", rows(range(20)))
    shown = invoke("plan", project.job_file("decoding={n: 100, temperature: 1, max_new_tokens: 5}", *overrides)).stdout
    assert f"KV cache on a {device}:" in shown
    assert f"for {sequences} sequences at once ({kibibytes:.1f} KiB a token)" in shown


def test_other_kernels_resume_the_same_output(project):
    project.write("a.jsonl", rows(range(3)))
    project.run()
    project.write("b.jsonl", rows([3]))
    summary = project.run("engine.kernels=torch")
    assert (summary.rows_reused, summary.rows_computed) == (3, 1)


def test_status_gives_errors_by_cause(project):
    assert invoke("status", project.out).exit_code == 2
    project.write("a.jsonl", [*rows(range(5)), {"prompt": "x" * 300}, {"prompt": "y" * 400}, {"prompt": None}])
    for _ in range(2):
        project.run()
        status = json.loads(invoke("status", project.out, "--json").stdout)
        assert (status["state"], status["rows"], status["rows_done"], status["rows_failed"]) == (
            "too many errors",
            8,
            8,
            3,
        )
        assert [(cause.split(":")[0], count) for cause, count in status["errors"].items()] == [
            ("too_long", 2),
            ("input", 1),
        ]
    assert "8 of 8 rows done (8 by earlier runs), 3 failed" in invoke("status", project.out).stdout


def line(custom_id, url="/v1/chat/completions", **body):
    question = {"prompt": "Once"} if url == "/v1/completions" else {"messages": [{"role": "user", "content": "Hi"}]}
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "gpt", **question, **body}}


def test_an_openai_batch_file_runs_as_it_is(project, asked):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Parts"}]}]
    project.write(
        "batch.jsonl",
        [
            line("plain", stream=False, presence_penalty=0),
            line("own", messages=parts, max_completion_tokens=5, temperature=0.5, n=3, stop="END", top_k=-1),
            line("text", "/v1/completions", max_tokens=7),
            line("tools", tools=[{"type": "function"}]),
            line("wrong", top_p=2),
            line("vectors", "/v1/embeddings"),
            {"body": {}},
        ],
    )
    project.overrides = ["output.openai_jsonl=true", "output.max_error_rate=1", "decoding.max_new_tokens=9"]
    table = project.run().table()
    assert table["custom_id"].to_pylist() == ["plain", "own", "own", "own", "text", "tools", "wrong", "vectors", None]
    settings = {
        text_of(sent): (sent.decoding.max_new_tokens, sent.decoding.temperature, sent.decoding.stop) for sent in asked
    }
    assert settings == {"userHiassistant": (9, 0, ()), "userPartsassistant": (5, 0.5, ("END",)), "Once": (7, 0, ())}

    lines = list(map(json.loads, (project.out / "_openai_output.jsonl").read_text().splitlines()))
    chat, text = (answer["response"]["body"] for answer in lines[1:3])
    assert [choice["message"]["content"] for choice in chat["choices"]] == table["generated_text"].to_pylist()[1:4]
    assert chat["usage"] == {"prompt_tokens": 24, "completion_tokens": 3, "total_tokens": 27}
    assert (text["object"], text["choices"][0]["text"]) == ("text_completion", table["generated_text"][4].as_py())
    for answer, cause in zip(lines[3:], ("tool 1", "top_p", "/v1/embeddings", "line 7"), strict=True):
        assert answer["response"]["status_code"] == 400
        assert cause in answer["response"]["body"]["error"]["message"]
    assert project.run().rows_computed == 0
    with pytest.raises(JobError, match=r"prompt\.template does not apply"):
        project.run("prompt.template=x")


def test_truncate_shortens_the_column_and_never_the_instructions(project, asked):
    project.overrides = [
        "prompt.template=Start:{{ prompt }}{{ note }}:End",
        "prompt.truncate=prompt",
        "decoding.max_new_tokens=20",
    ]
    texts = [("short", ""), ("ab" * 400, ""), ("é" * 2_000_000, ""), ("ab", "n" * 400)]
    project.write("a.jsonl", [{"prompt": prompt, "note": note} for prompt, note in texts])
    table = project.run().table()
    assert table["truncated"].to_pylist() == [False, True, True, False]
    assert table["prompt"].to_pylist() == [prompt for prompt, _ in texts]
    assert table["num_input_tokens"].to_pylist()[1] in (235, 236)
    assert "shortening 'prompt' is not enough" in table["error"][3].as_py()
    assert [text_of(sent).startswith("userStart:") and text_of(sent).endswith(":Endassistant") for sent in asked] == [
        True
    ] * 3
