"""The host stays out of the device's way: it waits seldom, works ahead, and does little for each row."""

import functools
from dataclasses import replace

import pytest

from tests.support.counting import count_python_calls
from tests.support.engines import (
    BLOCK_BYTES,
    answers,
    generate,
    make_engine,
    mixed_prompts,
    outcomes,
    random_tokens,
)
from tests.support.oracle import greedy
from tests.support.simulated_gpu import simulated_gpu
from workers.protocol.requests import Choices, Decoding, Grammar, OutputFormat, Request, RowError

ENDS = OutputFormat(frozenset([1]))
UNLIKE_ROWS = [
    Decoding(20),
    Decoding(20, temperature=1, top_k=5, logprobs=True),
    Decoding(20, repetition_penalty=1.2, presence_penalty=0.3, temperature=1, n=2),
    Decoding(20, temperature=1, stop=("a", "bc"), no_repeat_ngram_size=2),
    Decoding(20, temperature=1, format=ENDS, grammar=Grammar("regex", "ab[a-z]{6}[0-9]+")),
    Decoding(9, num_beams=3, n=2),
]


def unlike_requests(decodings=UNLIKE_ROWS):
    prompts = mixed_prompts()
    requests = [Request(row, prompts[row], decoding, b"%d" % row) for row, decoding in enumerate(decodings)]
    choices = Choices(((5, 6, 7), (5, 6, 8, 9), (6,), (7, 7, 7)))
    return [*requests, Request(len(requests), prompts[0], Decoding(), choices=choices)]


def make_gpu_engine(path, assistant=None, **settings):
    """On a simulated GPU a download never arrives until it is waited for."""
    return make_engine(path, assistant, device="cuda:0", dtype="float32", kernels="torch", **settings)


@functools.cache
def outcomes_without_overlap(path):
    return outcomes(make_engine(path), unlike_requests())


@pytest.mark.parametrize(
    ("in_flight", "settings"),
    [(5, {}), (2, {"chunk_tokens": 9}), (2, {"cache_bytes": 24 * BLOCK_BYTES}), (5, {"cache_bytes": 24 * BLOCK_BYTES})],
)
@pytest.mark.parametrize("drafts", ["none", "looked up", "assistant"])
def test_every_way_of_decoding_gives_the_same_with_steps_in_flight(zoo, in_flight, settings, drafts):
    speculation = {"none": {}, "looked up": {"speculation": "always"}, "assistant": {"assistant": zoo.path(blur=0.01)}}
    engine = make_engine(zoo.path(), in_flight=in_flight, **settings, **speculation[drafts])
    assert outcomes(engine, unlike_requests()) == outcomes_without_overlap(zoo.path())


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(("in_flight", "settings"), [(2, {"chunk_tokens": 9}), (5, {"cache_bytes": 24 * BLOCK_BYTES})])
def test_drafts_that_arrive_late_change_no_answer(zoo, in_flight, settings):
    path, assistant, requests = zoo.path(), zoo.path(blur=0.01), unlike_requests()[:-1]
    with simulated_gpu():
        found = answers(make_gpu_engine(path, assistant, in_flight=in_flight, **settings), requests)
    assert found == answers(make_engine(path), requests)


@pytest.mark.simulated_gpu
def test_the_next_step_is_launched_before_the_last_is_waited_for(zoo):
    path = zoo.path()
    with simulated_gpu() as gpu:
        engine = make_gpu_engine(path, in_flight=2, max_sequences=2)
        gpu.forget()
        generate(engine, [random_tokens(5, seed) for seed in range(4)], max_new_tokens=3)
    assert gpu.events == ["record", *["record", "wait"] * 5, "wait"]


def test_a_row_that_fails_while_its_other_samples_are_in_flight_fails_alone(zoo):
    engine = make_engine(zoo.path(), in_flight=3, max_sequences=2)
    # Each sample runs out of tokens at its fifth.
    few_tokens = OutputFormat(suppressed=tuple(range(4, 1000)))
    doomed = Request(0, [9], Decoding(9, temperature=1, n=5, no_repeat_ngram_size=1, format=few_tokens))
    failed, (sample,) = outcomes(engine, [doomed, Request(1, [9], Decoding(9))])
    assert isinstance(failed, RowError)
    assert sample.tokens == greedy(zoo.path(), [9], 9)


@pytest.mark.simulated_gpu
def test_an_assistant_waits_only_when_its_whole_draft_is_launched(zoo):
    path = zoo.path()
    with simulated_gpu() as gpu:
        engine = make_gpu_engine(path, path, draft_tokens=4)
        gpu.forget()
        found = generate(engine, [[9]], max_new_tokens=11)
    assert found == [greedy(path, [9], 11)]
    draft, target = ["record"] * 4 + ["wait"] * 4, ["record", "wait"]
    assert gpu.events == target + (draft + target) * 2
    assert engine.counters.draft_tokens_accepted == 8


@pytest.mark.simulated_gpu
def test_nothing_but_a_download_waits_for_the_device(zoo):
    path, assistant = zoo.path(), zoo.path(blur=0.01)
    with simulated_gpu(runs_kernels=False) as gpu:
        engine = make_engine(path, assistant, device="cuda:0", kernels="no-graphs")
        gpu.forget()
        outcomes(engine, unlike_requests([replace(row, max_new_tokens=5) for row in UNLIKE_ROWS]))
    assert (gpu.waits, "sample" in gpu.kernels) == ([], True)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5_text"])
def test_a_decoding_row_costs_no_python_within_a_block(zoo, family):
    def calls(num_rows):
        engine = make_engine(zoo.path(family), speculation="never")
        decoding = Decoding(temperature=1, top_p=0.9, repetition_penalty=1.1, format=OutputFormat(frozenset([999])))
        for row in range(num_rows):
            engine.add(Request(row, random_tokens(3, row), replace(decoding, seed=row, top_k=50 + row)))
        for _ in range(3):
            engine.advance()
        return count_python_calls(engine.advance)

    assert calls(40) == calls(4)
