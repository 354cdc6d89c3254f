"""Loads the models and sizes everything that the settings leave open."""

from functools import partial

import torch
from transformers import AutoTokenizer

from cachelib.layout import BLOCK_SIZE, blocks_for
from cachelib.manager import CacheManager
from cachelib.storage import PagedStorage
from workers.engine.engine import Engine
from workers.engine.hardware import Hardware
from workers.engine.scheduler import Scheduler
from workers.engine.stopping import Detokenize
from workers.messages import Checkpoint, EngineInfo, EngineSettings, SetupError
from workers.models.loading import load_runner
from workers.models.runner import ModelRunner
from workers.speculation.assistant import Assistant
from workers.speculation.policy import DraftPolicy, FixedPolicy, MeasuredPolicy, StepCost
from workers.speculation.speculator import Speculator

MIB = 1 << 20


def build_engine(settings: EngineSettings, hardware: Hardware) -> tuple[Engine, EngineInfo]:
    warnings: list[str] = []
    load = partial(load_runner, device=hardware.device, dtype=hardware.dtype(settings.dtype), warn=warnings.append)
    target = load(settings.model)
    helper = load(settings.assistant) if settings.assistant and settings.speculation != "never" else None

    chunk_tokens = settings.chunk_tokens or hardware.chunk_tokens
    max_sequences = settings.max_sequences or hardware.max_sequences
    num_blocks = _count_blocks(settings, hardware, [target, helper] if helper else [target], max_sequences)

    def cache_for(runner: ModelRunner) -> CacheManager:
        storage = PagedStorage(runner.layout, num_blocks, runner.device)
        return CacheManager(storage, prefix_sharing=settings.prefix_sharing)

    speculator = None
    if helper:
        assistant = Assistant(helper, cache_for(helper), chunk_tokens, target.vocabulary_size)
        speculator = Speculator(assistant, _policy(settings, target, helper), chunk_tokens)
    scheduler = Scheduler(cache_for(target), chunk_tokens, max_sequences)
    info = EngineInfo(
        device=str(target.device),
        dtype=str(target.layout.dtype).removeprefix("torch."),
        threads=torch.get_num_threads(),
        attention=target.kernels.name,
        model_path=target.path,
        chunk_tokens=chunk_tokens,
        max_sequences=max_sequences,
        cache_tokens=num_blocks * BLOCK_SIZE,
        warnings=tuple(warnings),
    )
    return Engine(target, scheduler, _detokenizer(settings.tokenizer), speculator), info


def _count_blocks(settings: EngineSettings, hardware: Hardware, runners: list[ModelRunner], max_sequences: int) -> int:
    """Target and assistant get equally many blocks, since they hold the same tokens."""
    block_bytes = sum(runner.layout.bytes_per_block for runner in runners)
    if settings.cache_bytes is None:
        usable = (max_sequences + 1) * blocks_for(runners[0].context_length)
        if (num_blocks := min(hardware.default_cache_bytes() // block_bytes, usable)) < 1:
            raise SetupError("the weights leave no memory for the cache; use a larger device or fewer actors on it")
        return num_blocks
    if settings.cache_bytes < block_bytes:
        raise SetupError(
            f"engine.cache_memory is {settings.cache_bytes} bytes, but {BLOCK_SIZE} tokens of this model need "
            f"{block_bytes}; raise it, with a unit such as 2GiB"
        )
    if settings.cache_bytes > (free := hardware.free_bytes()):
        raise SetupError(
            f"engine.cache_memory is {settings.cache_bytes // MIB} MiB, but an actor has {free // MIB} MiB free "
            f"on {hardware.device}; lower it, or set it to auto"
        )
    return settings.cache_bytes // block_bytes


def _policy(settings: EngineSettings, target: ModelRunner, assistant: ModelRunner) -> DraftPolicy:
    if settings.speculation == "always":
        return FixedPolicy(settings.draft_tokens)
    return MeasuredPolicy(StepCost.measure(target), StepCost.measure(assistant))


def _detokenizer(checkpoint: Checkpoint) -> Detokenize:
    tokenizer = AutoTokenizer.from_pretrained(checkpoint.name, **checkpoint.options)
    return lambda tokens: str(tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))
