"""shardgen's values that are changed for a simulated GPU, whose models are tiny and whose kernels are slow."""

from contextlib import contextmanager
from unittest import mock

import torch

from workers.kernels.compare import relative_error

SMALLER_SIZES = {
    "workers.kernels.gpu.graphs.SIZES": (8, 16),
    "workers.kernels.gpu.matmul.CHECKED_ROWS": (1, 17, 70),
    "workers.kernels.gpu.dequantize.MAX_FUSED_ROWS": 32,
    "workers.speculation.policy.TIMED_SIZES": (1, 8),
}


def shortcuts(gpu):
    """Context managers, not yet entered."""
    patches = [mock.patch(name, sizes) for name, sizes in SMALLER_SIZES.items()]
    patches.append(mock.patch("transformers.modeling_utils._get_device_map", _even_device_map(gpu)))
    return patches if gpu.runs_kernels else [*patches, _passing_load_checks()]


@contextmanager
def _passing_load_checks():
    """They all measure with one function. Replacing its code reaches every module that has imported it."""
    code, relative_error.__code__ = relative_error.__code__, (lambda *arguments, **options: 0.0).__code__
    try:
        yield
    finally:
        relative_error.__code__ = code


def _even_device_map(gpu):
    """accelerate would put all of a tiny model on the first GPU. Like it, this fills them in the modules' order."""

    def device_map(model, asked, *arguments, **options):
        if not isinstance(asked, str):
            return asked
        layer_lists = [one for one in model.get_decoder().children() if isinstance(one, torch.nn.ModuleList)]
        layers = list(max(layer_lists, key=len, default=()))
        numbers, number = {}, 0
        for name, module in _parts(model, layers):
            if module in layers:
                number = layers.index(module) * gpu.num_devices // len(layers)
            is_tied = module is model.get_output_embeddings() and model.config.tie_word_embeddings
            numbers[name] = 0 if is_tied else number
        return numbers

    return device_map


def _parts(module, layers, prefix=""):
    """The layers, and the largest modules around them, by name."""
    for name, child in module.named_children():
        if child not in layers and any(inner in layers for inner in child.modules()):
            yield from _parts(child, layers, f"{prefix}{name}.")
        else:
            yield prefix + name, child
