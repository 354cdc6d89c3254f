"""Loads a checkpoint onto the fastest path and kernels that pass the probe."""

from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from workers.kernels.cpu import CpuKernels
from workers.kernels.gpu import TritonKernels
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
from workers.models.weights import load_model


def load_runner(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, warn: Callable[[str], None]
) -> ModelRunner:
    kernel_sets: list[Callable[[], Kernels]] = [lambda: PortableKernels(device)]
    if device.type == "cpu" and dtype == torch.float32:
        kernel_sets.insert(0, CpuKernels)
    if device.type == "cuda":
        kernel_sets.insert(0, lambda: TritonKernels(device))
    loaded: tuple[PreTrainedModel, Encoder | None] | None = load_model(checkpoint, device, dtype)
    assert loaded
    config, paths = loaded[0].config, possible_paths(type(loaded[0]), loaded[0].config)
    problems: list[str] = []
    for path in paths:
        for make_kernels in kernel_sets:
            # An attempt consumes its model, so the next loads afresh.
            attempt, loaded = _prove(*(loaded or load_model(checkpoint, device, dtype)), path, make_kernels), None
            if isinstance(attempt, ModelRunner):
                if problems:
                    warn(
                        f"{checkpoint.name} runs on the {path} path with {make_kernels().name} kernels, "
                        f"because a faster way failed: {problems[-1]}"
                    )
                return attempt
            problems.append(attempt)
    raise unsupported(checkpoint.name, config, problems[0])


@torch.inference_mode()
def _prove(
    model: PreTrainedModel, encoder: Encoder | None, path: ModelPath, make_kernels: Callable[[], Kernels]
) -> ModelRunner | str:
    """The runner, or what is wrong with it."""
    try:
        kernels, probe = make_kernels(), Probe(model, encoder)
        runner: ModelRunner
        if path == "flat":
            runner = FlatRunner(model, kernels, encoder)
        else:
            runner = PaddedRunner(model, kernels, one_at_a_time=path == "single")
        return probe.mismatch(runner) or runner
    except Exception as error:  # modeling code that we have not seen can fail in any way
        if is_out_of_memory(error):
            raise
        return str(error) or type(error).__name__
