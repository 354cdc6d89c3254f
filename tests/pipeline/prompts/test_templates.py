"""A job's templates run in Jinja's sandbox."""

from datetime import datetime

import pytest

from pipeline.errors import BadRowError, JobError
from pipeline.prompts.chat.format import ChatFormat
from pipeline.prompts.template import RowTemplate
from pipeline.spec.prompt import PromptSpec
from tests.support.models import byte_tokenizer

ROW = {"text": "a b\nc", "items": ["x", "y"], "number": 10**10}


def render(source):
    return RowTemplate("prompt.template", source, list(ROW)).render(ROW)


@pytest.mark.parametrize("source", ["{{ text.__class__ }}", "{{ items.append(1) }}", "{{ range(number) }}"])
def test_the_sandbox_refuses_internals_changes_and_huge_ranges(source):
    with pytest.raises(BadRowError, match=r"unsafe|too big"):
        render(source)


@pytest.mark.parametrize(
    "source", ["{{ " + "(" * 999 + "1" + ")" * 999 + " }}", "{% for a in b %}" * 30 + "{% endfor %}" * 30]
)
def test_deep_nesting_is_refused(source):
    with pytest.raises(JobError, match="nested too deeply"):
        render(source)


def test_a_chat_template_file_renders_as_in_transformers(tmp_path):
    source = """{% set state = namespace(text='') %}
    {% for message in messages[::-1] %}
        {% if loop.index > 2 %}{% break %}{% endif %}
        {% set state.text = state.text + message.role + ':' + message.content.replace('é', 'ee') %}
        {% generation %}{{ message | tojson(indent=2, sort_keys=true) }}{% endgeneration %}
    {% endfor %}
    {{ state.text }}{{ dict(a='<é>') | tojson }}{{ eos_token if add_generation_prompt }}
    """
    (path := tmp_path / "chat.jinja").write_text(source, "utf-8")
    tokenizer = byte_tokenizer()
    messages = [{"role": role, "content": "café"} for role in ("user", "assistant", "user")]
    expected = tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False, add_generation_prompt=True)
    spec = PromptSpec(chat_template=path)
    assert ChatFormat(spec, tokenizer, datetime.now()).template.render(messages) == expected


@pytest.mark.parametrize("source", ["{text}", "{{ number }}: {text}", "{% if number %}'{text}'{% endif %}"])
def test_a_column_in_single_braces_is_refused(source):
    with pytest.raises(JobError, match=r"write \{\{ text \}\}, with two braces"):
        render(source)


def test_braces_that_are_meant_stay():
    assert render(r"{{ '{text}' }} \boxed{text} {other} {{items[0]}}") == r"{text} \boxed{text} {other} x"
