"""Requests that part after one row's prompt."""

import pytest

from pipeline.cluster.dispatcher import ShardQueue
from tests.support.cached_engines import cached_engine
from tests.support.engines import answers, random_tokens
from tests.support.oracle import greedy
from workers.protocol.requests import Decoding, ImageInput, Request
from workers.protocol.wire import Shard

DECODING, NUM_QUESTIONS, QUESTION_TOKENS = Decoding(max_new_tokens=4), 3, 5


def questions_about(prompts):
    endings = [[10 + number, *random_tokens(QUESTION_TOKENS - 1, number)] for number in range(NUM_QUESTIONS)]
    pairs = [(prompt, ending) for prompt in prompts for ending in endings]
    return [
        Request(row, prompt + ending, DECODING, fork_length=len(prompt)) for row, (prompt, ending) in enumerate(pairs)
    ]


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5_text", "mamba2"])
@pytest.mark.parametrize(("chunk_tokens", "in_flight"), [(1000, 1), (18, 3)])
def test_the_prompt_is_computed_exactly_once(zoo, family, chunk_tokens, in_flight):
    path, prompts = zoo.path(family), [[length, *random_tokens(length - 1, length)] for length in (5, 32, 53)]
    engine, requests = cached_engine(path, chunk_tokens=chunk_tokens, in_flight=in_flight), questions_about(prompts)
    assert answers(engine, requests) == [greedy(path, request.prompt, 4) for request in requests]
    assert engine.counters.prompt_tokens_computed == sum(map(len, prompts)) + len(requests) * QUESTION_TOKENS


def test_a_shard_keeps_a_rows_questions_together_even_where_only_images_tell_rows_apart():
    images = [ImageInput(bytes([row]) * 16, b"", 600, 604) for row in range(8)]
    requests = [
        Request(number, [5] * 700 + [question], DECODING, images=(image,), fork_length=700)
        for number, (question, image) in enumerate((question, image) for question in range(4) for image in images)
    ]
    queue = ShardQueue()
    queue.extend(Shard.of(requests))
    assert [request.images[0] for request in queue.take(13).requests()] == [
        image for image in images[:3] for _ in range(4)
    ]
