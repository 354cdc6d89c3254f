"""Batch files as people write them. The `openai` package's types judge the output file."""

import json
import math

import pytest
from openai.types import Completion, ErrorObject
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from jobs.tasks import openai_output
from jobs.tasks.openai_batch import OpenAiBatchTask
from pipeline.prompts.openai_batch import nearest_effort
from tests.jobs.tools.support import CALL, CLOCK, PARSED, WEATHER, saying
from tests.support.prompts import real_template

HELLO = [{"role": "user", "content": "Hello"}]
WORD = {"type": "json_schema", "json_schema": {"name": "word", "schema": {"const": "alphabet", "displayOrder": 1}}}


def answered(project, **bodies):
    """By id: the first choice, or the status with the error."""
    urls = {name: "/v1/completions" if "prompt" in body else "/v1/chat/completions" for name, body in bodies.items()}
    project.write(
        "batch.jsonl",
        [{"custom_id": name, "method": "POST", "url": urls[name], "body": body} for name, body in bodies.items()],
    )
    project.run("output.openai_jsonl=true")
    found = {}
    for line in map(json.loads, (project.out / "_openai_output.jsonl").read_bytes().splitlines()):
        name, status, body = line["custom_id"], line["response"]["status_code"], line["response"]["body"]
        if status == 200:
            kind = Completion if "prompt" in bodies[name] else ChatCompletion
            found[name] = kind.model_validate(body, strict=True).choices[0]
        else:
            found[name] = status, ErrorObject.model_validate(body["error"], strict=True)
        assert line["error"] is None
    return found


def test_calls_cut_off_calls_and_errors_look_as_openais_do(scripted):
    found = answered(
        scripted,
        calls={"messages": saying(f"{CALL}\n{CALL}"), "tools": [WEATHER], "stream": True, "modalities": ["text"]},
        one={"messages": saying(f"Wait.{CALL}\n{CALL}"), "tools": [WEATHER], "parallel_tool_calls": False},
        cut={"messages": saying(CALL), "tools": [WEATHER], "max_tokens": 40},
        broken={"messages": saying(CALL.replace(":", "")), "tools": [WEATHER]},
        long={"messages": saying("x" * 3000)},
    )
    calls, one, cut = found["calls"], found["one"], found["cut"]
    assert (calls.finish_reason, calls.message.content) == ("tool_calls", None)
    assert [call.function.model_dump() for call in calls.message.tool_calls] == [PARSED, PARSED]
    assert len({call.id for call in [*calls.message.tool_calls, *one.message.tool_calls]}) == 3
    assert (one.message.content, len(one.message.tool_calls)) == ("Wait.", 1)
    assert (cut.finish_reason, cut.message.tool_calls, CALL.startswith(cut.message.content)) == ("length", None, True)
    assert (found["broken"][0], found["long"][0], found["long"][1].code) == (500, 400, "context_length_exceeded")


def test_a_field_that_could_change_the_answer_is_never_ignored(scripted):
    fields = {
        "add_generation_prompt": False,
        "echo": True,
        "best_of": 3,
        "functions": [WEATHER["function"]],
        "tool_choice": "required",
        "top_logprobs": 21,
        "logit_bias": {"9999": 1},
    }
    found = answered(scripted, **{name: {"messages": HELLO, name: value} for name, value in fields.items()})
    for name, (status, error) in found.items():
        assert (status, error.type, name in error.message) == (400, "invalid_request_error", True)


def test_a_lines_own_choice_format_and_reasoning(project, caplog):
    named = {"type": "function", "function": {"name": "clock"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    with_tools = {"messages": HELLO, "tools": [WEATHER, CLOCK], "parallel_tool_calls": False}
    word = {"messages": HELLO, "response_format": WORD}
    found = answered(
        project,
        named=with_tools | {"tool_choice": named},
        allowed=with_tools | {"tool_choice": allowed},
        whole=word | {"stop": "z"},
        stopped=word | {"stop": "bet"},
        cut=word | {"max_tokens": 4},
        thought=word | {"reasoning_effort": "low", "thinking_token_budget": 3},
        thinking=word | {"chat_template_kwargs": {"enable_thinking": True}, "max_tokens": 3},
    )
    for name in ("named", "allowed"):
        assert [call.function.name for call in found.pop(name).message.tool_calls] == ["clock"]
    assert {name: (choice.message.content, choice.finish_reason) for name, choice in found.items()} == {
        "whole": ('"alphabet"', "stop"),
        "stopped": ('"alpha', "stop"),
        "cut": ('"alp', "length"),
        "thought": ('"alphabet"', "stop"),
        "thinking": ("", "length"),
    }
    assert [name for name, choice in found.items() if choice.message.model_extra] == ["thought", "thinking"]
    assert caplog.text.count("body.response_format: the unknown keyword 'displayOrder' is ignored") == 1


def test_logprobs_and_biases(project):
    (letter,) = project.tokenizer.encode("q")
    short = {"max_tokens": 3}
    found = answered(
        project,
        chat=short | {"messages": HELLO, "logprobs": True, "top_logprobs": 2},
        text=short | {"prompt": "Once", "logprobs": 1},
        biased=short | {"prompt": "Once", "logprobs": 0, "logit_bias": {str(letter): 100}},
    )
    for token in found["chat"].logprobs.content:
        best, second = token.top_logprobs
        assert (best.token, best.logprob) == (token.token, pytest.approx(token.logprob, abs=1e-5))
        assert -math.inf < second.logprob < best.logprob
    text, biased = found["text"].logprobs, found["biased"].logprobs
    assert [list(likeliest) for likeliest in text.top_logprobs] == [[token] for token in text.tokens]
    assert (biased.tokens, biased.text_offset, biased.top_logprobs) == (["q"] * 3, [4, 5, 6], None)


def test_the_bytes_of_tokens_join_to_the_answer(project):
    form = {"type": "json_schema", "json_schema": {"schema": {"const": "嬉🦊"}}}
    choice = answered(project, a={"messages": HELLO, "logprobs": True, "response_format": form})["a"]
    assert b"".join(bytes(token.bytes) for token in choice.logprobs.content).decode() == '"嬉🦊"'


def test_top_p_of_zero_is_greedy(project):
    body = {"messages": HELLO, "max_tokens": 6}
    found = answered(project, greedy=body, zero=body | {"temperature": 2, "top_p": 0})
    assert found["zero"].message == found["greedy"].message


def test_azures_urls_and_responses_ask_what_a_chat_does(scripted):
    said, flat = saying(f"Wait.{CALL}")[0]["content"], {"type": "function", **WEATHER["function"]}
    chat = {"messages": [{"role": "system", "content": "Be brief."}, *saying(f"Wait.{CALL}")], "tools": [WEATHER]}
    parts = [{"role": "user", "content": [{"type": "input_text", "text": said}]}]
    lines = [
        ("/chat/completions", chat),
        ("/v1/responses", {"instructions": "Be brief.", "input": said, "tools": [flat]}),
        ("/responses", {"input": parts, "max_output_tokens": 3}),
        ("/responses", {"input": "Hi", "previous_response_id": "x"}),
    ]
    scripted.write(
        "batch.jsonl",
        [{"custom_id": str(i), "method": "POST", "url": url, "body": body} for i, (url, body) in enumerate(lines)],
    )
    lengths = scripted.run("output.openai_jsonl=true").table()["num_input_tokens"].to_pylist()
    written = (scripted.out / "_openai_output.jsonl").read_bytes().splitlines()
    azure, whole, cut, refused = (json.loads(line)["response"]["body"] for line in written)
    assert (ChatCompletion.model_validate(azure).choices[0].message.content, lengths[0]) == ("Wait.", lengths[1])
    whole, cut = (Response.model_validate(body | {"usage": None}) for body in (whole, cut))
    assert (whole.output_text, whole.output[-1].name, whole.status) == ("Wait.", PARSED["name"], "completed")
    assert (cut.output_text, cut.status) == ("Wai", "incomplete")
    assert "previous_response_id is not supported" in refused["error"]["message"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("qwen3_8", "none low low medium xhigh xhigh"),
        ("mistral_medium_3_5", "none high high high high high"),
        ("glm5_2", "none high high high high max"),
        ("gptoss", "none minimal low medium high max"),
    ],
)
def test_an_effort_becomes_the_templates_nearest(template, expected):
    efforts = ("none", "minimal", "low", "medium", "high", "max")
    assert [nearest_effort(real_template(template), effort) for effort in efforts] == expected.split()


def test_only_lines_whose_effort_is_replaced_are_computed_again(scripted, monkeypatch, caplog):
    template = scripted.folder / "chat.jinja"
    template.write_text("SAY({{ 'high' if reasoning_effort == 'high' else 'max' }})SAY{{ messages[0].content }}")
    scripted.overrides.append(f"prompt.chat_template={template}")
    bodies = {effort: {"messages": HELLO, "reasoning_effort": effort} for effort in ("low", "max")}
    with monkeypatch.context() as earlier:
        earlier.setattr("pipeline.sources.discovery.READER_VERSION", 0)  # or the unchanged file would not be read
        earlier.setattr(OpenAiBatchTask, "is_asked_anew", lambda *_: False)
        earlier.setattr("pipeline.prompts.openai_batch.template_effort", lambda _, effort: effort)
        assert answered(scripted, **bodies)["low"].message.content == "max"
    summary = scripted.run()
    assert (summary.table()["generated_text"].to_pylist(), summary.rows_computed) == (["high", "max"], 1)
    assert caplog.text.count("no reasoning effort 'low'") == 1


def test_an_output_of_format_1_keeps_its_columns(scripted):
    scripted.overrides += ["prompt={tools_column: false, reasoning: false}"]
    answered(scripted, plain={"messages": saying("Hi")})
    record = json.loads((scripted.out / "_job.json").read_text())
    del record["job"]["prompt"]["tools_column"], record["job"]["prompt"]["reasoning"], scripted.overrides[-1]
    (scripted.out / "_job.json").write_text(json.dumps(record))

    found = answered(scripted, plain={"messages": saying("Hi")}, added={"messages": HELLO, "tools": [WEATHER]})
    assert found["plain"].message.content == "Hi"
    assert "name another output.path" in found["added"][1].message
    assert list(scripted.listed()[0])[-3:] == ["error", "error_kind", "logprobs"]


def test_the_output_file_does_not_depend_on_which_columns_are_written(scripted):
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    expected = answered(scripted, a=body)
    scripted.overrides.append("output.columns=[url, generated_text]")
    assert answered(scripted, a=body) == expected


def test_a_line_that_format_2_stored_as_cut_off_in_its_reasoning_is_still_an_answer():
    stored = "the answer was cut off before the thought was closed; raise decoding.max_new_tokens"
    assert openai_output._finish_reason({"error": stored}) == "length"
