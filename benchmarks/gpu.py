"""The engine alone beside its GPU peers, on random weights: `python -m benchmarks.gpu --help`.

It needs no Ray and no download. No token ends an answer, so every engine does the same work.
"""

import multiprocessing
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
HARDWARE = Hardware(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
DTYPE = HARDWARE.weight_config("auto").dtype
Run = Callable[[list[Tokens]], list[Tokens]]


def main(
    shape: Annotated[str, typer.Option(help="Of Llama 3: 8b or 1b; tiny only shows that this runs.")] = "8b",
    engine: Annotated[list[str] | None, typer.Option(help="shardgen, generate, generate_batch or vllm.")] = None,
    scale: Annotated[float, typer.Option(help="Multiplies the number of rows.")] = 1,
) -> None:
    """Greedy, in bfloat16 where the card has it. Each engine warms up on other prompts."""
    names = engine or [name for name in ENGINES if name != "vllm" or find_spec("vllm")]
    rate, bandwidth = _alone(_card_rates)
    card = torch.cuda.get_device_name() if HARDWARE.device.type == "cuda" else "no GPU, so a CPU"
    print(f"{card}, {DTYPE}: {rate / 1e12:.1f} TFLOP/s, {bandwidth / 1e9:.0f} GB/s")
    with tempfile.TemporaryDirectory() as folder:
        _alone(_save_model, shape, folder)
        for workload in GREEDY_WORKLOADS:
            trial = _trial(folder, workload, scale, seed=0)
            roofline = _roofline(trial, rate, bandwidth)
            print(f"\n{workload}: {len(trial.prompts)} rows; roofline {roofline:.2f} s")
            for name in names:
                seconds = _alone(_time, name, _trial(folder, workload, scale / 2, seed=1), trial)
                print(f"{name}: {seconds:.2f} s, {seconds / roofline:.2f} times the roofline", flush=True)


def _alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a process of its own, which has the whole card."""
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


def _card_rates() -> tuple[float, float]:
    """Operations a second in a matrix product, and bytes a second in a copy."""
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


def _time(name: str, warm_up: Trial, trial: Trial) -> float:
    generate = ENGINES[name](trial)
    generate(warm_up.prompts)
    start = time.perf_counter()
    answers = generate(trial.prompts)
    seconds = time.perf_counter() - start
    if [len(answer) for answer in answers] != [trial.max_new_tokens] * len(trial.prompts):
        raise RuntimeError(f"{name} did not give every row its {trial.max_new_tokens} tokens")
    return seconds


def _shardgen(trial: Trial) -> Run:
    # Random weights soon repeat themselves, which would flatter looked-up drafts.
    model = Checkpoint(trial.model)
    engine, info = build_engine(EngineSettings(model, model, speculation="never"), HARDWARE)
    print(f"attention: {info.attention}; cache of {info.cache_tokens:,} tokens")
    print(f"batch_invariant: {info.batch_invariant}", *info.warnings, sep="\n")
    decoding = Decoding(max_new_tokens=trial.max_new_tokens)

    def generate(prompts: list[Tokens]) -> list[Tokens]:
        for row, prompt in enumerate(prompts):
            engine.add(Request(row, prompt, decoding))
        answers = []
        while engine.has_work:
            answers += (result.outcome[0].tokens for result in engine.step())
        return answers

    return generate


def _generate(trial: Trial) -> Run:
    model, decoding = _stock(trial)
    return lambda prompts: generate_padded(model, decoding, prompts, trial.batch)


def _generate_batch(trial: Trial) -> Run:
    model, decoding = _stock(trial)
    decoding.eos_token_id = -1
    # On a GPU it sizes its own cache.
    sizes = None if HARDWARE.is_own_memory else ContinuousBatchingConfig(num_blocks=256, max_batch_tokens=256)
    return lambda prompts: [out.generated_tokens for out in model.generate_batch(prompts, decoding, sizes).values()]


def _stock(trial: Trial) -> tuple[Any, GenerationConfig]:
    model = AutoModelForCausalLM.from_pretrained(trial.model, dtype=DTYPE).to(HARDWARE.device)
    return model, GenerationConfig(do_sample=False, max_new_tokens=trial.max_new_tokens, pad_token_id=0)


def _vllm(trial: Trial) -> Run:
    from vllm import LLM, SamplingParams

    model = LLM(trial.model, enable_prefix_caching=True)
    decoding = SamplingParams(temperature=0, max_tokens=trial.max_new_tokens, ignore_eos=True)

    def generate(prompts: list[Tokens]) -> list[Tokens]:
        results = model.generate([{"prompt_token_ids": prompt} for prompt in prompts], decoding, use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]

    return generate


ENGINES = {"shardgen": _shardgen, "generate": _generate, "generate_batch": _generate_batch, "vllm": _vllm}

if __name__ == "__main__":
    typer.run(main)
