"""Loads the models and sizes everything that the settings leave open."""

from dataclasses import replace

import torch
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from cachelib.layout import BLOCK_SIZE
from workers.engine.engine import Engine
from workers.engine.hardware import Hardware
from workers.engine.scheduler import Scheduler
from workers.engine.sizing import CacheSizing
from workers.messages import EngineInfo, EngineSettings
from workers.models.loading import load_runner
from workers.models.probe import sample_source
from workers.models.quantization_loss import PASSAGE, Text, measure_loss
from workers.models.runner import ModelRunner
from workers.sampling.grammar import Guides
from workers.speculation.assistant import Assistant
from workers.speculation.policy import DraftPolicy, FixedPolicy, MeasuredPolicy, StepCost
from workers.speculation.speculator import Speculator

RECORDINGS_IN_A_STEP = 4
SPEECH_BATCH_DIVISOR = 4  # a recording's cross-attention state is as large as 1,500 tokens'
NOTABLE_LOSS = 0.02


def build_engine(settings: EngineSettings, hardware: Hardware) -> tuple[Engine, EngineInfo]:
    warnings: list[str] = []
    weights, helper = hardware.weight_config(settings.dtype), None
    tokenizer = AutoTokenizer.from_pretrained(settings.tokenizer.name, **settings.tokenizer.options)
    target = load_runner(settings.model, weights, warnings.append, settings.cache_bits)
    if settings.assistant and settings.speculation != "never":
        helper = load_runner(settings.assistant, replace(weights, num_devices=1), warnings.append, settings.cache_bits)
    cache_loss = _check_quantization(settings, target, tokenizer, warnings)
    policy = _policy(settings, target, helper)
    if helper and helper.encoder and target.encoder and helper.encoder.fingerprint == target.encoder.fingerprint:
        target.encoder.share()
        helper.encoder = target.encoder

    speech_positions = target.encoder.speech_positions if target.encoder else 0
    chunk_tokens = settings.chunk_tokens or hardware.chunk_tokens + RECORDINGS_IN_A_STEP * speech_positions
    max_sequences = settings.max_sequences or hardware.max_sequences // (
        SPEECH_BATCH_DIVISOR if speech_positions else 1
    )
    sizing = CacheSizing(settings, hardware, [target, helper] if helper else [target])
    guides, max_scored = (
        Guides(tokenizer, target.vocabulary_size),
        hardware.scored_logit_bytes // (4 * target.vocabulary_size),
    )

    def detokenize(tokens: list[int]) -> str:
        return str(tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def make_engine(cache_bytes: int, policy: DraftPolicy | None = None) -> Engine:
        cache, *others = sizing.make_caches(cache_bytes)
        assistant = Assistant(helper, others[0], chunk_tokens, target.vocabulary_size) if helper else None
        speculator = Speculator(assistant, policy, chunk_tokens, target.vocabulary_size) if policy else None
        return Engine(target, Scheduler(cache, chunk_tokens, max_sequences, max_scored), detokenize, guides, speculator)

    cache_bytes = sizing.total_bytes(max_sequences, make_engine)
    hardware.release_memory()  # of the trial
    engine = make_engine(cache_bytes, policy)
    cache = engine.scheduler.cache
    growth = cache.layout.growth_pages
    return engine, EngineInfo(
        device=str(target.device),
        dtype=target.weights,
        threads=torch.get_num_threads(),
        attention=target.attention,
        model_path=target.path,
        chunk_tokens=chunk_tokens,
        max_sequences=max_sequences,
        cache_tokens=cache.num_pages // growth * BLOCK_SIZE if growth else None,
        cache_loss=cache_loss,
        warnings=tuple(warnings),
    )


def _check_quantization(
    settings: EngineSettings, runner: ModelRunner, tokenizer: PreTrainedTokenizerBase, warnings: list[str]
) -> float | None:
    if settings.cache_bits is None:
        return None
    tokens = tokenizer.encode(PASSAGE, verbose=False)[: runner.context_length]
    loss = measure_loss(
        runner, runner, settings.cache_bits, [Text(tokens, source=sample_source(runner.encoder, tokens))]
    )
    if not loss.expected_rise <= NOTABLE_LOSS:
        warnings.append(
            f"engine.cache_dtype {settings.cache_dtype} raises this model's perplexity by about "
            f"{loss.expected_rise:.1%} on a short text; `shardgen verify` measures it on your rows"
        )
    return loss.expected_rise


def _policy(settings: EngineSettings, target: ModelRunner, assistant: ModelRunner | None) -> DraftPolicy | None:
    if settings.speculation == "auto":
        return MeasuredPolicy(StepCost.measure(target), StepCost.measure(assistant) if assistant else None)
    return FixedPolicy(settings.draft_tokens) if settings.speculation == "always" else None
