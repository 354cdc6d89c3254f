"""Loads the models and sizes everything that the settings leave open."""

from dataclasses import replace

import torch
from transformers import PreTrainedTokenizerBase

from cachelib.layout import BLOCK_SIZE
from workers.engine.detokenizer import Detokenizer
from workers.engine.engine import Engine
from workers.engine.hardware import Hardware
from workers.engine.scheduler import Scheduler
from workers.engine.sizing import CacheSizing
from workers.engine.step import StepLimits
from workers.hub import load_tokenizer
from workers.kernels.choice import load_sampler
from workers.messages import EngineInfo, EngineSettings
from workers.models.loading import load_runner
from workers.models.probe import sample_source
from workers.models.quantization_loss import PASSAGE, Text, measure_loss
from workers.models.runner import ModelRunner
from workers.sampling.grammar import Guides
from workers.sampling.picker import Picker
from workers.sequence import SequenceTable
from workers.speculation.assistant import Assistant
from workers.speculation.policy import DraftPolicy, FixedPolicy, MeasuredPolicy, StepCost
from workers.speculation.speculator import Speculator

RECORDINGS_IN_A_STEP = 4
SPEECH_BATCH_DIVISOR = 4  # a recording's cross-attention state is as large as 1,500 tokens'
NOTABLE_LOSS = 0.02


def build_engine(
    settings: EngineSettings, hardware: Hardware, warnings: list[str] | None = None
) -> tuple[Engine, EngineInfo]:
    """`warnings` gets those of the info, and any that arise while the engine runs."""
    warnings = [] if warnings is None else warnings
    weights, helper = hardware.weight_config(settings.dtype), None
    tokenizer = load_tokenizer(settings.tokenizer)
    target = load_runner(
        settings.model, replace(weights, with_tower=settings.with_images), warnings.append, settings.cache_bits
    )
    if settings.assistant and settings.speculation != "never":
        helper = load_runner(settings.assistant, replace(weights, num_devices=1), warnings.append, settings.cache_bits)
        if target.images:
            warnings.append("model.assistant drafts without seeing images, which changes no answer but gains less")
    cache_loss = _check_quantization(settings, target, tokenizer, warnings)
    policy = _policy(settings, target, helper)
    if helper and helper.encoder and target.encoder and helper.encoder.fingerprint == target.encoder.fingerprint:
        target.encoder.share()
        helper.encoder = target.encoder

    sampler, guides = load_sampler(target.devices[-1], warnings.append), Guides(tokenizer, target.vocabulary_size)
    limits = step_limits(settings, hardware, target)
    sizing = CacheSizing(settings, hardware, [target, helper] if helper else [target])
    detokenize = Detokenizer(tokenizer)

    def make_engine(cache_bytes: int, policy: DraftPolicy | None = None) -> Engine:
        sequences = SequenceTable()
        cache, *others = sizing.make_caches(cache_bytes, sequences.tokens)
        picker = Picker(sampler, guides, sequences)
        assistant = Assistant(helper, others[0], sequences, picker, target.vocabulary_size) if helper else None
        speculator = Speculator(assistant, policy, sequences, target.vocabulary_size) if policy else None
        return Engine(
            target, Scheduler(cache, sequences, replace(limits), target.images), picker, detokenize, speculator
        )

    cache_bytes = sizing.total_bytes(limits.max_running, make_engine)
    hardware.release_memory()  # of the trial
    engine = make_engine(cache_bytes, policy)
    cache = engine.scheduler.cache
    growth = cache.layout.growth_pages
    return engine, EngineInfo(
        device=str(target.device),
        dtype=target.dtype,
        threads=torch.get_num_threads(),
        attention=target.attention,
        model_path=target.path,
        chunk_tokens=limits.chunk_tokens,
        max_sequences=limits.max_sequences,
        cache_tokens=cache.num_pages // growth * BLOCK_SIZE if growth else None,
        cache_loss=cache_loss,
        warnings=tuple(warnings),
        weights=target.weights,
        batch_invariant=target.is_batch_invariant,
        steps_in_flight=limits.max_in_flight,
    )


def step_limits(settings: EngineSettings, hardware: Hardware, runner: ModelRunner) -> StepLimits:
    chunk_tokens, max_sequences = hardware.chunk_tokens, hardware.max_sequences
    if runner.encoder and runner.encoder.speech_positions:
        chunk_tokens += RECORDINGS_IN_A_STEP * runner.encoder.speech_positions
        max_sequences //= SPEECH_BATCH_DIVISOR
    return StepLimits(
        chunk_tokens=settings.chunk_tokens or chunk_tokens,
        max_sequences=settings.max_sequences or max_sequences,
        max_scored=hardware.scored_logit_bytes // (4 * runner.vocabulary_size),
        num_stages=runner.num_devices,
        max_in_flight=runner.num_devices + hardware.steps_ahead,
        min_overlapped_tokens=hardware.min_overlapped_tokens,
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
