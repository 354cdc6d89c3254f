"""Loads a checkpoint onto the fastest path and kernels that pass the probe."""

import gc
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
from accelerate.hooks import remove_hook_from_submodules
from transformers import PreTrainedModel

from workers.checkpoints.config import ModelPath, possible_paths, unsupported
from workers.checkpoints.images import has_processor, load_processor
from workers.checks.attention import cases_of, check_attention, check_long_context
from workers.checks.int16 import finding_sensitive_layers
from workers.checks.kernels import CheckedKernels
from workers.checks.model import EncoderProbe, ImageProbe, Probe
from workers.device import allows_fallback, has_fp8_matmul, triton_problem
from workers.kernels.compare import MismatchError, Warn, fall_back
from workers.kernels.cpu import CpuKernels
from workers.kernels.gpu import TritonKernels
from workers.kernels.gpu.graphs import CudaRecorder
from workers.kernels.interface import Kernels, KernelsUnavailableError
from workers.kernels.reference import ReferenceKernels
from workers.memory import release_cached_memory, returning_freed_memory
from workers.models.encoders.image_cache import ImageFeatures
from workers.models.encoders.seq2seq import Encoder
from workers.models.encoders.vision import Tower, take_tower
from workers.models.heads import load_projection
from workers.models.matching.decoder import MatchedDecoder, match_decoder
from workers.models.matching.swap import swap_experts
from workers.models.runners.base import ModelRunner, Runner
from workers.models.runners.encoder import FLAT_FAMILIES, EncoderRunner
from workers.models.runners.flat import FlatRunner
from workers.models.runners.fused import FusedRunner
from workers.models.runners.padded import PaddedRunner
from workers.models.runners.stages import take_layers
from workers.models.runners.transformers import TransformersRunner
from workers.models.weights.load import (
    WeightConfig,
    format_name,
    load_config,
    load_model,
    model_class,
    with_fastest_matmul,
)
from workers.protocol.engine import Checkpoint, KernelsName, UnavailableError

AnyRunner = TypeVar("AnyRunner", bound=Runner)

INT16_MATMULS = partial(CpuKernels, has_int16_matmul=True)


@dataclass(frozen=True)
class _Attempt:
    weights: WeightConfig
    path: ModelPath
    make_kernels: Callable[[], Kernels]
    may_use_graphs: bool
    may_fuse: bool = True
    spares_layers: bool = False  # from int16, if they are sensitive to it


class _AttemptError(Exception):
    def __init__(self, cause: Exception, *, was_fused: bool = False) -> None:
        super().__init__(str(cause) or type(cause).__name__)
        self.was_fused = was_fused


def load_runner(
    checkpoint: Checkpoint,
    weights: WeightConfig,
    warn: Warn,
    cache_bits: int | None = None,
    kernels: KernelsName = "auto",
) -> ModelRunner:
    """`cache_bits` is the quantization of the KV cache that the runner will be given, which is then checked too."""
    config = load_config(checkpoint)
    paths = possible_paths(model_class(checkpoint, config), config)
    weights = replace(weights, with_tower=weights.with_tower and has_processor(checkpoint, config))
    if weights.with_tower:  # the padded paths take no images
        paths = ["flat"]
    attempts = _attempts(checkpoint, weights, paths, kernels, warn)
    return _load_fastest(checkpoint, weights, attempts, partial(_try_decoder, cache_bits=cache_bits), warn)


def load_encoder(checkpoint: Checkpoint, weights: WeightConfig, warn: Warn, kernels: KernelsName) -> EncoderRunner:
    """For a checkpoint with a head, whose config `is_encoder`."""
    paths: list[ModelPath] = ["flat", "padded"] if load_config(checkpoint).model_type in FLAT_FAMILIES else ["padded"]
    attempts = [
        attempt
        for attempt in _attempts(checkpoint, weights, paths, kernels, warn)
        if attempt.path == "padded" or attempt.make_kernels is not ReferenceKernels  # torch's attention wants padding
    ]
    return _load_fastest(checkpoint, weights, attempts, _try_encoder, warn)


def usable_kernels(asked: KernelsName, device: torch.device, warn: Warn) -> KernelsName:
    if asked != "torch" and device.type == "cuda" and (problem := triton_problem(device)):
        warn(f"the model runs in plain torch, which is slower, because {problem}")
        return "torch"
    return asked


def _attempts(
    checkpoint: Checkpoint, weights: WeightConfig, paths: list[ModelPath], kernels: KernelsName, warn: Warn
) -> list[_Attempt]:
    """Fastest first. On each path: int16 if it is wanted and can run, and then each backend in floats."""
    backends = _backends(weights, usable_kernels(kernels, weights.device, warn))
    ways = [(replace(weights, is_int16=False), backend) for backend in backends]
    if weights.is_int16 and CpuKernels in backends:
        ways.insert(0, (weights, partial(INT16_MATMULS, has_int16_cache=True)))
    elif weights.is_int16 and not weights.is_auto:
        warn(f"{checkpoint.name} computes in float32, because only the C kernels for CPUs have model.dtype int16")
    return [_Attempt(tried, path, backend, kernels == "auto") for path in paths for tried, backend in ways]


def _backends(weights: WeightConfig, kernels: KernelsName) -> list[Callable[[], Kernels]]:
    """Fastest first."""
    if kernels == "torch":
        return [ReferenceKernels]
    if weights.device.type == "cuda":
        return [TritonKernels, ReferenceKernels]
    if weights.device.type == "cpu" and weights.dtype == torch.float32:
        return [CpuKernels, ReferenceKernels]
    return [ReferenceKernels]


@returning_freed_memory()
@torch.inference_mode()
def _load_fastest(
    checkpoint: Checkpoint,
    weights: WeightConfig,
    planned: list[_Attempt],
    try_loading: Callable[[Checkpoint, _Attempt, Warn], AnyRunner],
    warn: Warn,
) -> AnyRunner:
    attempts, problems = deque(planned), list[str]()
    if (faster := with_fastest_matmul(checkpoint, weights)) != weights:
        attempts.appendleft(replace(attempts[0], weights=faster))
    while attempts:
        attempt = attempts.popleft()
        try:
            runner = try_loading(checkpoint, attempt, warn)
        except _AttemptError as error:
            problems.append(str(error))
            if attempt.weights.is_int16:  # the fault may be int16's, so float32 is tried before other layers are
                if isinstance(error.__cause__, MismatchError) and not attempt.spares_layers:
                    attempts.appendleft(replace(attempt, make_kernels=INT16_MATMULS, spares_layers=True))
            elif error.was_fused:
                attempts.appendleft(replace(attempt, may_fuse=False))
        else:
            # A dtype that the job names stays, since its output folder keeps that name on any device.
            runner.dtype = attempt.weights.name if weights.is_auto else weights.name
            runner.weights = format_name(checkpoint, attempt.weights)
            if problems:
                way = _describe(attempt, weights, runner)
                warn(f"{checkpoint.name} runs {way}, because a faster way failed: {problems[-1]}")
            is_fp8_fast = attempt.make_kernels is TritonKernels and has_fp8_matmul(runner.device)
            if attempt.weights.quantization == "fp8" and not is_fp8_fast:
                warn(
                    f"model.dtype fp8 costs some accuracy, and is no faster on {runner.device}; "
                    "it pays with the Triton kernels on Ada, Hopper or later"
                )
            return runner
        gc.collect()  # a model and its runner refer to each other, and a GPU may not hold two
    reason = f"in {weights.name}, {problems[0]}" if weights.quantization else problems[0]
    raise unsupported(checkpoint.name, load_config(checkpoint), reason)


def _load(checkpoint: Checkpoint, attempt: _Attempt, warn: Warn) -> tuple[PreTrainedModel, Encoder | None, Kernels]:
    """Each attempt patches its model, so it loads its own."""
    weights = attempt.weights
    try:
        kernels = attempt.make_kernels()
    except KernelsUnavailableError as error:
        raise _AttemptError(error) from error
    release_cached_memory()  # of any earlier attempt or model
    try:
        model, encoder = load_model(checkpoint, weights)
    except Exception as error:  # modeling code may not allow for weights that stay in 16 bits
        if not weights.is_int16 or isinstance(error, UnavailableError) or not allows_fallback(error):
            raise
        raise _AttemptError(error) from error
    release_cached_memory()
    # A prepacked matmul would be held twice to be checked, and the reference kernels need no check.
    checks_layers = kernels.replaces_modules and not kernels.prepacks_weights
    return model, encoder, CheckedKernels(kernels, weights.dtype, warn, checks_layers=checks_layers)


def _sparing_layers(attempt: _Attempt, model: PreTrainedModel, kernels: Kernels) -> AbstractContextManager[set[str]]:
    return finding_sensitive_layers(model, kernels) if attempt.spares_layers else nullcontext(set())


def _try_encoder(checkpoint: Checkpoint, attempt: _Attempt, warn: Warn) -> EncoderRunner:
    model, _, kernels = _load(checkpoint, attempt, warn)
    try:
        with _sparing_layers(attempt, model, kernels) as spared:
            probe = EncoderProbe(model, is_quantized=attempt.weights.quantization is not None)
        runner = EncoderRunner(model, kernels, attempt.path)
        runner.has_int16_matmul, runner.float32_layers = kernels.has_int16_matmul, sorted(spared)
        probe.check(runner)
    except Exception as error:  # modeling code that we have not seen can fail in any way
        if not allows_fallback(error):
            raise
        raise _AttemptError(error) from error
    runner.projection = load_projection(checkpoint, model)
    return runner


def _try_decoder(checkpoint: Checkpoint, attempt: _Attempt, warn: Warn, cache_bits: int | None) -> ModelRunner:
    model, encoder, kernels = _load(checkpoint, attempt, warn)
    processor = load_processor(checkpoint, model.config) if attempt.weights.with_tower else None

    matched = images = None
    try:
        is_quantized = attempt.weights.quantization is not None
        with _sparing_layers(attempt, model, kernels) as spared:
            probe = Probe(model, encoder, kernels.tiling, is_quantized=is_quantized)
            image_probe = ImageProbe(model, processor, is_quantized=is_quantized) if processor else None
        if processor:
            images = ImageFeatures(Tower(model, processor, kernels))
        else:
            take_tower(model)
        release_cached_memory()  # of the reference forward
        if attempt.path == "flat" and attempt.may_fuse:
            matched = match_decoder(model)
        runner = _make_runner(model, encoder, images, matched, attempt.path, kernels)
        runner.has_int16_matmul, runner.float32_layers = kernels.has_int16_matmul, sorted(spared)
        probe.check(runner)
        if image_probe:
            image_probe.check(runner)
        is_invariant_far_in = isinstance(runner, FlatRunner) and _check_attention(runner, cache_bits)
        # A module of transformers' may sum in another order at a size that the probe does not try.
        if kernels.is_batch_invariant and isinstance(runner, FusedRunner) and runner.is_dense and not images:
            runner.is_batch_invariant = is_invariant_far_in and probe.is_batch_invariant(runner, cache_bits)
    except Exception as error:  # modeling code that we have not seen can fail in any way
        if not allows_fallback(error):
            raise
        raise _AttemptError(error, was_fused=matched is not None) from error

    if checkpoint.head:
        runner.projection = load_projection(checkpoint, model)
    if isinstance(runner, FlatRunner) and runner.stages and kernels.supports_graphs and attempt.may_use_graphs:
        _try_graphs(checkpoint.name, runner, probe, image_probe, cache_bits, warn)
    return runner


def _make_runner(
    model: PreTrainedModel,
    encoder: Encoder | None,
    images: ImageFeatures | None,
    matched: MatchedDecoder | None,
    path: ModelPath,
    kernels: Kernels,
) -> ModelRunner:
    # accelerate's hooks come off first, since that gives each module back the forward that it was loaded with.
    is_split, stack = len({weight.device for weight in model.parameters()}) > 1, None
    if matched:
        remove_hook_from_submodules(model)
    elif path == "flat" and (is_split or kernels.supports_graphs) and not (images and images.tower.num_deep_layers):
        stack = take_layers(model)
    swap_experts(model, kernels)
    if matched:
        return FusedRunner(model, matched, kernels, images)
    if path == "flat":
        return TransformersRunner(model, encoder, stack, kernels, images)
    return PaddedRunner(model, kernels, one_at_a_time=path == "single")


def _check_attention(runner: FlatRunner, cache_bits: int | None) -> bool:
    """Returns whether it is batch invariant in a long context."""
    is_batch_invariant = True
    for case in cases_of(runner):
        is_batch_invariant &= check_long_context(runner.kernels, case, runner.context_length)
        if cache_bits:
            check_attention(runner.kernels, case, cache_bits)
    return is_batch_invariant


def _try_graphs(
    name: str, runner: FlatRunner, probe: Probe, image_probe: ImageProbe | None, cache_bits: int | None, warn: Warn
) -> None:
    def check_graphs() -> None:
        runner.use_graphs(warn, CudaRecorder)
        probe.check(runner)
        if image_probe:
            image_probe.check(runner)
        runner.is_batch_invariant = runner.is_batch_invariant and probe.is_batch_invariant(runner, cache_bits)

    fall_back(f"{name} runs without CUDA graphs", check_graphs, runner.drop_graphs, warn)


def _describe(attempt: _Attempt, asked: WeightConfig, runner: Runner) -> str:
    if attempt.spares_layers:
        names = runner.float32_layers
        layers = f" and {len(names)} of its linear layers, such as {names[0]}," if names else ""
        return f"with attention{layers} in float32 and the rest in int16"
    dtype = "in float32 " if asked.is_int16 and not attempt.weights.is_int16 else ""
    layers = "" if attempt.may_fuse else " and transformers' layers"
    return f"{dtype}on the {attempt.path} path with {attempt.make_kernels().name} kernels{layers}"
