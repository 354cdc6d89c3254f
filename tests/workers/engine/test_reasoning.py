"""A random model, biased towards a few characters, opens and closes its reasoning at all sorts of places."""

import re
from dataclasses import replace
from functools import partial
from itertools import chain

import pytest
import torch

from jobs.commands.verify import describe
from tests.support.cached_engines import cached_engine
from tests.support.engines import BLOCK_BYTES, outcomes, random_tokens
from tests.support.models import byte_tokenizer
from tests.support.oracle import all_logits, beam_search
from workers.engine.hardware import Hardware
from workers.protocol.engine import Checkpoint, EngineSettings
from workers.protocol.requests import Choices, Decoding, Grammar, OutputFormat, ReasoningDelimiters, Request, Thinking
from workers.verification import verify

TOKENIZER = byte_tokenizer()
END, THINKING_BUDGET = 1, 5
DELIMITERS = ReasoningDelimiters("<", "/>")


def encode(text):
    return tuple(TOKENIZER.encode(text))


BIASES = tuple((token, 12.0) for token in (END, *encode("</>ab ")))
DECODING = Decoding(20, logprobs=True, format=OutputFormat(frozenset({END})), logit_bias=BIASES)
LIMITED = Thinking(DELIMITERS, True, THINKING_BUDGET, encode("./> "))
STEERED = replace(LIMITED, answer_lead=encode(" "))
OPTIONS = (encode("yes"), encode("yet"), encode("no"))


def requests_with(thinking, choices=None, count=12, **keys):
    decoding = replace(DECODING, **keys)
    return [
        Request(0, random_tokens(9 + seed, seed), decoding, b"%d" % seed, thinking=thinking, choices=choices)
        for seed in range(count)
    ]


def numbered(requests):
    return [replace(request, row=row) for row, request in enumerate(requests)]


def biased(path, tokens):
    logits = all_logits(path, tokens)[-1].clone()
    for token, bias in BIASES:
        logits[token] += bias
    return logits


def plain_reasoning(path, prompt):
    """Greedy, through to the answer's first token."""
    tokens = []
    while len(tokens) < THINKING_BUDGET:
        logits = biased(path, [*prompt, *tokens])
        logits[END] = -torch.inf
        tokens.append(int(logits.argmax()))
        if TOKENIZER.decode(tokens).endswith("/>"):
            return [*tokens, *encode(" ")]
    return [*tokens, *encode("./> ")]


def logprobs_of(path, prompt, tokens):
    return all_logits(path, [*prompt, *tokens])[len(prompt) - 1 : -1].log_softmax(-1)


@pytest.fixture(scope="module")
def engine(zoo):
    return cached_engine(zoo.path())


def test_a_grammar_starts_after_the_reasoning(zoo, engine):
    requests = numbered(requests_with(STEERED, count=30, grammar=Grammar("regex", "[0-9]{3}"), top_logprobs=3))
    lengths = set()
    for request, (sample,) in zip(requests, outcomes(engine, requests), strict=True):
        reasoning = plain_reasoning(zoo.path(), request.prompt)
        assert sample.tokens[: sample.answer_start] == reasoning
        assert sample.reasoning == (TOKENIZER.decode(reasoning).partition("/>")[0].strip() or None)
        assert re.fullmatch("[0-9]{3}", sample.text)
        expected = logprobs_of(zoo.path(), request.prompt, sample.tokens)
        assert sample.logprobs == pytest.approx(expected[range(len(expected)), sample.tokens].tolist(), abs=1e-3)
        for top, values, tokens in zip(sample.top_logprobs, *expected.topk(3), strict=True):
            assert dict(top) == pytest.approx(dict(zip(tokens.tolist(), values.tolist(), strict=True)), abs=1e-3)
        lengths.add(len(reasoning))
    assert len(lengths) > 1, "the model must close its reasoning itself in some rows"


def test_choices_are_scored_after_the_reasoning(zoo, engine):
    requests = numbered(requests_with(STEERED, Choices(OPTIONS)))
    for request, scores in zip(requests, outcomes(engine, requests), strict=True):
        reasoning = plain_reasoning(zoo.path(), request.prompt)
        assert scores.reasoning_sample.tokens == reasoning
        prompt = [*request.prompt, *reasoning]
        expected = [logprobs_of(zoo.path(), prompt, option)[range(len(option)), option].sum() for option in OPTIONS]
        assert scores.logprobs == pytest.approx(list(map(float, expected)), abs=1e-3)


def test_unlimited_reasoning_changes_no_token_and_hides_stops(engine):
    keys = {"temperature": 2.0, "n": 8, "logit_bias": BIASES[1:]}
    plain = outcomes(engine, numbered(requests_with(None, **keys)))
    split = outcomes(engine, numbered(requests_with(Thinking(DELIMITERS, False), stop=("b",), **keys)))
    kinds = set()
    for whole, sample in zip(chain(*plain), chain(*split), strict=True):
        assert sample.tokens == whole.tokens[: len(sample.tokens)]
        reasoning, answer = re.fullmatch(r"((?: *<.*?(?:/>|$))*)(.*)", whole.text, re.DOTALL).groups()
        if reasoning and not answer.strip():
            assert (sample.answer_start, sample.finish_reason) == (None, "length")
        else:
            assert sample.text == (answer.lstrip() if reasoning else answer).partition("b")[0]
        kinds.add((bool(reasoning), sample.answer_start is None))
    assert len(kinds) == 3


def test_beams_are_split_too(zoo, engine):
    requests = numbered(
        requests_with(Thinking(ReasoningDelimiters("<", "/"), True), count=4, num_beams=3, max_new_tokens=8)
    )
    biases = [[[token], bias] for token, bias in BIASES]
    for request, (sample,) in zip(requests, outcomes(engine, requests), strict=True):
        options = {"num_beams": 3, "max_new_tokens": 8, "sequence_bias": biases}
        assert [sample.tokens] == beam_search(zoo.path(), request.prompt, end_tokens=[END], **options)
        reasoning = TOKENIZER.decode(sample.tokens, skip_special_tokens=True).partition("/")[0]
        assert (sample.reasoning or "").startswith(reasoning.strip())


def mixed_requests():
    sampled = {"count": 5, "temperature": 2.0}
    return numbered(
        requests_with(STEERED, n=2, grammar=Grammar("regex", "[ab]{4}"), top_logprobs=2, **sampled)
        + requests_with(STEERED, Choices(OPTIONS), **sampled)
        + requests_with(STEERED, Choices(OPTIONS, is_greedy=True), count=2)
        + requests_with(replace(LIMITED, is_open=False), n=3, stop=("b",), **sampled)
        + requests_with(replace(LIMITED, max_tokens=0), n=2, **sampled)
        + requests_with(None, **sampled)
    )


def gist(outcome, scores=list):
    if isinstance(outcome, list):
        return [(sample.tokens, sample.text, sample.reasoning, len(sample.top_logprobs or ())) for sample in outcome]
    return outcome.reasoning_sample.tokens, scores(outcome.logprobs)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"assistant": 0.005, "in_flight": 2}),
        ("llama", {"speculation": "always", "chunk_tokens": 7}),
        ("llama", {"assistant": 0.005, "cache_bytes": 24 * BLOCK_BYTES}),
        ("qwen3_next", {"assistant": 0.005}),
    ],
)
def test_speed_changes_neither_reasoning_nor_answer(zoo, family, settings):
    if "assistant" in settings:
        settings = settings | {"assistant": zoo.path(family, blur=settings["assistant"])}
    engine = cached_engine(zoo.path(family), **settings)
    expected = outcomes(cached_engine(zoo.path(family)), mixed_requests())
    assert list(map(gist, outcomes(engine, mixed_requests()))) == [
        gist(outcome, partial(pytest.approx, abs=1e-3)) for outcome in expected
    ]
    assert engine.counters.draft_tokens_accepted
    assert engine.counters.preemptions or "cache_bytes" not in settings


def test_verify_agrees_with_forced_closings_and_biases(zoo):
    beams = requests_with(
        Thinking(ReasoningDelimiters("<", "/"), True), count=2, num_beams=2, max_new_tokens=8, stop=("a",)
    )
    settings = EngineSettings(Checkpoint(zoo.path()), Checkpoint(zoo.path()), cache_bytes=4 << 20)
    verification = verify(settings, Hardware(torch.device("cpu")), numbered(mixed_requests() + beams))
    text, agrees = describe(verification, None)
    assert agrees
    assert "(100.00%)" in text
