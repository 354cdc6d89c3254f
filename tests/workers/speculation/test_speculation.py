import pytest

from tests.support.cached_engines import cached_engine
from tests.support.engines import (
    all_missed,
    count_fed_tokens,
    generate,
    make_engine,
    mixed_prompts,
    outcomes,
    random_tokens,
    requests_for,
)
from tests.support.models import VOCABULARY
from tests.support.oracle import greedy
from workers.protocol.requests import OutputFormat
from workers.speculation.policy import ASSISTANT, Drafting, FixedPolicy, MeasuredPolicy, Outlook, StepCost


@pytest.mark.parametrize("draft_tokens", [1, 3, 9])
@pytest.mark.parametrize("chunk_tokens", [2, 13, 1000])
def test_each_row_accepts_its_own_number_of_tokens(zoo, draft_tokens, chunk_tokens):
    engine = make_engine(zoo.path(), zoo.path(blur=0.01), draft_tokens=draft_tokens, chunk_tokens=chunk_tokens)
    passes = count_fed_tokens(engine.speculator.assistant.runner)
    prompts = mixed_prompts()
    assert generate(engine, prompts, max_new_tokens=20) == [greedy(zoo.path(), prompt, 20) for prompt in prompts]
    assert 0 < engine.counters.draft_tokens_accepted < engine.counters.draft_tokens
    assert max(passes) <= chunk_tokens


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("prefix_sharing", [True, False])
def test_a_model_drafts_perfectly_for_itself_and_no_token_is_fed_twice(zoo, temperature, prefix_sharing):
    engine = make_engine(zoo.path(), zoo.path(), draft_tokens=4, prefix_sharing=prefix_sharing)
    target, assistant = count_fed_tokens(engine.runner), count_fed_tokens(engine.speculator.assistant.runner)
    prompts = [random_tokens(32) + [3 + row] * 7 for row in range(3)]
    generate(engine, prompts, max_new_tokens=21, temperature=temperature, n=2)
    assert engine.counters.draft_tokens == engine.counters.draft_tokens_accepted == 6 * 16
    prompt_tokens = 32 + 3 * 7 if prefix_sharing else 3 * 39
    assert sum(target) == prompt_tokens + 6 * 20
    assert sum(assistant) == prompt_tokens + 6 * 19
    assert len(target) <= 6  # the whole batch is verified at once


def test_after_a_rejection_only_the_rejected_tokens_are_lost(zoo):
    engine = make_engine(zoo.path(), zoo.path(blur=0.02))
    assistant = count_fed_tokens(engine.speculator.assistant.runner)
    generate(engine, [random_tokens(100)], max_new_tokens=40)
    rejected = engine.counters.draft_tokens - engine.counters.draft_tokens_accepted
    assert rejected > 0
    assert sum(assistant) <= 100 + 40 + rejected


@pytest.mark.parametrize("vocab_size", [VOCABULARY - 12, VOCABULARY + 40])
def test_vocabularies_may_be_padded_differently(zoo, vocab_size):
    prompts, settings = mixed_prompts(), {"max_new_tokens": 30, "temperature": 1.5}
    engine = cached_engine(zoo.path(), zoo.path(vocab_size=vocab_size))
    assert generate(engine, prompts, **settings) == generate(cached_engine(zoo.path()), prompts, **settings)
    assert engine.counters.draft_tokens > 0


def test_drafts_stop_at_the_assistants_context(zoo):
    engine = cached_engine(zoo.path(), zoo.path("gpt2", max_position_embeddings=48))
    assert generate(engine, [random_tokens(40)], max_new_tokens=20) == [greedy(zoo.path(), random_tokens(40), 20)]
    assert engine.counters.draft_tokens > 0


@pytest.mark.parametrize("max_new_tokens", [3, 4, 20])
def test_nothing_follows_a_stop_inside_an_accepted_draft(zoo, max_new_tokens):
    prompt = random_tokens(9)
    answer = greedy(zoo.path(), prompt, 3)
    ends = OutputFormat(end_tokens=frozenset({answer[-1]}))
    requests = requests_for([prompt], max_new_tokens=max_new_tokens, logprobs=True, format=ends)
    ((sample,),) = outcomes(cached_engine(zoo.path(), zoo.path()), requests)
    assert (sample.tokens, sample.finish_reason, len(sample.logprobs)) == (answer, "stop", 3)


def test_auto_gives_the_same_tokens(zoo, monkeypatch):
    # In place of the clock: a model that is bound by memory, and an assistant a hundredth of its size.
    costs = iter([StepCost((1, 96), (1, 1.1)), StepCost((1, 96), (0.01, 0.011))])
    monkeypatch.setattr(StepCost, "measure", lambda runner: next(costs))
    engine, prompts = make_engine(zoo.path(), zoo.path(blur=0.01), speculation="auto"), mixed_prompts()
    assistant_passes = count_fed_tokens(engine.speculator.assistant.runner)
    assert generate(engine, prompts, max_new_tokens=20) == [greedy(zoo.path(), prompt, 20) for prompt in prompts]
    assert engine.counters.draft_tokens_accepted > 0
    assert assistant_passes


@pytest.mark.parametrize(("temperature", "drafted"), [(0, 10), (1, 16)])
def test_a_greedy_draft_ends_where_the_assistant_is_unsure(zoo, monkeypatch, temperature, drafted):
    monkeypatch.setattr(FixedPolicy, "drafting", lambda *_: Drafting(4, min_confidence=1))
    engine = make_engine(zoo.path(), zoo.path())
    generate(engine, [random_tokens(9)], max_new_tokens=21, temperature=temperature)
    assert engine.counters.draft_tokens == engine.counters.draft_tokens_accepted == drafted


def test_auto_drafts_only_when_it_pays():
    # Bound by memory up to 8 tokens, by arithmetic beyond; the assistant is ten times cheaper.
    policy = MeasuredPolicy(StepCost((1, 8, 32), (1, 1.1, 4)), StepCost((1, 8, 32), (0.1, 0.11, 0.4)))
    alone = Outlook(rows=1, longest_draft=100, tokens_behind=0, steps_left=50)
    assert policy.drafting(alone).length > 1
    assert 0.1 < policy.drafting(alone).min_confidence < 0.5
    assert policy.drafting(Outlook(rows=64, longest_draft=100, tokens_behind=0, steps_left=50)).length == 0
    assert policy.drafting(Outlook(rows=1, longest_draft=100, tokens_behind=5000, steps_left=3)).length == 0
    policy.observe(all_missed(ASSISTANT, 200))
    assert policy.drafting(alone).length == 0
    for _ in range(500):
        policy.observe(all_missed(ASSISTANT, 0))
    assert policy.drafting(alone).length > 0
