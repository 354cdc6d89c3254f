from dataclasses import replace

import pytest

from tests.support.cached_engines import cached_engine
from tests.support.engines import (
    all_missed,
    answers,
    count_fed_tokens,
    family_requests,
    generate,
    make_engine,
    random_tokens,
    requests_for,
)
from tests.support.oracle import greedy
from workers.protocol.requests import Grammar, OutputFormat
from workers.speculation.policy import MeasuredPolicy, StepCost


@pytest.mark.parametrize(("family", "temperature"), [("llama", 0), ("mistral", 0.3), ("qwen3_next", 0), ("t5", 0.3)])
def test_looked_up_drafts_change_no_token(zoo, family, temperature):
    requests = family_requests(family, max_new_tokens=16, temperature=temperature)
    expected, engine = (
        answers(cached_engine(zoo.path(family)), requests),
        cached_engine(zoo.path(family), speculation="always"),
    )
    assert [answers(engine, requests) for _ in range(2)] == [expected] * 2
    assert engine.counters.draft_tokens_accepted > 0


@pytest.mark.parametrize("family", ["bloom", "mamba2", "whisper", "bart"])
def test_auto_times_any_kind_of_model_and_changes_no_token(zoo, family):
    requests = family_requests(family, max_new_tokens=12)
    assert answers(cached_engine(zoo.path(family), speculation="auto"), requests) == answers(
        cached_engine(zoo.path(family)), requests
    )


def test_an_earlier_rows_answer_is_drafted_for_a_later_one(zoo):
    engine, prompt = make_engine(zoo.path(), speculation="always", draft_tokens=7), random_tokens(20)
    generate(engine, [prompt], max_new_tokens=34)
    passes = count_fed_tokens(engine.runner)
    assert generate(engine, [prompt], max_new_tokens=34) == [greedy(zoo.path(), prompt, 34)]
    assert len(passes) <= 8


def test_a_draft_that_breaks_the_grammar_does_no_harm(zoo):
    ends = OutputFormat(frozenset([1]))
    (request,) = requests_for(
        [random_tokens(9)], temperature=1, format=ends, grammar=Grammar("regex", "abc[a-z]ab[0-9]{5}")
    )
    requests, engine = [replace(request, row=row) for row in range(2)], cached_engine(zoo.path(), speculation="always")
    assert answers(engine, requests) == answers(cached_engine(zoo.path()), requests)
    assert engine.counters.draft_tokens > engine.counters.draft_tokens_accepted


def test_auto_looks_up_only_while_extra_tokens_are_cheap_and_come_true():
    policy = MeasuredPolicy(StepCost((1, 8, 32), (1, 1.1, 4)), None)
    alone = policy.lookup_lengths(1, 0)
    assert alone[8] > alone[2] > 0
    assert policy.lookup_lengths(64, 0) == {}
    policy.observe(all_missed(2, 200))
    assert list(policy.lookup_lengths(1, 0)) == [8, 4]
