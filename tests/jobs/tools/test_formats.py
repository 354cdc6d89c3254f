"""Call formats, against the real chat templates that trl installs."""

import json
import random
from functools import cache

import jsonschema
import numpy as np
import pytest

from jobs.tools.formats import Call
from jobs.tools.grammar import LarkWriter
from jobs.tools.learning import learn_format
from pipeline.errors import BadRowError
from tests.support.models import byte_tokenizer
from tests.support.prompts import real_template
from workers.protocol.requests import Decoding, Grammar, OutputFormat
from workers.sampling.grammar import Guides

# For each template: what ends its turn with calls, and tags that its tokenizer has as one token.
FAMILIES = {
    "qwen3": ("<|im_end|>", "<tool_call>", "</tool_call>"),
    "qwen3_coder": ("<|im_end|>",),
    "qwen3_6": ("<|im_end|>", "<tool_call>", "</tool_call>"),
    "llama3_1": ("<|eot_id|>",),
    "mistral_medium_3_5": ("</s>", "[TOOL_CALLS]", "[ARGS]"),
    "glm4moe": ("<|observation|>", "<tool_call>", "</tool_call>", "<arg_key>", "<arg_value>", "</arg_value>"),
    "gemma4": ("<|tool_response>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    "lfm2_2_5": ("<|im_end|>", "<|tool_call_start|>", "<|tool_call_end|>"),
    "olmo3_instruct": ("</s>", "<function_calls>", "</function_calls>"),
    "deepseekv4_1_flash": ("<\uff5cend\u2581of\u2581sentence\uff5c>", "\uff5cDSML\uff5c"),
    "gptoss": ("<|call|>", "<|channel|>", "<|message|>", "<|constrain|>"),
}
SIGNATURES = {
    "book": {
        "type": "object",
        "properties": {
            "note": {"type": "string", "maxLength": 30},
            "code": {"type": "string", "minLength": 2, "maxLength": 5},
            "seat": {"enum": ["aisle", "window", 7]},
            "nights": {"type": ["integer", "null"], "minimum": 1, "maximum": 9},
            "guests": {"type": "array", "items": {"$ref": "#/$defs/guest"}, "maxItems": 2},
            "paid": {"type": "boolean"},
        },
        "required": ["code", "guests"],
        "additionalProperties": False,
        "$defs": {
            "guest": {
                "type": "object",
                "properties": {"name": {"type": "string", "maxLength": 4}, "adult": {"type": "boolean"}},
                "additionalProperties": False,
            }
        },
    },
    "book_again": {"type": "object", "properties": {}, "additionalProperties": False},
}
ARGUMENTS = {
    "note": '  if a < b: say "é" {x}, [y]',
    "code": "0150",
    "seat": 7,
    "nights": 3,
    "guests": [{"name": "Bo", "adult": True}],
    "paid": False,
}


@cache
def family(name):
    """Its tokenizer, and the format that is learnt from it."""
    tokenizer = byte_tokenizer(real_template(name))
    tokenizer.add_tokens(list(FAMILIES.get(name, ())), special_tokens=True)

    def render(messages, tools):
        try:
            return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
        except Exception as error:
            raise BadRowError(str(error)) from None

    return tokenizer, learn_format(render, FAMILIES.get(name, ())[:1])


def written(name, calls, content=""):
    """The template's own text for a turn with these calls."""
    tokenizer, _ = family(name)
    listed = [{"id": "abcdefghi", "type": "function", "function": call._asdict()} for call in calls]
    turn = {"role": "assistant", "content": content, "tool_calls": listed}
    text = tokenizer.apply_chat_template([{"role": "user", "content": "QUESTION"}, turn], tokenize=False)
    return text.rpartition("QUESTION")[2].removesuffix("\n").removesuffix(FAMILIES[name][0])


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_are_read_as_the_template_writes_them(name):
    calls = [Call("book", ARGUMENTS), Call("book_again", {})][: 1 if name in ("llama3_1", "gptoss") else 2]
    text = written(name, calls)
    assert family(name)[1].read(text, SIGNATURES, None).calls == calls
    assert family(name)[1].read(text, SIGNATURES, 1).calls == calls[:1]
    assert family(name)[1].read('Just {"name": "Bo"} <b>f(x)</b>', SIGNATURES, None).calls == []


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_breaks_off_is_never_read_as_a_shorter_one(name):
    whole = Call("book", ARGUMENTS)
    text = written(name, [whole])
    for end in range(text.index("Bo") - 60, len(text)):
        try:
            calls = family(name)[1].read(text[:end], SIGNATURES, None).calls
        except ValueError:
            continue
        assert calls == [whole] or (calls == [] and "book" not in text[: end - 16]), text[:end]


@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_the_grammar_allows_is_a_valid_call(name):
    tokenizer, call_format = family(name)
    lark = LarkWriter({token.content: number for number, token in tokenizer.added_tokens_decoder.items()})
    grammar = Grammar("lark", lark.source(call_format.rule(SIGNATURES, None, lark)))
    guides, draw, seen = Guides(tokenizer, len(tokenizer)), random.Random(0), set()
    for _ in range(16):
        guide, tokens = guides.for_sequence(Decoding(grammar=grammar, format=OutputFormat(frozenset([1])))), []
        while tokens[-1:] != [1]:
            allowed = np.unpackbits(np.frombuffer(guide.allowed(tokens[:]), np.uint8), bitorder="little")
            tokens.append(int(draw.choice(np.flatnonzero(allowed))))
            assert len(tokens) < 3000, tokenizer.decode(tokens)[-300:]
        reply = call_format.read(tokenizer.decode(tokens[:-1]), SIGNATURES, None)
        assert reply.calls
        assert not reply.text.strip()
        for call in reply.calls:
            jsonschema.validate(call.arguments, SIGNATURES[call.name])
            seen |= {call.name, *call.arguments}
    assert seen >= {"book", "book_again", "code", "guests", "note"}


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"gptoss", "gemma4", "lfm2_2_5"}))
def test_the_grammar_allows_the_templates_own_call(name):
    tokenizer, call_format = family(name)
    lark = LarkWriter({token.content: number for number, token in tokenizer.added_tokens_decoder.items()})
    grammar = Grammar("lark", lark.source(call_format.rule(SIGNATURES, None, lark)))
    text = written(name, [Call("book", {key: value for key, value in ARGUMENTS.items() if key != "paid"})])
    tokens = tokenizer.encode(text[text.index(call_format.marker) :].strip())
    guide = Guides(tokenizer, len(tokenizer)).for_sequence(
        Decoding(grammar=grammar, format=OutputFormat(frozenset([1])))
    )
    for position, token in enumerate([*tokens, 1]):
        assert int.from_bytes(guide.allowed(tokens[:position]), "little") >> token & 1, tokenizer.decode(
            tokens[:position]
        )


@pytest.mark.parametrize(
    ("name", "text", "outside"),
    [
        ("qwen3", 'Sure.<tool_call>{"arguments": {"code": "a"}, "name": "book"}</tool_call> Done.', "Sure. Done."),
        ("qwen3_coder", "<tool_call><function=book><parameter=code>a</parameter></function></tool_call>", ""),
        ("llama3_1", '{"type": "function", "name": "book", "parameters": {"code": "a"}}', ""),
        ("mistral_medium_3_5", 'Sure.[TOOL_CALLS]book[CALL_ID]a1b2c3d4e[ARGS]{"code": "a"}', "Sure."),
        (
            "gptoss",
            "<|start|>assistant<|channel|>commentary<|message|>Sure.<|end|>"
            '<|start|>assistant<|channel|>commentary to=functions.book <|constrain|>json<|message|>{"code": "a"}',
            "Sure.",
        ),
    ],
)
def test_calls_as_models_vary_them(name, text, outside):
    assert family(name)[1].read(text, SIGNATURES, None) == (outside, [Call("book", {"code": "a"})])


@pytest.mark.parametrize(
    ("call", "opening"),
    [
        (
            "[TOOL_CALLS] [{% for c in m.tool_calls %}{{ c.function | tojson }}"
            "{{ '' if loop.last else ', ' }}{% endfor %}]",
            "[TOOL_CALLS] [",
        ),
        ('Write <call>\n{"name": NAME, "arguments": OBJECT}\n</call>', "<call>\n"),
        ("{% for c in m.tool_calls %}{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}", None),
        ("", None),
    ],
)
def test_other_templates_are_followed_or_known_not_to_be(call, opening):
    tokenizer = byte_tokenizer("{% for m in messages %}{{ m.content }}" + call + "</s>{% endfor %}")
    if "m.tool_calls" in call:
        tokenizer.chat_template = tokenizer.chat_template.replace(call, "{% if m.tool_calls %}" + call + "{% endif %}")
    learnt = learn_format(lambda messages, tools: tokenizer.apply_chat_template(messages, tokenize=False), ["</s>"])
    assert (learnt and learnt.opening) == opening
    if learnt:
        text = learnt.opening + json.dumps({"name": "book", "arguments": ARGUMENTS}) + learnt.closing
        assert learnt.read(text, SIGNATURES, None).calls == [Call("book", ARGUMENTS)]
