"""Loads a checkpoint onto the fastest kernels that pass the probe."""

from collections.abc import Callable
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, PreTrainedModel

from workers.kernels.cpu import CpuKernels
from workers.kernels.interface import Kernels
from workers.kernels.portable import PortableKernels
from workers.messages import Checkpoint, SetupError
from workers.models.probe import Probe
from workers.models.runner import ModelRunner
from workers.models.support import check_supported, context_length, unsupported
from workers.models.trace import trace_attention

OUT_OF_MEMORY = (torch.OutOfMemoryError, MemoryError)


class _UnprovenError(Exception):
    pass


def load_runner(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, warn: Callable[[str], None]
) -> ModelRunner:
    problem = None
    if device.type == "cpu" and dtype == torch.float32:
        try:
            return _prove(_load_weights(checkpoint, device, dtype), CpuKernels)
        except _UnprovenError as error:
            problem = str(error)
    model = _load_weights(checkpoint, device, dtype)  # afresh, since adapting consumes the modules
    try:
        runner = _prove(model, lambda: PortableKernels(device))
    except _UnprovenError as error:
        raise unsupported(checkpoint.name, model.config, str(error)) from error
    if problem:
        warn(f"{checkpoint.name} runs on plain torch, which is slower than the CPU kernels: {problem}")
    return runner


@torch.inference_mode()
def _prove(model: PreTrainedModel, make_kernels: Callable[[], Kernels]) -> ModelRunner:
    try:
        kernels, probe, limit = make_kernels(), Probe(model), context_length(model.config)
        runner = ModelRunner(model, trace_attention(model, limit), kernels, limit)
        mismatch = probe.mismatch(runner)
    except OUT_OF_MEMORY:
        raise
    except Exception as error:  # modeling code that we have not seen can fail in any way
        raise _UnprovenError(str(error) or type(error).__name__) from error
    if mismatch:
        raise _UnprovenError(mismatch)
    return runner


def _load_weights(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            checkpoint.name,
            **checkpoint.options,
            dtype=dtype,
            attn_implementation="eager",  # for the probe: the others leave features out
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # reported below, by name
        )
    except (OSError, SafetensorError) as error:
        raise SetupError(
            f"cannot load the weights of {checkpoint.name}: {error}\n"
            "Check that its files are whole, and that every node can reach them."
        ) from error
    model: PreTrainedModel = loaded[0]
    report = loaded[1]
    check_supported(checkpoint.name, model.config)
    # transformers would fill these with random numbers.
    if absent := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
        raise SetupError(
            f"{checkpoint.name} lacks weights of the right shape for {len(absent)} parameters, such as "
            f"{absent[0]}. Use a checkpoint that was saved whole, with its language-model head."
        )
    torch.nn.Module.to(model, device)
    return model
