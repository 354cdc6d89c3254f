"""Other engines, each run greedily on token ids in a process of its own."""

import importlib
import importlib.util
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

Tokens = list[int]
Generate = Callable[[], list[Tokens]]
THREADS = len(os.sched_getaffinity(0))
CHECKOUT = Path(__file__).parents[2]
OPENVINO_PYTHON = os.environ.get("OPENVINO_PYTHON") or str(CHECKOUT / ".venv/openvino/bin/python")


@dataclass(frozen=True)
class Trial:
    model: str
    prompts: list[Tokens]
    max_new_tokens: int
    end_token: int
    batch: int
    scratch: Path  # for converted weights


@dataclass(frozen=True)
class Measurement:
    seconds: float
    answers: list[Tokens]
    peak_memory_bytes: int


@dataclass(frozen=True)
class Peer:
    library: str
    module: str
    function: str  # loads the model, and returns what is timed
    batches: dict[str, int]  # by workload: the fastest of the sizes tried
    python: str | None = None  # of an environment of its own

    @property
    def is_installed(self) -> bool:
        return Path(self.python).exists() if self.python else importlib.util.find_spec(self.library) is not None

    def measure(self, trial: Trial) -> Measurement:
        # Converting weights takes more memory than running them, so it gets a process too.
        file = trial.scratch / "stage.pickle"
        for stage in (self._convert, self._time):
            file.write_bytes(pickle.dumps((stage, trial)))
            command = [self.python or sys.executable, "-m", __name__, file]
            subprocess.run(command, cwd=CHECKOUT, stdout=sys.stderr, check=True)
        return pickle.loads(file.read_bytes())

    def _convert(self, trial: Trial) -> None:
        if convert := getattr(importlib.import_module(f"{__name__}.{self.module}"), "convert", None):
            convert(trial)

    def _time(self, trial: Trial) -> Measurement:
        generate = getattr(importlib.import_module(f"{__name__}.{self.module}"), self.function)(trial)
        start = time.perf_counter()
        answers = generate()
        seconds = time.perf_counter() - start
        cut = [
            answer[: answer.index(trial.end_token) + 1] if trial.end_token in answer else answer for answer in answers
        ]
        return Measurement(seconds, cut, _peak_memory_bytes())


def _peak_memory_bytes() -> int:
    """Of this program alone: `getrusage` also counts the parent that it was forked from."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


ALL_ROWS = {"label": 256, "solve": 256, "long": 256}
PEERS = {
    "openvino": Peer("openvino_genai", "ov", "load", ALL_ROWS, OPENVINO_PYTHON),
    "openvino-unquantized": Peer("openvino_genai", "ov", "load_unquantized", ALL_ROWS, OPENVINO_PYTHON),
    "generate": Peer("transformers", "stock", "padded_batches", {"label": 16, "solve": 32, "long": 1}),
    "generate_batch": Peer("transformers", "stock", "continuous_batches", {"label": 32, "solve": 32, "long": 4}),
    "ctranslate2": Peer("ctranslate2", "ctranslate", "load", {"label": 32, "solve": 32, "long": 1}),
    "llama.cpp": Peer("llama_cpp", "llama", "load", {"label": 32, "solve": 32, "long": 1}),
    "llama.cpp-q8": Peer("llama_cpp", "llama", "load_q8", {"label": 32, "solve": 32, "long": 1}),
}
