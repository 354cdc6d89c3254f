"""Loads the models and sizes everything that the settings leave open."""

from dataclasses import replace
from functools import partial

import torch
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from cachelib.layout import BLOCK_SIZE, CacheLayout
from cachelib.manager import CacheManager
from cachelib.storage import PagedStorage
from workers.engine.engine import Engine
from workers.engine.hardware import Hardware
from workers.engine.scheduler import Scheduler
from workers.messages import EngineInfo, EngineSettings, SetupError
from workers.models.loading import load_runner
from workers.models.probe import sample_source
from workers.models.quantization_loss import PASSAGE, Text, measure_loss
from workers.models.runner import ModelRunner
from workers.sampling.grammar import Guides
from workers.speculation.assistant import Assistant
from workers.speculation.policy import DraftPolicy, FixedPolicy, MeasuredPolicy, StepCost
from workers.speculation.speculator import Speculator

MIB = 1 << 20
TYPICAL_TOKENS = 512  # decides only how two models with unlike state split the memory
RECORDINGS_IN_A_STEP = 4
SPEECH_BATCH_DIVISOR = 4  # a recording's cross-attention state is as large as 1,500 tokens'
NOTABLE_LOSS = 0.02


def build_engine(settings: EngineSettings, hardware: Hardware) -> tuple[Engine, EngineInfo]:
    warnings: list[str] = []
    load = partial(load_runner, device=hardware.device, dtype=hardware.dtype(settings.dtype), warn=warnings.append)
    tokenizer = AutoTokenizer.from_pretrained(settings.tokenizer.name, **settings.tokenizer.options)
    target = load(settings.model)
    helper = load(settings.assistant) if settings.assistant and settings.speculation != "never" else None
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
    cache, *others = _make_caches(settings, hardware, [target, helper] if helper else [target], max_sequences)
    assistant = Assistant(helper, others[0], chunk_tokens, target.vocabulary_size) if helper else None
    speculator = Speculator(assistant, policy, chunk_tokens, target.vocabulary_size) if policy else None
    growth = cache.layout.growth_pages
    info = EngineInfo(
        device=str(target.device),
        dtype=str(target.layout.dtype).removeprefix("torch."),
        threads=torch.get_num_threads(),
        attention=target.attention,
        model_path=target.path,
        chunk_tokens=chunk_tokens,
        max_sequences=max_sequences,
        cache_tokens=cache.num_pages // growth * BLOCK_SIZE if growth else None,
        cache_loss=cache_loss,
        warnings=tuple(warnings),
    )

    def detokenize(tokens: list[int]) -> str:
        return str(tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    scheduler = Scheduler(
        cache, chunk_tokens, max_sequences, hardware.scored_logit_bytes // (4 * target.vocabulary_size)
    )
    return Engine(target, scheduler, detokenize, Guides(tokenizer, target.vocabulary_size), speculator), info


def _make_caches(
    settings: EngineSettings, hardware: Hardware, runners: list[ModelRunner], max_sequences: int
) -> list[CacheManager]:
    """Target and assistant hold the same sequences, so each gets room for equally many."""
    layouts = [replace(runner.layout, bits=settings.cache_bits) for runner in runners]
    encoder, context = runners[0].encoder, runners[0].context_length

    def row_bytes(layout: CacheLayout, tokens: int) -> int:
        return layout.pages_for(tokens, (encoder.speech_positions or tokens) if encoder else 0) * layout.page_bytes

    total = settings.cache_bytes
    if total is None:
        # A draft holds several recurrent states at once, and idle pages keep prefixes.
        usable = 4 * (max_sequences + 1) * sum(row_bytes(layout, context) for layout in layouts)
        total = min(hardware.default_cache_bytes(), usable)
    elif total > (free := hardware.free_bytes()):
        raise SetupError(
            f"engine.cache_memory is {total // MIB} MiB, but an actor has {free // MIB} MiB free "
            f"on {hardware.device}; lower it, or set it to auto"
        )
    shares = [row_bytes(layout, TYPICAL_TOKENS) for layout in layouts]
    caches = []
    for layout, share in zip(layouts, shares, strict=True):
        own = total * share // sum(shares)
        if own < (least := row_bytes(layout, BLOCK_SIZE)):
            raise SetupError(
                f"the cache has {total:,} bytes, but one short row needs {least * sum(shares) // share:,}; "
                + (
                    "raise engine.cache_memory, with a unit such as 2GiB"
                    if settings.cache_bytes
                    else "use a larger device"
                )
            )
        storage = PagedStorage(layout, own // layout.page_bytes, hardware.device)
        caches.append(CacheManager(storage, prefix_sharing=settings.prefix_sharing))
    return caches


def _check_quantization(
    settings: EngineSettings, runner: ModelRunner, tokenizer: PreTrainedTokenizerBase, warnings: list[str]
) -> float | None:
    if settings.cache_bits is None:
        return None
    tokens = tokenizer.encode(PASSAGE, verbose=False)[: runner.context_length]
    loss = measure_loss(runner, settings.cache_bits, [Text(tokens, source=sample_source(runner.encoder, tokens))])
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
