"""Counts the work of the GPU path from its real launches at real shapes: `python -m benchmarks.counts`.

It needs no GPU and times nothing. Triton's launches are noted and not run, and waits are those of the simulated GPU.
"""

import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

# Before Triton is imported. The counts are the same on every machine.
os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", HF_HUB_DISABLE_PROGRESS_BARS="1")

import numpy as np
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from cachelib.batch import StatePages
from cachelib.layout import STATE_UNIT_FLOATS, CacheLayout, LayerShape
from cachelib.storage import StatePool
from tests.support import vision
from tests.support.caches import make_cache, opened
from tests.support.engines import family_requests, make_engine, outcomes
from tests.support.models import ModelZoo
from tests.support.simulated_gpu import simulated_gpu
from workers.device import AMPERE
from workers.kernels.delta_net import DeltaNet, upload_tables
from workers.kernels.gpu import TritonKernels
from workers.kernels.interface import AttentionLayer
from workers.kernels.linear import CheckpointWeights
from workers.kernels.plan import plan_attention
from workers.kernels.quantized import BITS, Element, QuantizedMatrix

CPU, BFLOAT16 = torch.device("cpu"), torch.bfloat16
LINEAR_SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]  # of a layer of Llama 3 8B
DECODED_ROWS = (1, 16, 64)
CONTEXT, PREFILL_TOKENS = 32_768, 4096


class Format(NamedTuple):
    element: Element
    group_size: int | None  # None for a scale for each output
    scales: torch.dtype = torch.float16
    has_zeros: bool = False
    is_act_order: bool = False


FORMATS = {
    "AWQ or GPTQ": Format("int4", 128, has_zeros=True),
    "GPTQ in act-order": Format("int4", 128, has_zeros=True, is_act_order=True),
    "W4A16": Format("int4", 128),
    "W8A16": Format("int8", None),
    "FP8 by block": Format("fp8", 128, torch.float32),
}


class Launch(NamedTuple):
    grid: tuple[int, ...]
    tensors: list[torch.Tensor]
    constants: dict[str, Any]


class Launches(TorchDispatchMode):
    """Those of Triton, and of torch's operators that read or write data."""

    def __init__(self) -> None:
        super().__init__()
        self.all: list[Launch] = []

    def note(self, grid: tuple[int, ...], arguments: tuple[Any, ...], constants: dict[str, Any]) -> None:
        self.all.append(Launch(grid, [value for value in arguments if isinstance(value, torch.Tensor)], constants))

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **options or {})
        if not function.is_view and "empty" not in function.name():
            self.note((), (*arguments, result), {})
        return result


@contextmanager
def noting_launches() -> Iterator[list[Launch]]:
    launches = Launches()

    def note(kernel: object, *arguments: Any, grid: tuple[int, ...], warmup: bool, **constants: Any) -> None:
        launches.note(grid, arguments, constants)

    with mock.patch.object(InterpretedFunction, "run", note), launches:
        yield launches.all


def random_matrix(width: int, depth: int, stored: Format) -> QuantizedMatrix:
    group_size = stored.group_size or depth
    codes = torch.empty(width, depth * BITS[stored.element] // 8, dtype=torch.uint8)
    scales = torch.empty(width, depth // group_size, dtype=stored.scales)
    zeros = torch.empty_like(scales, dtype=torch.int8) if stored.has_zeros else None
    groups = torch.randperm(depth, dtype=torch.int32) // group_size if stored.is_act_order else None
    return QuantizedMatrix(codes, scales, zeros, groups, stored.element, depth, group_size, BFLOAT16)


def bytes_over_codes(stored: Format) -> list[float]:
    """For each number of rows. A launch moves each of its tensors once, and the codes once for each tile of rows."""
    moved, num_stored = dict.fromkeys(DECODED_ROWS, 0), 0
    for width, depth in LINEAR_SHAPES:
        matrix = random_matrix(width, depth, stored)
        linear, num_stored = TritonKernels().linear(CheckpointWeights(matrix)), num_stored + matrix.codes.nbytes
        for num_rows in DECODED_ROWS:
            with noting_launches() as launches:
                linear(torch.empty(num_rows, depth, dtype=BFLOAT16))
            for launch in launches:
                row_tiles = math.ceil(num_rows / launch.constants.get("ROWS", num_rows))
                moved[num_rows] += sum(
                    one.nbytes * (row_tiles if one.dtype == torch.uint8 else 1) for one in launch.tensors
                )
    return [num_bytes / num_stored for num_bytes in moved.values()]


def attention_programs(num_kv_heads: int) -> int:
    """In the largest launch of one layer, when two rows decode."""
    layer, kernels = AttentionLayer(LayerShape(num_kv_heads, 128, 128), 32, 0.1), TritonKernels()
    kernels.check_attention(layer)
    layout = CacheLayout((layer.shape,), BFLOAT16)
    cache = make_cache(2 * layout.pages_for(CONTEXT), layout, prefix_sharing=False)
    sequences = [opened(cache, [0] * CONTEXT) for _ in range(2)]
    cache.reserve(sequences, [CONTEXT - 1] * 2)
    cache.commit(sequences, [CONTEXT - 1] * 2)
    step = kernels.prepare(plan_attention(cache.reserve(sequences, [1, 1]), 0, kernels.tiling), CPU)
    with noting_launches() as launches:
        step(layer, cache.storage.layers[0], torch.empty(32, 2, 128, dtype=BFLOAT16), None)
    return max(math.prod(launch.grid) for launch in launches)


def delta_net_steps() -> int:
    """Of the kernel that carries the state through one prompt, at the shapes of Qwen3.5."""
    layer, pages = DeltaNet(16, 32, 128, 128, torch.empty(4, 8192), torch.empty(32), torch.empty(32)), np.zeros((1, 9))
    tables = upload_tables(np.array([PREFILL_TOKENS]), StatePages(pages, np.array([1]), pages), CPU)
    inputs = [torch.empty(PREFILL_TOKENS, width, dtype=BFLOAT16) for width in (8192, 32, 32)]
    with noting_launches() as launches:
        TritonKernels().delta_rule(layer, BFLOAT16)(
            layer, StatePool(torch.empty(1, STATE_UNIT_FLOATS), 512), 0, tables, *inputs
        )
    return math.ceil(PREFILL_TOKENS / max(launch.constants.get("STEP_TOKENS", 1) for launch in launches))


def waits_at_launch(zoo: ModelZoo, family: str) -> int:
    """In a whole job on a tiny model. Graphs are off, because capturing one waits."""
    has_images = family in vision.VISION_FAMILIES
    if has_images:
        path = vision.vision_model(zoo, family)
        requests = [vision.image_request(path, *row, max_new_tokens=2) for row in enumerate(vision.mixed_rows())]
    else:
        path, requests = zoo.path(family), family_requests(family, max_new_tokens=2)
    with simulated_gpu(runs_kernels=False) as gpu:
        engine = make_engine(path, device="cuda", kernels="no-graphs", with_images=has_images)
        gpu.forget()
        outcomes(engine, requests)
    return len(gpu.waits)


def main() -> None:
    transformers.logging.set_verbosity_error()
    print("| Work | Count |\n| --- | --- |")
    rows = ", ".join(map(str, DECODED_ROWS))
    with mock.patch("workers.device.capability", return_value=AMPERE):
        for name, stored in FORMATS.items():
            ratios = ", ".join(f"{ratio:.2f}" for ratio in bytes_over_codes(stored))
            print(f"| Decoding {rows} rows of 8B, {name}: bytes moved over stored weights | {ratios} |")
        programs = ", ".join(str(attention_programs(heads)) for heads in (8, 4, 1))
        print(f"| Decoding two rows of 32k tokens with 8, 4, 1 KV heads: attention programs | {programs} |")
        print(f"| Prefill of {PREFILL_TOKENS:,} tokens in a gated delta net: steps in sequence | {delta_net_steps()} |")
    with tempfile.TemporaryDirectory() as folder:
        families = ("qwen3_vl", "gemma3", "t5", "whisper")
        waits = ", ".join(str(waits_at_launch(ModelZoo(Path(folder) / family), family)) for family in families)
        print(f"| Jobs on {', '.join(families)}: waits for the device at launch | {waits} |")


if __name__ == "__main__":
    main()
