"""Puts a simulated GPU into torch and Triton, and takes it out again."""

import gc
import importlib
import os
import threading
from contextlib import ExitStack, contextmanager
from unittest import SkipTest, mock

import torch
from triton.runtime.interpreter import InterpretedFunction

from tests.support.simulated_gpu import interpreter
from tests.support.simulated_gpu.cuda_api import cuda_api
from tests.support.simulated_gpu.device import SimulatedGpu
from tests.support.simulated_gpu.shortcuts import shortcuts
from tests.support.simulated_gpu.tensors import CudaTensors

CACHING_MODULES = "workers.device", "transformers.utils.import_utils"  # these remember what the machine has


@contextmanager
def simulated_gpu(**options):
    """Takes the options of `SimulatedGpu`. It holds for this thread, and for those that are started within it."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        raise SkipTest("with a real GPU, Triton does not interpret")
    interpreter.install()
    gpu = SimulatedGpu(**options)
    with ExitStack() as stack:
        for patch in [*shortcuts(gpu), *_patches(gpu)]:
            stack.enter_context(patch)
        _forget_the_machine()
        stack.callback(_forget_the_machine)
        gc.freeze()  # loading collects several times, and each would walk the libraries' million objects
        stack.callback(gc.unfreeze)
        stack.enter_context(CudaTensors(gpu))
        yield gpu


def _patches(gpu):
    start_thread, cpu_generator = threading.Thread.start, torch.Generator

    def start(thread):
        run = thread.run

        def run_with_gpu():
            with CudaTensors(gpu):
                run()

        thread.run = run_with_gpu
        start_thread(thread)

    class Generator(cpu_generator):
        def __new__(cls, device="cpu"):
            return cpu_generator()

    return [
        mock.patch.object(gpu, "is_installed", True),
        mock.patch.multiple(torch.cuda, **cuda_api(gpu)),
        mock.patch.object(torch.version, "cuda", "12.8"),
        mock.patch.object(torch, "Generator", Generator),
        mock.patch.object(torch.backends.cuda, "preferred_blas_library"),
        mock.patch.object(InterpretedFunction, "run", lambda *arguments, **options: gpu.launch(*arguments, **options)),
        mock.patch.object(threading.Thread, "start", start),
    ]


def _forget_the_machine():
    for name in CACHING_MODULES:
        for function in list(vars(importlib.import_module(name)).values()):
            if hasattr(function, "cache_clear") and (name.startswith("workers") or "cuda" in function.__name__):
                function.cache_clear()
