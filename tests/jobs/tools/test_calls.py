"""Jobs with tools."""

import json

import jsonschema
import pytest

from pipeline.errors import JobError
from tests.jobs.tools.support import CALL, CLOCK, PARSED, WEATHER, saying, tool
from tests.support.projects import rows
from tests.support.prompts import real_template

TOOLS = "prompt=" + json.dumps({"tools": [WEATHER, CLOCK]})


def answers(project, texts, *overrides, tools=(WEATHER,)):
    project.write("a.jsonl", [{"messages": saying(text), "tools": json.dumps(tools)} for text in texts])
    return project.fresh(*overrides)


def use_template(project, name):
    if name == "gptoss":
        markers = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"]
        project.tokenizer.add_tokens(markers, special_tokens=True)
    project.tokenizer.chat_template = real_template(name)
    project.tokenizer.save_pretrained(project.model)


def assert_valid(calls):
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in (WEATHER, CLOCK)}
    assert calls
    for call in calls:
        jsonschema.validate(json.loads(call["arguments"]), schemas[call["name"]])


def test_calls_are_a_typed_column_beside_the_text(scripted):
    texts = [f"I will look.\n{CALL}\n{CALL}", "No need. ", CALL.replace("2", '"two"')]
    found = answers(scripted, texts)
    assert [(row["generated_text"], row["tool_calls"], row["error"]) for row in found] == [
        ("I will look.", [PARSED, PARSED], None),
        ("No need. ", [], None),
        ("", [PARSED | {"arguments": '{"town": "Oslo", "days": "two"}'}], None),
    ]
    assert answers(scripted, texts, "decoding.parallel_tool_calls=false")[0]["tool_calls"] == [PARSED]
    assert answers(scripted, texts, tools=())[0]["tool_calls"] is None


def test_calls_count_only_between_the_reasoning_and_a_stop(scripted):
    texts = [f"<think>{CALL}</think>No.", f"<think>Hm.</think>\n\n{CALL}END{CALL}", f"<think>{CALL}"]
    found = answers(scripted, texts, "decoding.stop=END")
    assert [(row["reasoning"], row["generated_text"], row["tool_calls"]) for row in found] == [
        (CALL, "No.", []),
        ("Hm.", "", [PARSED]),
        (CALL, None, None),
    ]
    begun = answers(scripted, [CALL.removeprefix("<tool_call>")], "prompt.answer_prefix=<tool_call>")
    assert begun[0]["tool_calls"] == [PARSED]


def test_gpt_oss_calls_or_answers_on_its_channels(scripted):
    use_template(scripted, "gptoss")
    reasoning = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    call = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>" + PARSED["arguments"]
    as_the_template = " to=functions.weather<|channel|>commentary json<|message|>" + PARSED["arguments"]
    found = answers(
        scripted, [reasoning + call, call, reasoning + as_the_template, f"{reasoning}<|channel|>final<|message|>No."]
    )
    assert [(row["reasoning"], row["generated_text"], row["tool_calls"]) for row in found] == [
        ("Hm.", "", [PARSED]),
        (None, "", [PARSED]),
        ("Hm.", "", [PARSED]),
        ("Hm.", "No.", []),
    ]


def test_a_bad_call_is_an_error_row_with_its_text(scripted):
    causes = {
        CALL.replace("2}", "2,}"): "malformed",
        CALL.replace("2", "NaN"): "malformed",
        CALL.replace("Oslo", "\\ud83d"): "malformed",
        '<tool_call>{"name": "weather", "arguments": [1]}</tool_call>': "not an object",
        CALL.replace("weather", "tides"): "'tides', which is not among",
        CALL.replace("2", "20"): "breaks 'maximum'",
        "x" * 150 + CALL: "cut off",
        "x" * 120 + CALL + "y" * 50: "cut off",
    }
    strict = tool("weather", WEATHER["function"]["parameters"]["properties"], strict=True)
    found = answers(scripted, causes, "decoding.max_new_tokens=200", tools=[strict])
    for row, (text, cause) in zip(found, causes.items(), strict=True):
        assert (row["tool_calls"], row["error_kind"], cause in row["error"]) == (None, "invalid_output", True)
        assert row["generated_text"][:100] == text[:100]


def test_a_checkpoints_response_template_reads_a_format_that_cannot_be_learnt(scripted, caplog):
    tokenizer, texts = scripted.tokenizer, ["Wait. @weather town=Oslo;days=2@", "@weather town=Oslo;da", "No."]
    tokenizer.chat_template = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(scripted.model)
    assert [(row["generated_text"], row["tool_calls"]) for row in answers(scripted, texts)] == [
        (t, None) for t in texts
    ]
    assert "does not show how this model writes a tool call" in caplog.text
    with pytest.raises(JobError, match="tool_choice cannot be enforced"):
        scripted.fresh("decoding.tool_choice=required")

    calls = {
        "open_pattern": r"@(?P<name>\w+) ",
        "close": "@",
        "repeats": True,
        "content": "kv-lines",
        "content_args": {"line_sep": ";", "kv_sep": "="},
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    tokenizer.response_template = {"start_anchor": "SAY", "fields": {"tool_calls": calls, "content": {"close": "</s>"}}}
    tokenizer.save_pretrained(scripted.model)
    whole, broken, plain = answers(scripted, texts)
    assert (whole["generated_text"], whole["tool_calls"], plain["tool_calls"]) == ("Wait.", [PARSED], [])
    assert "not closed" in broken["error"]


@pytest.mark.parametrize("template", ["qwen3", "qwen3_6", "gptoss"])
def test_random_weights_make_a_required_call_after_their_reasoning(project, template):
    use_template(project, template)
    project.write("a.jsonl", rows(range(3)))
    project.overrides += [TOOLS, "decoding.temperature=1", "decoding.max_new_tokens=450"]
    for row in project.fresh("decoding.tool_choice=clock", "decoding.max_thinking_tokens=5"):
        assert_valid(row["tool_calls"])
        assert ([call["name"] for call in row["tool_calls"]], row["generated_text"]) == (["clock"], "")
        assert row["reasoning"]
    found = project.fresh("decoding.tool_choice=required", "decoding.parallel_tool_calls=false")
    assert_valid([call for row in found for call in row["tool_calls"]])
    assert {len(row["tool_calls"]) for row in found} == {1}


def test_none_rules_out_a_call(project):
    project.write("a.jsonl", rows(range(1)))
    opening = project.tokenizer.convert_tokens_to_ids("<tool_call>")
    project.overrides += [TOOLS, "decoding.max_thinking_tokens=0"]
    eager = [f'decoding.logit_bias={{"{opening}": 100}}', "decoding.max_new_tokens=3"]
    assert project.fresh(*eager)[0]["generated_tokens"] == [opening] * 3
    assert [row["tool_calls"] for row in project.fresh(*eager, "decoding.tool_choice=none")] == [[]]


@pytest.mark.parametrize("template", ["qwen3", "gptoss"])
def test_a_schema_leaves_room_for_a_call(project, template):
    use_template(project, template)
    project.write("a.jsonl", rows(range(12)))
    project.overrides.append(TOOLS)
    found = project.fresh(
        'decoding.json_schema={"type": "boolean"}', "decoding.temperature=9", "decoding.parallel_tool_calls=false"
    )
    assert {(row["parsed"] is None, len(row["tool_calls"])) for row in found} == {(True, 1), (False, 0)}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["decoding.tool_choice=required"], "decoding.tool_choice does not apply"),
        (["decoding.parallel_tool_calls=false"], "decoding.parallel_tool_calls does not apply"),
        ([TOOLS, "decoding.tool_choice=wether"], "did you mean 'weather'"),
        ([TOOLS, "decoding.tool_choice=required", "decoding.num_beams=2"], "num_beams"),
        ([TOOLS, "decoding.tool_choice=required", "decoding.regex=a"], "no answer"),
        ([TOOLS.replace("integer", "int"), "decoding.tool_choice=weather"], "tool 'weather': not a valid schema"),
    ],
)
def test_a_choice_that_cannot_be_kept_is_refused(project, overrides, message):
    project.write("a.jsonl", rows(range(1)))
    with pytest.raises(JobError, match=message):
        project.run(*overrides)
