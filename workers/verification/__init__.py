"""`shardgen verify`: runs some rows on the engine, then through plain transformers."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from workers.checkpoints.config import tower_modules
from workers.checkpoints.images import load_processor
from workers.checks.quantization import Text, measure_loss
from workers.engine.build import build_engine
from workers.engine.engine import Engine
from workers.engine.hardware import Hardware
from workers.loading import load_runner
from workers.models.weights.load import with_fastest_matmul
from workers.protocol.engine import DtypeName, EngineSettings, SetupError, Verification
from workers.protocol.requests import Answer, Choices, Request, RowError, Scores
from workers.verification.reference import load_reference
from workers.verification.replay import Replay
from workers.verification.vectors import verify_vectors


def verify(settings: EngineSettings, hardware: Hardware, requests: list[Request]) -> Verification:
    """What is quantized is meant to differ, so the replay checks an exact engine, and the loss is measured apart."""
    if settings.model.head:
        return verify_vectors(settings, hardware, requests)
    weights = with_fastest_matmul(settings.model, hardware.weight_config(settings.dtype))
    weights = replace(weights, with_tower=settings.with_images)
    exact = replace(settings, cache_dtype="auto")
    if weights.quantization:
        exact = replace(exact, dtype=cast(DtypeName, replace(weights, quantization=None).name))
    if weights.quantization and hardware.is_own_memory:  # leaves room for the second copy of the weights
        exact = replace(exact, cache_bytes=settings.cache_bytes or hardware.free_bytes() // 10)
    engine, info = build_engine(exact, hardware)
    windows = [window for request in requests for window in _windows_to_compare(request)]
    answered, errors = _answer(engine, windows)
    loss = None
    if (settings.cache_bits or weights.quantization) and answered:
        texts = (text for request, answer in answered for text in _texts_of(request, answer))
        lossy = engine.runner
        if weights.quantization:
            lossy = load_runner(settings.model, weights, lambda _: None, kernels=settings.kernels)
        loss = measure_loss(engine.runner, lossy, settings.cache_bits, texts)
        del lossy
    context_length, detokenize, guides = engine.runner.context_length, engine.detokenize, engine.picker.guides
    del engine  # the plain model needs its memory
    gc.collect()
    hardware.release_memory()
    model, encoder = load_reference(settings.model, hardware.weight_config(exact.dtype))
    processor = None
    if any(request.images for request, _ in answered):
        if not tower_modules(model):
            raise SetupError("peft puts this adapter only on the language model, so rows with images have no reference")
        processor = load_processor(settings.model, model.config)
    replay = Replay(model, encoder, context_length, detokenize, guides, info.dtype, processor)
    return Verification(info, [replay.compare(*pair) for pair in answered], errors, loss)


def _windows_to_compare(request: Request) -> list[Request]:
    """Each window of a recording becomes a row of its own, with log-probabilities and with no option skipped."""
    choices = request.choices and Choices(request.choices.options)
    request = replace(request, decoding=replace(request.decoding, logprobs=True), choices=choices)
    return [replace(request, encoder_inputs=(window,)) for window in request.encoder_inputs] or [request]


def _texts_of(request: Request, answer: Answer) -> list[Text]:
    """The prompt with each sample, or with the best option."""
    continuations: list[Sequence[int]]
    if isinstance(answer, Scores):
        assert request.choices
        continuations = [request.choices.options[answer.logprobs.index(max(answer.logprobs))]]
    else:
        assert isinstance(answer, list)
        continuations = [sample.tokens for sample in answer]
    prompt, encoder_input = request.prompt, next(iter(request.encoder_inputs), None)
    return [Text([*prompt, *tokens], len(prompt), encoder_input, request.images) for tokens in continuations]


def _answer(engine: Engine, requests: list[Request]) -> tuple[list[tuple[Request, Answer]], list[str]]:
    for number, request in enumerate(requests):
        engine.add(replace(request, row=number))
    answered, errors = [], []
    while engine.has_work:
        for result in engine.step():
            request = requests[result.row]
            if isinstance(result.outcome, RowError):
                errors.append(result.outcome.message)
            else:
                prompt = [*request.prompt, *result.detected_tokens]
                answered.append((replace(request, prompt=prompt, detected_prefix=None), result.outcome))
    return answered, errors
