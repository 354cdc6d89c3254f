"""A template cannot take all of a machine's time or memory, and the checks change no text."""

from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import jinja2
import pytest

from pipeline.errors import BadRowError, JobError
from pipeline.prompts import budget
from pipeline.prompts.chat.template import ChatTemplate
from pipeline.prompts.few_shot import SideFiles
from pipeline.prompts.template import RowTemplate
from pipeline.spec.prompt import PromptSpec
from tests.support.models import byte_tokenizer

ROW = {"text": "a b\nc", "items": ["x", "y"], "number": 10**10}


def render(source):
    return RowTemplate("prompt.template", source, list(ROW)).render(ROW)


@pytest.mark.parametrize(
    "source",
    [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{% set r = range(99999) %}{% for i in r if r | sum < 0 %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for i in [1, 2] recursive %}{% if loop.depth < 60 %}{{ loop([1, 2]) }}{% endif %}{% endfor %}",
    ],
)
def test_a_slow_template_ends_the_job_in_any_thread(source, monkeypatch):
    monkeypatch.setattr(budget, "MAX_SECONDS", 0.01)
    with (
        ThreadPoolExecutor(1) as thread,
        pytest.raises(JobError, match=r"prompt\.template takes longer than the limit"),
    ):
        thread.submit(render, source).result()


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'x' * 10**10 }}",
        "{{ number * items }}",
        "{{ [[0] * 9999] * 9999 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 1 | round(-number) }}",
        "{{ 'x' | center(10000000000) }}",
        "{{ text | indent(width=number) }}",
        "{{ items | tojson(indent=number) }}",
        "{{ items | batch(number, 0) | list }}",
        "{{ items | slice(number) | list }}",
        "{{ items | map('center', number) | list }}",
        "{{ text.ljust(number) }}",
        "{{ (text | attr('zfill'))(number) }}",
        "{{ '%10000000000s' % text }}",
        "{{ '%*s' | format(number, text) }}",
        "{{ '{:>10000000000}'.format(text) }}",
        "{{ '{:{w}}'.format(text, w=number) }}",
        "{{ range(99999) | join('x' * 99999) }}",
        "{{ ('x' * 99999).join('y' * 99999) }}",
        "{{ ('x' * 99999) | replace('x', 'y' * 99999) }}",
        "{{ lipsum(number) }}",
        "{% set big = 'x' * 99999 %}{% for i in range(99999) %}{{ big }}{% endfor %}",
        "{% set n = namespace(s='x') %}{% for i in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% set n = namespace(s='x') %}{% for i in range(99) %}{% set n.s = [n.s, n.s] %}{% endfor %}{{ n.s }}",
        "{% set n = namespace(s=3) %}{% for i in range(99) %}{% set n.s = n.s * n.s %}{% endfor %}",
        "{% macro f(s) %}{{ f(s + s) }}{% endmacro %}{{ f(text) }}",
    ],
)
def test_what_would_be_too_large_is_never_made(source, monkeypatch):
    monkeypatch.setattr(budget, "MAX_CHARACTERS", 10**6)
    with pytest.raises(BadRowError, match="the limit of"):
        render(source)


@pytest.mark.parametrize(
    "source", ["{{ " + "(" * 999 + "1" + ")" * 999 + " }}", "{% for a in b %}" * 30 + "{% endfor %}" * 30]
)
def test_deep_nesting_is_refused(source):
    with pytest.raises(JobError, match="nested too deeply"):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        "{{ '-' * 80 }}{{ 2 ** 10 }}{{ 7 % 4 }}{{ 1.5 * 2 }}{{ '%5s|%.2f' % (text, 1) }}{{ '%d' | format(number) }}",
        "{{ '{:,} {w:>{n}}'.format(number, w='a', n=3) }}{{ text.replace('a', 'bb').center(20, '*') }}",
        "{{ text | indent(2) | replace(old='a', new='bb') | wordwrap(3) }}{{ 2.55 | round(1) }}{{ number | string }}",
        "{{ ', '.join(items) }}{{ items | map('upper') | join('+') }}{{ [{'a': 1}] | join(attribute='a') }}",
        "{% for x in items if x != 'y' %}{{ loop.length }}{{ x.zfill(3) }}{% else %}none{% endfor %}",
        "{% macro f(a, b=1) %}{{ a }}{{ caller() }}{% endmacro %}{% call f(items + [1], b=[2]) %}in{% endcall %}",
        "{% set a, b = [1, 2] %}{% with c = a ~ b %}{{ c }}{% endwith %}",
        "{% set d | upper %}{{ text }}{% endset %}{{ d }}{{ '%%%d %*.*f' % (number, 8, 2, number) }}",
        "{{ '{a}'.format_map({'a': 1}) }}{{ ('<{}>' | safe).format('&') }}{{ '%(a)s' | format(a=text) }}",
        "{% for i in range(200) %}{% for j in range(200) %}{{ i * j }}{% endfor %}{% endfor %}",
    ],
)
def test_the_text_is_jinjas(source):
    assert render(source) == jinja2.Template(source).render(ROW)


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
    assert ChatTemplate(spec, tokenizer, datetime.now(), SideFiles(spec)).render(messages) == expected


def test_each_row_has_a_budget_of_its_own(monkeypatch):
    monkeypatch.setattr(budget, "MAX_CHARACTERS", 100)
    template = RowTemplate("prompt.template", "{{ text * 15 }}", list(ROW))
    assert [template.render(ROW) for _ in range(3)] == [ROW["text"] * 15] * 3
