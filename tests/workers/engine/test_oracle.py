"""No engine setting changes the tokens of an uncached forward."""

import pytest
from transformers import AutoTokenizer

from tests.support.cached_engines import cached_engine
from tests.support.engines import (
    BLOCK_BYTES,
    count_fed_tokens,
    generate,
    make_engine,
    mixed_prompts,
    outcomes,
    random_tokens,
    requests_for,
)
from tests.support.families import ATTENTION
from tests.support.models import downloaded
from tests.support.oracle import greedy
from tests.support.running import related_rows
from workers.protocol.requests import RowError

PROMPTS = mixed_prompts()


def expected(path, new_tokens=20):
    return [greedy(path, prompt, new_tokens) for prompt in PROMPTS]


@pytest.mark.parametrize("chunk_tokens", [1, 7, 16, 1000])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_every_chunk_size_gives_the_same_tokens(zoo, family, chunk_tokens):
    engine = make_engine(zoo.path(family), chunk_tokens=chunk_tokens)
    passes = count_fed_tokens(engine.runner)
    assert generate(engine, PROMPTS, max_new_tokens=20) == expected(zoo.path(family))
    assert max(passes) <= chunk_tokens


@pytest.mark.parametrize(("prefix_sharing", "in_flight"), [(True, 1), (False, 1), (True, 2)])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.slow
def test_preemption_and_speculation_together(zoo, family, prefix_sharing, in_flight):
    path = zoo.path(family)
    layout = cached_engine(path).runner.layout
    engine = cached_engine(
        path,
        zoo.path(family, blur=0.01),
        chunk_tokens=40,
        cache_bytes=2 * layout.pages_for(128, 0, 40) * layout.page_bytes,
        prefix_sharing=prefix_sharing,
        in_flight=in_flight,
    )
    assert generate(engine, PROMPTS, max_new_tokens=40) == expected(path, 40)
    assert engine.counters.preemptions > 0
    assert 0 < engine.counters.draft_tokens_accepted < engine.counters.draft_tokens


@pytest.mark.parametrize(("chunk_tokens", "in_flight"), [(1, 1), (24, 1), (24, 3), (1000, 1), (1000, 3)])
def test_rows_admitted_together_compute_their_common_prefix_once(zoo, chunk_tokens, in_flight):
    prompts = [[*random_tokens(41), 3 + row, *random_tokens(9, row)] for row in range(8)]
    engine = cached_engine(zoo.path(), chunk_tokens=chunk_tokens, in_flight=in_flight)
    assert generate(engine, prompts, max_new_tokens=4) == [greedy(zoo.path(), prompt, 4) for prompt in prompts]
    assert engine.counters.prompt_tokens_computed == 41 + 8 * 10


def test_without_prefix_sharing_every_prompt_token_is_computed(zoo):
    engine = cached_engine(zoo.path(), prefix_sharing=False)
    assert generate(engine, PROMPTS, max_new_tokens=20) == expected(zoo.path())
    assert engine.counters.prompt_tokens_computed == sum(map(len, PROMPTS))


def test_a_warm_cache_gives_the_same_tokens(zoo):
    engine = cached_engine(zoo.path(), max_sequences=3)
    assert generate(engine, PROMPTS, max_new_tokens=20) == expected(zoo.path())
    computed_when_cold = engine.counters.prompt_tokens_computed
    assert generate(engine, PROMPTS, max_new_tokens=20) == expected(zoo.path())
    # Every prompt's blocks were filled by its answer, so only the token whose logits are needed runs again.
    assert engine.counters.prompt_tokens_computed - computed_when_cold == len(PROMPTS)


@pytest.mark.parametrize("in_flight", [1, 2])
def test_a_row_too_long_for_the_cache_fails_alone(zoo, in_flight):
    prompts = [random_tokens(length, length) for length in (49, 45, 38, 5)]
    engine = cached_engine(zoo.path(), cache_bytes=3 * BLOCK_BYTES, in_flight=in_flight)
    at_once, midway, *others = outcomes(engine, requests_for(prompts, max_new_tokens=11))
    for error in (at_once, midway):
        assert isinstance(error, RowError)
        assert "raise engine.cache_memory" in error.message
    assert [samples[0].tokens for samples in others] == [greedy(zoo.path(), prompt, 11) for prompt in prompts[2:]]


def test_a_learned_position_table_ends_the_answer(zoo):
    path, prompt = zoo.path("gpt2"), random_tokens(250)
    ((sample,),) = outcomes(cached_engine(path, path), requests_for([prompt], max_new_tokens=50))
    assert (sample.tokens, sample.finish_reason) == (greedy(path, prompt, 6), "length")


@pytest.mark.gpu
@pytest.mark.parametrize("family", ATTENTION)
def test_a_gpu_gives_the_same_tokens(zoo, family):
    path = zoo.path(family)
    engine = make_engine(path, zoo.path(family, blur=0.01), device="cuda", dtype="float32", chunk_tokens=40)
    assert generate(engine, PROMPTS, max_new_tokens=20) == expected(path)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_models(name):
    stem = "The harbour master keeps a list of every boat that comes in before dusk, and beside each name she writes "
    texts = [stem + "the weight of", stem + "a short note about the weather", "Seven times eight is"]
    prompts = AutoTokenizer.from_pretrained(downloaded(name))(texts)["input_ids"]
    engine = make_engine(name, chunk_tokens=19, cache_bytes=64 << 20)
    assert generate(engine, prompts, max_new_tokens=10) == [greedy(name, prompt, 10) for prompt in prompts]


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_chunked_attention_is_right_where_rows_share_keys_of_an_earlier_chunk(zoo, kernels):
    path, prompts = zoo.path("llama4_text", attention_chunk_size=202), related_rows()
    found = generate(make_engine(path, kernels=kernels), prompts, max_new_tokens=4)
    assert found == [greedy(path, prompt, 4) for prompt in prompts]
