"""Whole jobs, on models whose answers are known, with the chat templates of models that think."""

import json
import shutil
from types import SimpleNamespace

import pytest
from transformers import LlamaTokenizer

from jobs.tasks.registry import make_task
from pipeline.errors import JobError
from pipeline.prompts.prompt import Prompt
from pipeline.run.one_off import verify_sample
from pipeline.run.prepare import PreparedJob
from pipeline.run.session import Session
from shardgen import Job, harness_model, run
from tests.support.oracle import all_logits
from tests.support.projects import Project, as_before_marks, rows
from tests.support.prompts import generate_task
from tests.support.responses import sample_saying
from tests.support.scripted import scripted, tokenizer_with
from tests.support.stand_in import RealEngine, without_ray

THINK, MISTRAL = ["<think>", "</think>"], ["[THINK]", "[/THINK]"]
GEMMA, HARMONY = ["<|channel>", "<channel|>"], ["<|channel|>", "<|message|>", "<|start|>", "<|end|>"]
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"


@pytest.fixture
def answer(tmp_path, monkeypatch):
    """Runs a job on one row, and returns its output row."""

    def run_job(model, row=None, **sections):
        output = {"path": str(tmp_path / "out"), "overwrite": True, "max_error_rate": 1}
        (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "Add 3 and 4.", **(row or {})}))
        sections |= {"input": {"path": str(tmp_path / "in.jsonl")}, "engine": {"speculation": "never"}}
        job = Job(model={"name": model}, output=output, **sections)
        (found,) = run(job).table().to_pylist()
        return found

    without_ray(monkeypatch, RealEngine)
    return run_job


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    tokenizer = tokenizer_with("qwen3", ordinary=[*THINK, "\n\n"])
    chain = ["<think>", "m", "1", "</think>", "\n\n", "7", "</s>"]
    return scripted(tmp_path_factory.mktemp("thinker"), tokenizer, chain)


def planned(zoo, folder, tokenizer, decoding, **template_args):
    """The request for a question, and the text that the task has added to its prompt."""
    tokenizer.save_pretrained(shutil.copytree(zoo.path(max_position_embeddings=4096), folder / "model"))
    job = Job(model={"name": folder / "model"}, decoding=decoding)
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": "<think>"}], tokenize=False, add_generation_prompt=True, **template_args
    )
    request = generate_task(job).request(0, Prompt(tokenizer.encode(text)), {}, b"", 0)
    return request, tokenizer.decode(request.prompt).removeprefix(text)


@pytest.mark.parametrize(
    ("name", "special", "ordinary", "response", "expected"),
    [
        ("qwen3", (), THINK, "<think>\nso END\n</think>\n\n  7 END.", ("so END", "  7 ")),
        ("qwen3", (), THINK, " 7 <think>a</think></s>", (None, " 7 <think>a</think>")),
        ("qwen3", (), THINK, "<think>\nso</s>", ("so", None)),
        ("qwen3_5_think", (), THINK, "a\n\nb</think>\n\n7\n\n8", ("a\n\nb", "7")),
        ("qwen3_5_nothink", (), THINK, "7</think></s>", (None, "7</think>")),
        ("olmo3_think", (), (), "é</think>é</s>", ("é", "é")),
        ("olmo3_think", (), [".</", ">The"], "so.</think>The END", ("so.", "The ")),
        ("glm4moe", (), (), "\n<think>a</think>\n7</s>", ("a", "7")),
        ("mistral_large_4", MISTRAL, (), "[THINK]maybe 1[/THINK]7</s>", ("maybe 1", "7")),
        ("gemma4", GEMMA, (), "<|channel>thought\na\n<channel|>7</s>", ("a", "7")),
        ("gptoss", HARMONY, (), f"{ANALYSIS}a{NEXT}{FINAL}7</s>", ("a", "7")),
        ("gptoss", HARMONY, (), f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}{FINAL}7</s>", ("a\n\nb", "7")),
        ("gptoss", HARMONY, (), f"{FINAL}7</s>", (None, "7")),
    ],
)
def test_each_familys_reasoning_is_split_off(zoo, tmp_path, name, special, ordinary, response, expected):
    tokenizer = tokenizer_with(name, special, ordinary)
    request, added = planned(zoo, tmp_path, tokenizer, {"stop": ["END", "\n\n"]})
    assert added == ""
    sample = sample_saying(tokenizer, request, tokenizer.encode(response), 4096)
    assert (sample.reasoning, None if sample.answer_start is None else sample.text) == expected


@pytest.mark.parametrize(
    ("name", "special", "expected"),
    [
        ("qwen3", (), "<think>\n\n</think>\n\n"),
        ("qwen3_5_think", (), "\n</think>\n\n"),
        ("qwen3_5_nothink", (), ""),
        ("qwen3_instruct_2507", THINK, ""),
        ("glm4moe", (), "\n<think></think>"),
        ("glm4_7", (), "</think>"),
        ("deepseek_r1_distill", (), "\n</think>\n\n"),
        ("mistral_large_4", MISTRAL, ""),
        ("gptoss", HARMONY, FINAL),
    ],
)
def test_a_grammar_without_a_thinking_budget_means_no_reasoning(zoo, tmp_path, name, special, expected):
    request, added = planned(zoo, tmp_path, tokenizer_with(name, special), {"regex": "a"})
    assert (added, request.thinking) == (expected, None)


def test_gpt_oss_is_led_to_its_final_channel(zoo, tmp_path):
    tokenizer = tokenizer_with("gptoss", HARMONY)
    request, added = planned(zoo, tmp_path, tokenizer, {"regex": "a", "max_thinking_tokens": 9})
    assert added == ANALYSIS
    assert tokenizer.decode(request.thinking.forced_closing) == NEXT + FINAL
    assert tokenizer.decode(request.thinking.answer_lead) == "<|start|>assistant" + FINAL


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({}, ("m1", "7")),
        ({"decoding": {"max_thinking_tokens": 1}}, ("m", "7")),
        ({"decoding": {"max_thinking_tokens": 0}}, (None, "7")),
        ({"decoding": {"max_thinking_tokens": 9, "json_schema": {"type": "integer"}}}, ("m1", "7")),
        ({"decoding": {"max_new_tokens": 3}}, ("m1", None)),
        ({"prompt": {"answer_prefix": "<think>m"}}, ("1", "7")),
        ({"prompt": {"answer_prefix": "7"}, "decoding": {"max_thinking_tokens": 9}}, ("m1", "")),
        ({"prompt": {"reasoning": False}}, (None, "<think>m1</think>\n\n7")),
        ({"decoding": {"stop": "</think>"}}, (None, "<think>m1")),
    ],
)
def test_the_reasoning_is_a_column(answer, thinker, sections, expected):
    row = answer(thinker, **sections)
    assert (row.get("reasoning"), row["generated_text"], row["error"]) == (*expected, None)


def test_a_row_cut_off_in_its_reasoning_has_no_answer(answer, thinker):
    scoring = {"task": "eval", "eval": {"metrics": ["numeric_match"]}}
    row = answer(thinker, {"answer": "1"}, decoding={"max_new_tokens": 3}, **scoring)
    assert (row["finish_reason"], row["prediction"], row["numeric_match"]) == ("length", None, 0)
    for length in (2, 3, 4):  # in the reasoning, at its delimiter, and at the end of the gap after that
        row = answer(thinker, decoding={"max_new_tokens": length, "max_thinking_tokens": 9, "regex": "1*"})
        assert (row["generated_text"], row["error_kind"]) == (None, "invalid_output")


@pytest.mark.parametrize("method", ["exact", "greedy"])
@pytest.mark.parametrize(("limit", "reasoning"), [(None, None), (1, "m"), (10**9, "m1")])
def test_labels_follow_the_reasoning(answer, thinker, method, limit, reasoning):
    label = {"choices": ["1", "7", "m"], "method": method}
    row = answer(thinker, task="label", label=label, decoding={"max_thinking_tokens": limit})
    assert (row.get("reasoning"), row["predicted_label"]) == (reasoning, "7")
    assert row["confidence"] > 0.99


@pytest.fixture(scope="module")
def unled_thinker(tmp_path_factory):
    """Its template neither opens the reasoning nor has a switch."""
    chain = ["<think>", "m", "1", "</think>", "\n\n", "7", "</s>"]
    return scripted(tmp_path_factory.mktemp("unled"), tokenizer_with("deepseekv3_v2", (), [*THINK, "\n\n"]), chain)


@pytest.mark.parametrize(
    "sections",
    [
        {"task": "label", "label": {"choices": ["1", "7"]}},
        {"decoding": {"json_schema": {"type": "integer"}}},
        {"decoding": {"max_thinking_tokens": 0}},
    ],
)
def test_a_model_that_always_reasons_gets_empty_reasoning(answer, unled_thinker, sections, caplog):
    assert answer(unled_thinker, **sections)["generated_text"] == "7"
    assert ("is closed at once" in caplog.text) != ("max_thinking_tokens" in str(sections))


@pytest.mark.parametrize(
    ("chain", "given", "ending", "num_asked"),
    [
        (["<think>", "m", "</think>", "7", "</s>"], "auto", "assistant\n<think></think>", 2),
        (["7", "</s>"], "auto", "assistant\n", 2),
        (["7", "</s>"], "true", "assistant\n<think></think>", 1),
        (["<think>", "m", "</think>", "7", "</s>"], "false", "assistant\n", 1),
    ],
)
def test_of_models_with_one_template_each_is_asked_once(tmp_path, monkeypatch, chain, given, ending, num_asked):
    asked, tokenizer = without_ray(monkeypatch, RealEngine), tokenizer_with("lfm2_2_5_v4", THINK)
    project = Project(tmp_path, scripted(tmp_path / "model", tokenizer, chain))
    for number in range(2):
        project.write(f"{number}.jsonl", rows([number]))
        project.run("decoding.regex=7", f"prompt.always_reasons={given}")
        assert len(asked) == num_asked + number
        assert tokenizer.decode(asked[-1].prompt).endswith(ending)


@pytest.mark.parametrize("kind", ["plain", "questions", "batch"])
def test_answers_that_began_in_place_of_the_reasoning_are_replaced(unled_thinker, tmp_path, monkeypatch, caplog, kind):
    asked, project = without_ray(monkeypatch, RealEngine), Project(tmp_path, unled_thinker)
    messages, schema = [{"role": "user", "content": "Add."}], {"schema": {"type": "integer"}}
    constrained = {"reasoning_effort": "high", "response_format": {"type": "json_schema", "json_schema": schema}}
    lines = [
        {
            "custom_id": str(number),
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": {"messages": messages} | keys,
        }
        for number, keys in enumerate([constrained, {}])
    ]
    project.write("a.jsonl", lines if kind == "batch" else rows([0]))
    questions = "questions={free: {ask: Why}, sum: {ask: Sum, regex: '[0-9]'}}"
    keys = [
        "decoding.max_new_tokens=12",
        *{"plain": ["decoding.regex=\\d"], "questions": [questions]}.get(kind, []),
    ]
    with monkeypatch.context() as earlier:
        as_before_marks(earlier)
        earlier.setattr(PreparedJob, "must_ask_about_reasoning", False)
        project.run(*keys)
    asked.clear()
    caplog.set_level("INFO", "shardgen")
    first = project.run(*keys).table().to_pylist()[0]
    assert len(asked) == 2  # the question about reasoning, and the one request that is constrained
    assert "1 finished rows are computed again, because the model always reasons" in caplog.text
    assert first["sum" if kind == "questions" else "generated_text"] == "7"
    assert first.get("reasoning") == ("m1" if kind == "batch" else None)
    project.run(*keys)
    assert len(asked) == 2


@pytest.mark.parametrize(
    ("name", "delimiters", "reasoning"),
    [
        ("mistral_medium_3_5", MISTRAL, "m"),
        ("mistral_large_4", MISTRAL, "m"),  # which refuses the effort "none"
        ("gemma4", ["<|channel>thought", "<channel|>"], "m"),
        ("qwen3_instruct_2507", THINK, None),  # which has no switch, and never reasons
    ],
)
def test_a_batch_lines_effort_lets_it_reason_before_a_schema(tmp_path, monkeypatch, name, delimiters, reasoning):
    without_ray(monkeypatch, RealEngine)
    opening, closing = delimiters
    # Unless its reasoning is opened for it, this model answers at once.
    model = scripted(tmp_path / "model", tokenizer_with(name, delimiters), ["7", "</s>", opening, "m", closing])
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}
    body = {"messages": [{"role": "user", "content": "3, 4"}]}
    line = {"method": "POST", "url": "/v1/chat/completions"}
    lines = [
        line | {"custom_id": str(effort), "body": body | {"response_format": schema, "reasoning_effort": effort}}
        for effort in ("high", "none", None)
    ]
    project = Project(tmp_path, model)
    project.write("a.jsonl", lines)
    overrides = "prompt.system=Add.", "decoding.max_new_tokens=12", "output.max_error_rate=1"
    with monkeypatch.context() as earlier:  # when the effort did not reach these templates
        earlier.setattr("pipeline.sources.discovery.READER_VERSION", 0)
        earlier.setattr("jobs.tasks.openai_batch.OpenAiBatchTask.is_asked_anew", lambda *_: False)
        earlier.setattr("jobs.tasks.openai_batch.OpenAiBatchTask._with_effort", lambda _, decoding, effort: decoding)
        earlier.setattr("pipeline.prompts.openai_batch.template_effort", lambda _, effort: effort)
        assert project.run(*overrides).table()["reasoning"].to_pylist() == [None] * 3
    table = project.run(*overrides).table()
    assert table["error"].to_pylist() == [None] * 3
    assert table["reasoning"].to_pylist() == [reasoning, None, None]
    assert table["generated_text"].to_pylist() == ["7"] * 3


def test_a_system_prompt_that_fills_the_context_fails_the_rows_and_not_the_question(answer, unled_thinker):
    assert answer(unled_thinker, prompt={"system": "x" * 300}, decoding={"regex": "7"})["error_kind"] == "too_long"


def test_verify_and_the_harness_ask_too(unled_thinker, tmp_path, monkeypatch):
    asked, project = without_ray(monkeypatch, RealEngine), Project(tmp_path, unled_thinker)
    project.write("a.jsonl", rows([0]))
    monkeypatch.setattr(Session, "verify", lambda self, prepared, requests: requests)
    verified = verify_sample(Job(**project.settings("decoding.regex=7")), make_task, 1)
    model = harness_model(unled_thinker)
    model.loglikelihood([SimpleNamespace(args=(model.apply_chat_template([{"role": "user", "content": "a"}]), "7"))])
    for request in (*verified, asked[-1]):
        assert "<think>\n\n</think>" in model.tokenizer.decode(request.prompt)


def test_choices_follow_the_reasoning_and_the_answers_prefix(answer, zoo, tmp_path):
    path, tokenizer = shutil.copytree(zoo.path(), tmp_path / "model"), tokenizer_with("qwen3_5_think")
    tokenizer.save_pretrained(path)
    sections = {"eval": {"choices_column": "options"}, "prompt": {"answer_prefix": "It is"}}
    row = {"options": ["7", "12"], "answer": 0}
    row = answer(str(path), row, task="eval", decoding={"max_thinking_tokens": 4}, **sections)
    messages = [{"role": "user", "content": "Add 3 and 4."}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    prompt += row["generated_tokens"][:4] + tokenizer.encode("\n</think>\n\nIt is")
    for text, found in zip([" 7", " 12"], row["choice_logprobs"], strict=True):
        option = tokenizer.encode(text)
        logprobs = all_logits(str(path), prompt + option)[len(prompt) - 1 : -1].log_softmax(-1)
        assert found == pytest.approx(float(logprobs[range(len(option)), option].sum()), abs=1e-3)


def test_an_input_column_of_that_name_is_kept(answer, thinker):
    row = answer(thinker, {"reasoning": "given"})
    assert (row["reasoning"], row["generated_reasoning"]) == ("given", "m1")


def test_an_output_of_the_first_release_keeps_its_reasoning_in_the_text(thinker, tmp_path, monkeypatch):
    without_ray(monkeypatch, RealEngine)
    project = Project(tmp_path, thinker)
    project.write("a.jsonl", rows([0]))
    columns = project.run("prompt.reasoning=false").table().column_names
    record = json.loads((project.out / "_job.json").read_text())
    del record["job"]["prompt"]["reasoning"], record["job"]["decoding"]["leading_space"]
    (project.out / "_job.json").write_text(json.dumps(record))
    for number in (1, 2):  # the first top-up rewrites the record
        project.write(f"b{number}.jsonl", rows([number]))
        table = project.run().table()
        assert table.column_names == columns
        assert table["generated_text"].to_pylist() == ["<think>m1</think>\n\n7"] * (number + 1)
    assert json.loads((project.out / "_job.json").read_text())["job"]["decoding"]["leading_space"] is False


@pytest.mark.parametrize("limit", [None, 1])
def test_the_harness_gets_the_answer_alone(thinker, monkeypatch, limit):
    asked = without_ray(monkeypatch, RealEngine)
    model = harness_model(thinker, {"decoding.max_thinking_tokens": limit})
    context = model.apply_chat_template([{"role": "user", "content": "Add 3 and 4."}])
    requests = [SimpleNamespace(args=(context, {"until": ["m", "\n\n"], "max_gen_toks": count})) for count in (20, 2)]
    assert model.generate_until(requests) == ["7", ""]
    scores = model.loglikelihood([SimpleNamespace(args=(context, choice)) for choice in ("7", "1")])
    assert scores[0][0] > scores[1][0] + 10
    assert model.tokenizer.decode(asked[-1].prompt).endswith("<think>" if limit else "</think>")


def test_special_tokens_can_be_kept_and_stopped_at(answer, tmp_path):
    model = scripted(tmp_path / "model", tokenizer_with(None, MISTRAL), ["[THINK]", "m", "1", "[/THINK]", "7", "</s>"])
    row = answer(model, decoding={"top_logprobs": 2})
    assert (row["reasoning"], row["generated_text"]) == ("m1", "7")
    assert [top[0]["token"] for top in row["top_logprobs"]] == ["[THINK]", "m", "1", "[/THINK]", "7", "</s>"]
    row = answer(model, prompt={"reasoning": False}, decoding={"keep_special_tokens": True})
    assert row["generated_text"] == "[THINK]m1[/THINK]7"
    row = answer(model, decoding={"stop": "1[/THINK]"})
    assert (row["generated_text"], row["num_generated_tokens"]) == ("m", 4)


def test_an_answer_keeps_its_leading_spaces(answer, tmp_path):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁▁▁", "▁return", "1"]
    tokenizer = LlamaTokenizer(vocab={piece: number for number, piece in enumerate(pieces)}, merges=[])
    model = scripted(tmp_path / "model", tokenizer, ["▁▁▁", "▁return", "▁", "1", "</s>"])
    assert answer(model)["generated_text"] == "    return 1"
    assert answer(model, decoding={"leading_space": False})["generated_text"] == "   return 1"


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"prompt": {"always_reasons": True}}, "always_reasons needs the reasoning to be split off"),
        ({"decoding": {"max_thinking_tokens": 5}}, "has reasoning delimiters"),
        (
            {"decoding": {"max_thinking_tokens": 5}, "prompt": {"reasoning": False}},
            "needs the reasoning to be split off",
        ),
        ({"decoding": {"max_thinking_tokens": 5, "num_beams": 2}}, "max_thinking_tokens does not go with num_beams"),
        ({"decoding": {"stop": "</think>"}, "prompt": {"reasoning": True}}, "remove that stop"),
        ({"decoding": {"logit_bias": {"272": 1}}}, "token ids run from 0 to 271"),
    ],
)
def test_wrong_jobs(answer, zoo, sections, message):
    with pytest.raises(JobError, match=message):
        answer(zoo.path(), **sections)
