"""OpenVINO GenAI's continuous batching, with 16-bit weights and its prefix cache."""

import os
import subprocess
import sys
from pathlib import Path

os.environ.update(CI="true", NNCF_CI="1")  # no telemetry

import numpy as np
import openvino
import openvino_genai as genai

from benchmarks.peers import Generate, Tokens, Trial

FILES = ("generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors", "config.json")
STEP_TOKENS, CACHE_GIB, LONG_PREFIX = 512, 3, 256


def convert(trial: Trial) -> None:
    if (folder := trial.scratch / "openvino").exists():
        return
    from huggingface_hub import hf_hub_download

    source = Path(trial.model)
    if not source.is_dir():
        source = Path([hf_hub_download(trial.model, file) for file in FILES][-1]).parent
    options = ["--model", source, "--task", "text-generation-with-past", "--weight-format", "fp16"]
    subprocess.run([Path(sys.executable).with_name("optimum-cli"), "export", "openvino", *options, folder], check=True)


def load(trial: Trial) -> Generate:
    """Its defaults: the arithmetic that it picks for this CPU, and a KV cache in 8 bits."""
    return _load(trial, {})


def load_unquantized(trial: Trial) -> Generate:
    """With the KV cache in the dtype of its arithmetic."""
    precision = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    return _load(trial, {"KV_CACHE_PRECISION": precision, "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0})


def _load(trial: Trial, properties: dict[str, str | int]) -> Generate:
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.enable_prefix_caching = CACHE_GIB, True
    scheduler.max_num_batched_tokens, scheduler.max_num_seqs = STEP_TOKENS, trial.batch
    pipeline = genai.ContinuousBatchingPipeline(trial.scratch / "openvino", scheduler, "CPU", properties)

    def generate(prompts: list[Tokens], max_new_tokens: int) -> list[Tokens]:
        config = genai.GenerationConfig()
        config.max_new_tokens, config.apply_chat_template = max_new_tokens, False
        config.eos_token_id, config.stop_token_ids = trial.end_token, {trial.end_token}
        tensors = [openvino.Tensor(np.array([prompt], dtype=np.int64)) for prompt in prompts]
        return [list(result.m_generation_ids[0]) for result in pipeline.generate(tensors, [config] * len(prompts))]

    generate([[7 + row] * 40 for row in range(4)], 4)  # it compiles kernels on first use
    # Rows that start together do not share a prefix, so one goes first and fills the prefix cache.
    prompts = trial.prompts
    shares_prefix = all(prompt[:LONG_PREFIX] == prompts[0][:LONG_PREFIX] for prompt in prompts)
    groups = [prompts[:1], prompts[1:]] if shares_prefix else [prompts]
    return lambda: [answer for group in groups if group for answer in generate(group, trial.max_new_tokens)]
