"""Experts and gated delta nets on the CPU, beside `generate`.

The weights are random, and have a real model's layer sizes. There are fewer layers, and the vocabulary is cut in the
same proportion, so that the head keeps its share of the work.
"""

import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Annotated

import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from benchmarks.limit import peak_rates
from benchmarks.peers.stock import generate_padded
from benchmarks.synthetic import prompts_of, save_tokenizer
from workers.engine.build import build_engine
from workers.engine.hardware import Hardware
from workers.protocol.engine import Checkpoint, EngineSettings
from workers.protocol.requests import Decoding, Request

CONFIGS = {
    "experts": {  # 2 of the 48 layers of Qwen3-30B-A3B
        "model_type": "qwen3_moe",
        "num_hidden_layers": 2,
        "vocab_size": 151_936 * 2 // 48,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "delta-net": {  # 4 of the 24 layers of Qwen3.5-0.8B
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 4,
        "vocab_size": 248_320 * 4 // 24,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
}
NUM_ROWS_SCALE = 1 / 8  # of the synthetic `solve`: 128 rows, a CPU's full batch


def speed(
    command: typer.Context,
    new_tokens: int = 32,
    batch: Annotated[list[int] | None, typer.Option(help="For generate; 128 by default.")] = None,
    repeats: int = 3,
) -> None:
    """Greedy, the engines in turn; `generate` is in float32. Run it while the machine does nothing else."""
    config = AutoConfig.for_model(**CONFIGS[str(command.info_name)], eos_token_id=None, max_position_embeddings=1024)
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        save_tokenizer(Path(folder), config.vocab_size)
        # Random weights soon repeat themselves, which would flatter looked-up drafts.
        settings = EngineSettings(Checkpoint(folder), Checkpoint(folder), speculation="never")
        engine, info = build_engine(settings, Hardware(torch.device("cpu")))
        stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    print(f"attention: {info.attention}", *info.warnings, sep="\n")

    prompts = [[token % config.vocab_size for token in prompt] for prompt in prompts_of("solve", NUM_ROWS_SCALE)]
    decoding = GenerationConfig(do_sample=False, max_new_tokens=new_tokens, pad_token_id=0)
    seconds: dict[str, list[float]] = {}
    for _ in range(repeats):
        engine.scheduler.reset()  # or it would find the prompts computed
        start, computed_before = time.perf_counter(), engine.counters.prompt_tokens_computed
        for row, prompt in enumerate(prompts):
            engine.add(Request(row, prompt, Decoding(max_new_tokens=new_tokens)))
        ours = {}
        while engine.has_work:
            ours |= {result.row: result.outcome[0].tokens for result in engine.step()}
        seconds.setdefault("shardgen", []).append(time.perf_counter() - start)
        for size in batch or [128]:
            start = time.perf_counter()
            theirs = generate_padded(stock, decoding, prompts, size)
            seconds.setdefault(f"generate (batch {size})", []).append(time.perf_counter() - start)

    in_layers, in_head = _operations_per_token(stock)
    num_tokens = engine.counters.prompt_tokens_computed - computed_before + len(prompts) * (new_tokens - 1)
    limit = (in_layers * num_tokens + in_head * len(prompts) * new_tokens) / peak_rates()[info.dtype]
    num_equal = sum(ours[row] == tokens for row, tokens in enumerate(theirs))
    print(f"{len(prompts)} rows, {num_equal} with equal tokens; limit {limit:.1f} s")
    for name, times in seconds.items():
        print(f"{name}: {median(times):.1f} s, {median(times) / limit:.2f} times the limit")


def _operations_per_token(model: PreTrainedModel) -> tuple[float, int]:
    """In the layers' matrices, of which a token takes only its chosen experts, and in the head."""
    config, in_layers = model.config, 0.0
    for name, weight in model.base_model.layers.named_parameters():
        if ".experts." in name:
            in_layers += weight.numel() * config.num_experts_per_tok / config.num_experts
        elif weight.ndim == 2:
            in_layers += weight.numel()
    return 2 * in_layers, 2 * model.get_output_embeddings().weight.numel()
