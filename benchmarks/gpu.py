"""The engine alone beside its GPU peers, on random weights: `python -m benchmarks.gpu --help`.

It needs no Ray and no download. No token ends an answer, so every engine does the same work.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    GenerationConfig,
    LlamaConfig,
)

from benchmarks.limit import operations_per_token, required_operations
from benchmarks.peers import Tokens, Trial
from benchmarks.peers.stock import generate_padded
from benchmarks.synthetic import VOCABULARY, WORKLOADS, prompts_of, save_tokenizer
from cachelib.prefix import common_prefix_length
from workers.engine.build import build_engine
from workers.engine.hardware import Hardware
from workers.protocol.engine import Checkpoint, EngineSettings
from workers.protocol.requests import Decoding, Request

SHAPE_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {"8b": (4096, 14336, 32, 32, 8), "1b": (2048, 8192, 16, 32, 8), "tiny": (64, 128, 2, 4, 2)}
GREEDY_WORKLOADS = [name for name, workload in WORKLOADS.items() if not workload.temperature]
TIMED_RUNS = 2
HARDWARE = Hardware(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
DTYPE = HARDWARE.weight_config("auto").dtype
Run = Callable[[Trial], list[Tokens]]


def main(
    shape: Annotated[str, typer.Option(help="Of Llama 3: 8b or 1b; tiny only shows that this runs.")] = "8b",
    engine: Annotated[list[str] | None, typer.Option(help="shardgen, generate, generate_batch or vllm.")] = None,
    scale: Annotated[float, typer.Option(help="Multiplies the number of rows.")] = 1,
) -> None:
    """Greedy, in bfloat16 where the GPU has it."""
    names = engine or [name for name in ENGINES if name != "vllm" or find_spec("vllm")]
    rate, bandwidth = _alone(_device_rates)
    gpu = torch.cuda.get_device_name() if HARDWARE.device.type == "cuda" else "no GPU, so a CPU"
    print(f"{gpu}, {DTYPE}: {rate / 1e12:.1f} TFLOP/s, {bandwidth / 1e9:.0f} GB/s")
    with tempfile.TemporaryDirectory() as folder:
        _alone(_save_model, shape, folder)
        trials = {
            name: [_trial(folder, name, scale, seed) for seed in range(1 + TIMED_RUNS)] for name in GREEDY_WORKLOADS
        }
        seconds = {name: _alone(_time, name, folder, trials) for name in names}
        for workload, (_, *timed) in trials.items():
            roofline = statistics.mean(_roofline(trial, rate, bandwidth) for trial in timed)
            print(f"\n{workload}: {len(timed[0].prompts)} rows; roofline {roofline:.2f} s")
            for name, times in seconds.items():
                line = f"{name}: {times[workload]:.2f} s, {times[workload] / roofline:.2f} times the roofline"
                if name != "shardgen" and "shardgen" in seconds:
                    line += f"; shardgen is {times[workload] / seconds['shardgen'][workload]:.2f} times as fast"
                print(line)


def _alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a process of its own, which has the whole GPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _save_model(shape: str, folder: str) -> None:
    sizes = dict(zip(SHAPE_KEYS, SHAPES[shape], strict=True))
    config = LlamaConfig(**sizes, vocab_size=VOCABULARY, max_position_embeddings=4096, eos_token_id=None)
    with HARDWARE.device:
        AutoModelForCausalLM.from_config(config, dtype=DTYPE).save_pretrained(folder)
    save_tokenizer(Path(folder), VOCABULARY)


def _trial(folder: str, workload: str, scale: float, seed: int) -> Trial:
    prompts, new = prompts_of(workload, scale, seed), WORKLOADS[workload].max_new_tokens
    return Trial(folder, prompts, new, end_token=-1, batch=128, scratch=Path(folder))


def _device_rates() -> tuple[float, float]:
    """Operations a second in a matmul, and bytes a second in a copy."""
    side = 8192 if HARDWARE.device.type == "cuda" else 1024
    left, right = torch.randn(2, side, side, dtype=DTYPE, device=HARDWARE.device)
    large = left.repeat(16, 1)

    def seconds(action: Callable[[], torch.Tensor]) -> float:
        return min(timeit.repeat(lambda: action()[0, 0].item(), number=1, repeat=10))

    return 2 * side**3 / seconds(lambda: left @ right), 2 * large.nbytes / seconds(large.clone)


def _roofline(trial: Trial, rate: float, bandwidth: float) -> float:
    """The longer of the linear layers' arithmetic, and reading the weights and unshared keys for each new token."""
    config, new = AutoConfig.from_pretrained(trial.model), trial.max_new_tokens
    operations = required_operations(trial.model, trial.prompts, [[0] * new] * len(trial.prompts))
    shared = common_prefix_length(min(trial.prompts), max(trial.prompts))
    keys = shared + sum(len(prompt) - shared + new / 2 for prompt in trial.prompts)
    values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * keys
    return max(
        operations / rate, new * (sum(operations_per_token(trial.model)) / 2 + values) * DTYPE.itemsize / bandwidth
    )


def _time(name: str, folder: str, trials: dict[str, list[Trial]]) -> dict[str, float]:
    """The mean seconds for each workload. Its first trial is a warm-up, and each has prompts of its own."""
    generate, seconds = ENGINES[name](folder), {}
    for workload, its_trials in trials.items():
        times = []
        for trial in its_trials:
            start = time.perf_counter()
            answers = generate(trial)
            times.append(time.perf_counter() - start)
            if [len(answer) for answer in answers] != [trial.max_new_tokens] * len(trial.prompts):
                raise RuntimeError(f"{name} did not give every row its {trial.max_new_tokens} tokens")
        seconds[workload] = statistics.mean(times[1:])
        print(f"{name}, {workload}: {', '.join(f'{one:.2f}' for one in times)} s", flush=True)
    return seconds


def _shardgen(folder: str) -> Run:
    # Random weights soon repeat themselves, which would flatter looked-up drafts.
    model = Checkpoint(folder)
    engine, info = build_engine(EngineSettings(model, model, speculation="never"), HARDWARE)
    print(f"attention: {info.attention}; KV cache of {info.cache_tokens:,} tokens")
    print(f"batch_invariant: {info.batch_invariant}", *info.warnings, sep="\n")

    def generate(trial: Trial) -> list[Tokens]:
        decoding = Decoding(max_new_tokens=trial.max_new_tokens)
        for row, prompt in enumerate(trial.prompts):
            engine.add(Request(row, prompt, decoding))
        answers = []
        while engine.has_work:
            answers += (result.outcome[0].tokens for result in engine.step())
        return answers

    return generate


def _generate(folder: str) -> Run:
    model = _transformers_model(folder)
    return lambda trial: generate_padded(model, _greedy(trial), trial.prompts, trial.batch)


def _generate_batch(folder: str) -> Run:
    model = _transformers_model(folder)
    # On a GPU it sizes its own KV cache.
    sizes = None if HARDWARE.is_own_memory else ContinuousBatchingConfig(num_blocks=256, max_batch_tokens=256)

    def generate(trial: Trial) -> list[Tokens]:
        results = model.generate_batch(trial.prompts, _greedy(trial, eos_token_id=-1), sizes)
        return [result.generated_tokens for result in results.values()]

    return generate


def _transformers_model(folder: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPE, use_kernels=False).to(HARDWARE.device)


def _greedy(trial: Trial, **options: int) -> GenerationConfig:
    return GenerationConfig(do_sample=False, max_new_tokens=trial.max_new_tokens, pad_token_id=0, **options)


def _vllm(folder: str) -> Run:
    os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")  # or it looks outside the machine
    from vllm import LLM, SamplingParams

    model = LLM(folder, enable_prefix_caching=True)

    def generate(trial: Trial) -> list[Tokens]:
        decoding = SamplingParams(temperature=0, max_tokens=trial.max_new_tokens, ignore_eos=True)
        results = model.generate([{"prompt_token_ids": prompt} for prompt in trial.prompts], decoding, use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]

    return generate


ENGINES = {"shardgen": _shardgen, "generate": _generate, "generate_batch": _generate_batch, "vllm": _vllm}

if __name__ == "__main__":
    typer.run(main)
