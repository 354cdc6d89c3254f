"""On PYTHONPATH, gives simulated GPUs to each Ray actor that Ray gave GPUs. See `command.py` beside this folder."""

import os
import sys
from contextlib import ExitStack


class Installer:
    """It waits for the engine's import, since most of Ray's processes never need torch."""

    def __init__(self):
        self._for_good = ExitStack()

    def find_spec(self, name, path=None, target=None):
        if name == "workers.service" and (visible := os.environ.get("CUDA_VISIBLE_DEVICES")):
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            os.environ["TRITON_INTERPRET"] = "1"
            from tests.support.simulated_gpu import simulated_gpu

            self._for_good.enter_context(simulated_gpu(num_devices=len(visible.split(","))))


installer = Installer()
sys.meta_path = [installer, *sys.meta_path]
