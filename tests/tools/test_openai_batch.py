"""Batch files as people write them. The `openai` package's types judge the output file."""

import json
import math

import pytest
from openai.types import Completion, ErrorObject
from openai.types.chat import ChatCompletion

from tests.tools.support import CALL, CLOCK, PARSED, WEATHER, saying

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


def test_a_lines_own_choice_format_and_thought(project, caplog):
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


def test_an_output_of_the_first_release_keeps_its_columns(scripted):
    scripted.overrides += ["prompt={tools_column: false, reasoning: false}"]
    answered(scripted, plain={"messages": saying("Hi")})
    record = json.loads((scripted.out / "_job.json").read_text())
    del record["job"]["prompt"]["tools_column"], record["job"]["prompt"]["reasoning"], scripted.overrides[-1]
    (scripted.out / "_job.json").write_text(json.dumps(record))

    found = answered(scripted, plain={"messages": saying("Hi")}, added={"messages": HELLO, "tools": [WEATHER]})
    assert found["plain"].message.content == "Hi"
    assert "name another output.path" in found["added"][1].message
    assert list(scripted.listed()[0])[-3:] == ["error", "error_kind", "logprobs"]
