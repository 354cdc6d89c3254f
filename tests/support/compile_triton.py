"""Compiles each launch of a real step for a GPU that is not here, and prints the most shared memory used."""

import inspect
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from cachelib.layout import CacheLayout, LayerShape
from cachelib.manager import CacheManager
from cachelib.storage import PagedStorage
from workers.kernels.gpu import TritonKernels
from workers.kernels.interface import AttentionLayer
from workers.kernels.plan import FlatBatch

EVERY_OPTION = {"window": 99, "softcap": 30.0, "sinks": torch.zeros(8), "bias": torch.zeros(8, 512)}
CASES = [
    (AttentionLayer(LayerShape(8, 128, 128), 32, 0.1), None),
    (AttentionLayer(LayerShape(4, 256, 256), 8, 0.1, **EVERY_OPTION), 4),
]
shared_bytes = []


def compile_launch(kernel, *arguments, grid, warmup, num_stages=2, **constants):
    given = inspect.signature(kernel.fn).bind(*arguments, **constants).arguments
    constants |= {name: None for name, value in given.items() if value is None}
    signature = {name: "constexpr" if name in constants else mangle_type(value) for name, value in given.items()}
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    compiled = triton.compile(ASTSource(kernel, signature, constants), target, {"num_stages": num_stages})
    assert compiled.asm["cubin"]
    shared_bytes.append(compiled.metadata.shared)


if __name__ == "__main__":
    for layer, bits in CASES:
        shape, cpu = layer.shape, torch.device("cpu")
        cache = CacheManager(PagedStorage(CacheLayout((shape,), torch.bfloat16, bits=bits), 4, cpu))
        step = TritonKernels().prepare(
            FlatBatch([cache.reserve(cache.open(), [0] * size) for size in (1, 9)]).plan(0), cpu
        )
        query, new = (
            torch.zeros(heads, 10, shape.key_dim, dtype=torch.bfloat16) for heads in (layer.heads, shape.key_heads)
        )
        with mock.patch.object(JITFunction, "run", compile_launch):
            step(layer, cache.storage.layers[0], query, (new, new))
    print(len(shared_bytes), max(shared_bytes))
