"""Loads a checkpoint onto the fastest path and kernels that pass the probe."""

import gc
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from accelerate.hooks import remove_hook_from_submodules
from transformers import PreTrainedModel

from workers.checkpoints.config import ModelPath, possible_paths, unsupported
from workers.checkpoints.images import has_processor, load_processor
from workers.checks.attention import check_long_contexts, check_quantized_cache
from workers.checks.kernels import CheckedKernels
from workers.checks.model import ImageProbe, Probe
from workers.device import ADA, capability, is_out_of_memory, returning_freed_memory
from workers.kernels.cpu import CpuKernels
from workers.kernels.gpu import TritonKernels
from workers.kernels.gpu.graphs import CudaRecorder
from workers.kernels.interface import Kernels, KernelsUnavailableError
from workers.kernels.reference import ReferenceKernels
from workers.models.encoders.image_cache import ImageFeatures
from workers.models.encoders.seq2seq import Encoder
from workers.models.encoders.vision import Tower, take_tower
from workers.models.matching.decoder import MatchedDecoder, match_decoder
from workers.models.matching.swap import swap_experts
from workers.models.runners.base import ModelRunner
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
from workers.protocol.engine import Checkpoint

Warn = Callable[[str], None]


@dataclass(frozen=True)
class _Attempt:
    weights: WeightConfig
    path: ModelPath
    make_kernels: Callable[[], Kernels]
    may_fuse: bool = True


class _AttemptError(Exception):
    def __init__(self, reason: str, *, was_fused: bool = False) -> None:
        super().__init__(reason)
        self.was_fused = was_fused


@returning_freed_memory()
def load_runner(
    checkpoint: Checkpoint, weights: WeightConfig, warn: Warn, cache_bits: int | None = None
) -> ModelRunner:
    """`cache_bits` is the quantization of the cache that the runner will be given, which is then checked too."""
    config = load_config(checkpoint)
    paths = possible_paths(model_class(checkpoint, config), config)
    weights = replace(weights, with_tower=weights.with_tower and has_processor(checkpoint, config))
    if weights.with_tower:  # the padded paths take no images
        paths = ["flat"]
    attempts = deque(itertools.starmap(_Attempt, itertools.product([weights], paths, _backends(weights))))
    if (faster := with_fastest_matmul(checkpoint, weights)) != weights:
        attempts.appendleft(replace(attempts[0], weights=faster))
    problems: list[str] = []
    while attempts:
        attempt = attempts.popleft()
        try:
            # Each attempt patches its model, so it loads its own.
            runner = _load_and_check(checkpoint, attempt, cache_bits, warn)
        except _AttemptError as error:
            problems.append(str(error))
            if error.was_fused:
                attempts.appendleft(replace(attempt, may_fuse=False))
        else:
            if problems:
                warn(f"{checkpoint.name} runs {_describe(attempt)}, because a faster way failed: {problems[-1]}")
            if attempt.weights.quantization == "fp8" and not _has_fp8_products(attempt.make_kernels(), runner.device):
                warn(
                    f"model.dtype fp8 costs some accuracy, and is no faster on {runner.device}; "
                    "it pays with the Triton kernels on Ada, Hopper or later"
                )
            return runner
        gc.collect()  # a model and its runner refer to each other, and a GPU may not hold two
    reason = f"in {weights.name}, {problems[0]}" if weights.quantization else problems[0]
    raise unsupported(checkpoint.name, config, reason)


def _backends(weights: WeightConfig) -> list[Callable[[], Kernels]]:
    """Fastest first."""
    if weights.device.type == "cuda":
        return [TritonKernels, ReferenceKernels]
    if weights.device.type == "cpu" and weights.dtype == torch.float32:
        return [CpuKernels, ReferenceKernels]
    return [ReferenceKernels]


@torch.inference_mode()
def _load_and_check(checkpoint: Checkpoint, attempt: _Attempt, cache_bits: int | None, warn: Warn) -> ModelRunner:
    weights = attempt.weights
    try:
        kernels = attempt.make_kernels()
    except KernelsUnavailableError as error:
        raise _AttemptError(str(error)) from error
    if _is_triton(kernels):  # so that one piece that a card gets wrong does not cost all the others
        kernels = CheckedKernels(kernels, weights.dtype, warn)
    model, encoder = load_model(checkpoint, weights)
    processor = load_processor(checkpoint, model.config) if weights.with_tower else None

    matched = images = image_probe = None
    try:
        probe = Probe(model, encoder, kernels.tiling, is_quantized=weights.quantization is not None)
        if processor:
            image_probe = ImageProbe(model, processor, probe.tolerance)
            images = ImageFeatures(Tower(model, processor, kernels))
        else:
            take_tower(model)
        if attempt.path == "flat" and attempt.may_fuse:
            matched = match_decoder(model)
        runner = _make_runner(model, encoder, images, matched, attempt.path, kernels, warn)
        probe.check(runner)
        if image_probe:
            image_probe.check(runner)
        is_invariant_far_in = isinstance(runner, FlatRunner) and check_long_contexts(runner)
        if isinstance(runner, FlatRunner) and cache_bits:
            check_quantized_cache(runner, cache_bits)
        # A stock module may sum in another order at a size that the probe does not try, so it gets no such promise.
        if isinstance(runner, FusedRunner) and runner.is_dense and not images:
            runner.is_batch_invariant = is_invariant_far_in and probe.is_batch_invariant(runner, cache_bits)
    except Exception as error:  # modeling code that we have not seen can fail in any way
        raise _AttemptError(_reason(error), was_fused=matched is not None) from error

    runner.dtype, runner.weights = weights.name, format_name(checkpoint, weights)
    if isinstance(runner, FlatRunner) and runner.stages and _is_triton(kernels):
        _try_graphs(checkpoint.name, runner, probe, image_probe, cache_bits, warn)
    return runner


def _make_runner(
    model: PreTrainedModel,
    encoder: Encoder | None,
    images: ImageFeatures | None,
    matched: MatchedDecoder | None,
    path: ModelPath,
    kernels: Kernels,
    warn: Warn,
) -> ModelRunner:
    # accelerate's hooks come off first, since that gives each module back the forward that it was loaded with.
    is_split, stack = len({weight.device for weight in model.parameters()}) > 1, None
    if matched:
        remove_hook_from_submodules(model)
    elif path == "flat" and (is_split or _is_triton(kernels)) and not (images and images.tower.num_deep_layers):
        stack = take_layers(model)
    swap_experts(model, kernels.name, warn)
    if matched:
        return FusedRunner(model, matched, kernels, images)
    if path == "flat":
        return TransformersRunner(model, encoder, stack, kernels, warn, images)
    return PaddedRunner(model, kernels, one_at_a_time=path == "single")


def _is_triton(kernels: Kernels) -> bool:
    return kernels.name == TritonKernels.name


def _try_graphs(
    name: str, runner: FlatRunner, probe: Probe, image_probe: ImageProbe | None, cache_bits: int | None, warn: Warn
) -> None:
    runner.use_graphs(warn, CudaRecorder)
    try:
        probe.check(runner)
        if image_probe:
            image_probe.check(runner)
        runner.is_batch_invariant = runner.is_batch_invariant and probe.is_batch_invariant(runner, cache_bits)
    except Exception as error:
        runner.drop_graphs()
        warn(f"{name} runs without CUDA graphs, because a faster way failed: {_reason(error)}")


def _has_fp8_products(kernels: Kernels, device: torch.device) -> bool:
    return _is_triton(kernels) and capability(device) >= ADA


def _describe(attempt: _Attempt) -> str:
    layers = "" if attempt.may_fuse else " and stock layers"
    return f"on the {attempt.path} path with {attempt.make_kernels().name} kernels{layers}"


def _reason(error: Exception) -> str:
    if is_out_of_memory(error):
        raise error
    return str(error) or type(error).__name__
