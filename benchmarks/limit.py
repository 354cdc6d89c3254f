"""The time that our arithmetic cannot beat: the linear layers alone, at the peak of the matmul's microkernel."""

import ctypes
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from benchmarks.peers import THREADS
from cachelib.prefix import common_prefix_length
from workers.kernels.cpu.library import FLAGS, NATIVE, SOURCES, compiler_command

REPEATS, TRIES = 50_000, 20  # a try takes some milliseconds


def peak_rates() -> dict[str, float]:
    """Operations a second, by dtype: the best that one core reaches while all run the microkernel, times the cores."""
    with tempfile.TemporaryDirectory() as folder:
        options = [*FLAGS, *NATIVE, "-shared", "-fPIC", f"-I{SOURCES}", "-o", f"{folder}/peak.so"]
        subprocess.run([*compiler_command(), *options, Path(__file__).with_name("peak.c")], check=True)
        library = ctypes.CDLL(f"{folder}/peak.so")

    def rate(dtype: str) -> float:
        kernel, (operands, out) = library[dtype], torch.randn(2, 1 << 13)
        kernel.restype, kernel.argtypes = ctypes.c_int64, [ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p]
        start = time.perf_counter()
        return kernel(operands.data_ptr(), REPEATS, out.data_ptr()) / (time.perf_counter() - start)

    with ThreadPoolExecutor(THREADS) as threads:
        return {dtype: THREADS * max(threads.map(rate, [dtype] * TRIES * THREADS)) for dtype in ("float32", "int16")}


def operations_per_token(model_name: str) -> tuple[int, int]:
    """In the layers, and in the head."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model_name))
    layers = sum(m.weight.numel() for m in model.base_model.modules() if isinstance(m, torch.nn.Linear | Conv1D))
    return 2 * layers, 2 * model.get_output_embeddings().weight.numel()


def required_operations(model_name: str, prompts: list[list[int]], answers: list[list[int]]) -> int:
    """Each distinct prefix runs once through the layers, and each new token once through the head."""
    layers, head = operations_per_token(model_name)
    ordered = sorted(prompts)
    distinct = sum(
        len(prompt) - common_prefix_length(before, prompt)
        for before, prompt in zip([[], *ordered], ordered, strict=False)
    )
    new = sum(map(len, answers))
    return layers * (distinct + new - len(answers)) + head * new
