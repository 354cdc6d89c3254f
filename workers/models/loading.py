"""Loads a checkpoint onto the fastest path and kernels that pass the probe."""

import gc
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel

from workers.kernels.cpu import CpuKernels
from workers.kernels.gpu import TritonKernels
from workers.kernels.gpu.graphs import CudaRecorder
from workers.kernels.interface import Kernels, KernelsUnavailableError
from workers.kernels.portable import PortableKernels
from workers.messages import Checkpoint
from workers.models.encoder import Encoder
from workers.models.experts import swap_experts
from workers.models.flat import FlatRunner
from workers.models.fused import FusedRunner
from workers.models.matching.decoder import match_decoder
from workers.models.memory import is_out_of_memory
from workers.models.packed_check import check_packed_attention
from workers.models.padded import PaddedRunner
from workers.models.probe import Probe
from workers.models.runner import ModelRunner
from workers.models.stack import take_layers
from workers.models.stock import StockRunner
from workers.models.support import ModelPath, possible_paths, unsupported
from workers.models.weights import WeightConfig, load_config, load_model, model_class

MIN_FP8_CAPABILITY = (8, 9)  # Ada

Warn = Callable[[str], None]


@dataclass(frozen=True)
class _Attempt:
    path: ModelPath
    make_kernels: Callable[[], Kernels]
    may_fuse: bool = True


class _AttemptError(Exception):
    def __init__(self, reason: str, *, was_fused: bool = False) -> None:
        super().__init__(reason)
        self.was_fused = was_fused


def load_runner(
    checkpoint: Checkpoint, weights: WeightConfig, warn: Warn, cache_bits: int | None = None
) -> ModelRunner:
    """`cache_bits` is the quantization of the cache that the runner will be given, which is then checked too."""
    config = load_config(checkpoint)
    paths = possible_paths(model_class(checkpoint, config), config)
    attempts = deque(itertools.starmap(_Attempt, itertools.product(paths, _backends(weights))))
    problems: list[str] = []
    while attempts:
        attempt = attempts.popleft()
        try:
            # Each attempt patches its model, so it loads its own.
            runner = _load_and_check(checkpoint, weights, attempt, cache_bits, warn)
        except _AttemptError as error:
            problems.append(str(error))
            if error.was_fused:
                attempts.appendleft(replace(attempt, may_fuse=False))
        else:
            if problems:
                warn(f"{checkpoint.name} runs {_describe(attempt)}, because a faster way failed: {problems[-1]}")
            if weights.quantization == "fp8" and not _has_fp8_products(runner):
                warn(f"model.dtype fp8 rounds the weights, but is no faster with {runner.attention} on {runner.device}")
            return runner
        gc.collect()  # a model and its runner refer to each other, and a GPU may not hold two
    reason = f"in {weights.name}, {problems[0]}" if weights.quantization else problems[0]
    raise unsupported(checkpoint.name, config, reason)


def _backends(weights: WeightConfig) -> list[Callable[[], Kernels]]:
    """Fastest first."""
    if weights.device.type == "cuda":
        return [TritonKernels, PortableKernels]
    if weights.device.type == "cpu" and weights.dtype == torch.float32:
        return [CpuKernels, PortableKernels]
    return [PortableKernels]


@torch.inference_mode()
def _load_and_check(
    checkpoint: Checkpoint, weights: WeightConfig, attempt: _Attempt, cache_bits: int | None, warn: Warn
) -> ModelRunner:
    try:
        kernels = attempt.make_kernels()
    except KernelsUnavailableError as error:
        raise _AttemptError(str(error)) from error
    model, encoder = load_model(checkpoint, weights)
    matched = None
    try:
        probe = Probe(model, encoder, kernels.tiling, is_quantized=weights.quantization is not None)
        if attempt.path == "flat" and attempt.may_fuse:
            matched = match_decoder(model)
        swap_experts(model, kernels.name, warn)
        runner = (
            FusedRunner(model, matched, kernels) if matched else _stock_runner(model, encoder, attempt, kernels, warn)
        )
        probe.check(runner)
        if isinstance(runner, FlatRunner) and cache_bits:
            check_packed_attention(runner, cache_bits)
        # Elsewhere a stock module may sum in another order at a size that the probe does not try.
        if isinstance(runner, FusedRunner) and runner.is_dense:
            runner.is_batch_invariant = probe.has_same_bits(runner, cache_bits)
    except Exception as error:  # modeling code that we have not seen can fail in any way
        raise _AttemptError(_reason(error), was_fused=matched is not None) from error
    runner.weights = weights.name
    if isinstance(runner, FlatRunner) and isinstance(kernels, TritonKernels) and runner.can_use_graphs:
        _try_graphs(checkpoint.name, runner, probe, cache_bits, warn)
    return runner


def _stock_runner(
    model: PreTrainedModel, encoder: Encoder | None, attempt: _Attempt, kernels: Kernels, warn: Warn
) -> ModelRunner:
    if attempt.path != "flat":
        return PaddedRunner(model, kernels, one_at_a_time=attempt.path == "single")
    is_split = len({weight.device for weight in model.parameters()}) > 1
    needs_stages = is_split or isinstance(kernels, TritonKernels)
    return StockRunner(model, encoder, take_layers(model) if needs_stages else None, kernels, warn)


def _try_graphs(name: str, runner: FlatRunner, probe: Probe, cache_bits: int | None, warn: Warn) -> None:
    runner.use_graphs(warn, CudaRecorder)
    try:
        probe.check(runner)
        runner.is_batch_invariant = runner.is_batch_invariant and probe.has_same_bits(runner, cache_bits)
    except Exception as error:
        runner.drop_graphs()
        warn(f"{name} runs without CUDA graphs, because a faster way failed: {_reason(error)}")


def _has_fp8_products(runner: ModelRunner) -> bool:
    if runner.device.type != "cuda" or not isinstance(runner, FlatRunner):
        return False
    is_capable = torch.cuda.get_device_capability(runner.device) >= MIN_FP8_CAPABILITY
    return is_capable and isinstance(runner.kernels, TritonKernels)


def _describe(attempt: _Attempt) -> str:
    layers = "" if attempt.may_fuse else " and stock layers"
    return f"on the {attempt.path} path with {attempt.make_kernels().name} kernels{layers}"


def _reason(error: Exception) -> str:
    if is_out_of_memory(error):
        raise error
    return str(error) or type(error).__name__
