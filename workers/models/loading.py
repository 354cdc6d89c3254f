"""Loads a checkpoint onto the fastest path and kernels that pass the probe."""

import gc
from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from workers.kernels.cpu import CpuKernels
from workers.kernels.gpu import TritonKernels
from workers.kernels.gpu.graphs import CudaRecorder
from workers.kernels.interface import Kernels
from workers.kernels.portable import PortableKernels
from workers.messages import Checkpoint
from workers.models.encoder import Encoder
from workers.models.flat import FlatRunner
from workers.models.memory import is_out_of_memory
from workers.models.padded import PaddedRunner
from workers.models.probe import Probe
from workers.models.runner import ModelRunner
from workers.models.support import ModelPath, possible_paths, unsupported
from workers.models.weights import Form, load_model


def load_runner(checkpoint: Checkpoint, form: Form, warn: Callable[[str], None]) -> ModelRunner:
    kernel_sets: list[Callable[[], Kernels]] = [PortableKernels]
    if form.device.type == "cpu" and form.dtype == torch.float32:
        kernel_sets.insert(0, CpuKernels)
    if form.device.type == "cuda":
        kernel_sets.insert(0, TritonKernels)
    loaded: tuple[PreTrainedModel, Encoder | None] | None = load_model(checkpoint, form)
    assert loaded
    config, paths = loaded[0].config, possible_paths(type(loaded[0]), loaded[0].config)
    problems: list[str] = []
    for path in paths:
        for make_kernels in kernel_sets:
            # An attempt consumes its model, so the next loads afresh.
            attempt, loaded = _prove(*(loaded or load_model(checkpoint, form)), form, path, make_kernels, warn), None
            if isinstance(attempt, ModelRunner):
                if problems:
                    warn(
                        f"{checkpoint.name} runs on the {path} path with {make_kernels().name} kernels, "
                        f"because a faster way failed: {problems[-1]}"
                    )
                return attempt
            problems.append(attempt)
            gc.collect()  # a model and its runner refer to each other, and a GPU may not hold two
    raise unsupported(checkpoint.name, config, f"in int8, {problems[0]}" if form.is_int8 else problems[0])


@torch.inference_mode()
def _prove(
    model: PreTrainedModel,
    encoder: Encoder | None,
    form: Form,
    path: ModelPath,
    make_kernels: Callable[[], Kernels],
    warn: Callable[[str], None],
) -> ModelRunner | str:
    """The runner, or what is wrong with it."""
    try:
        kernels, probe = make_kernels(), Probe(model, encoder, is_int8=form.is_int8)
        if path != "flat":
            padded = PaddedRunner(model, kernels, one_at_a_time=path == "single")
            return probe.mismatch(padded) or padded
        runner = FlatRunner(model, kernels, encoder)
        if problem := probe.mismatch(runner):
            return problem
    except Exception as error:  # modeling code that we have not seen can fail in any way
        return _reason(error)
    if isinstance(kernels, TritonKernels) and runner.can_use_graphs:
        runner.use_graphs(CudaRecorder)
        try:
            problem = probe.mismatch(runner)
        except Exception as error:
            problem = _reason(error)
        if problem:
            runner.use_graphs(None)
            warn(f"{model.name_or_path} runs without CUDA graphs, because a faster way failed: {problem}")
    return runner


def _reason(error: Exception) -> str:
    if is_out_of_memory(error):
        raise error
    return str(error) or type(error).__name__
