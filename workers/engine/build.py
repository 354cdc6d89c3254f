"""Loads the models, and sizes the KV cache and all else that the settings leave open."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from transformers import PreTrainedTokenizerBase

from cachelib.layout import BLOCK_SIZE, CacheLayout
from cachelib.manager import CacheManager
from cachelib.storage import PagedStorage
from cachelib.tokens import TokenTable
from workers.checkpoints.config import is_encoder
from workers.checkpoints.hub import load_tokenizer
from workers.checks.kernels import load_sampler
from workers.checks.quantization import PASSAGE, Text, measure_loss
from workers.device import is_fatal
from workers.engine.detokenizer import Detokenizer
from workers.engine.encoding import EncoderEngine
from workers.engine.engine import Engine
from workers.engine.hardware import Hardware
from workers.engine.scheduler import Scheduler
from workers.engine.step import StepLimits
from workers.kernels.sampler import TorchSampler
from workers.loading import load_encoder, load_runner, usable_kernels
from workers.models.encoders.image_cache import MAX_KEPT_BYTES
from workers.models.reference import FIRST_ORDINARY_TOKEN, sample_encoder_input
from workers.models.runners.base import ModelRunner, Runner
from workers.models.weights.load import load_config
from workers.protocol.engine import EngineInfo, EngineSettings, FatalCudaError, SetupError
from workers.protocol.requests import Choices, Decoding, Request
from workers.sampling.grammar import Guides
from workers.sampling.picker import Picker
from workers.sequence import SequenceTable
from workers.speculation.assistant import Assistant
from workers.speculation.policy import DraftPolicy, FixedPolicy, MeasuredPolicy, StepCost
from workers.speculation.speculator import Speculator

RECORDINGS_IN_A_STEP = 4
SPEECH_BATCH_DIVISOR = 4  # a recording's cross-attention state is as large as 1,500 tokens'
ENCODER_BATCH_FACTOR = 4  # its rows are done in one step, so an actor must hold more of them
NOTABLE_LOSS = 0.02

# For sizing the KV cache.
MIB = 1 << 20
TYPICAL_TOKENS = 512  # decides only how two models with unlike state split the memory
SHARED_MEMORY_SHARE = 0.5  # of a CPU's free memory
TRIAL_SHARE = 0.25  # of a GPU's, for the KV cache of the trial that measures the peak
AUTO_DRAFT_TOKENS = 1  # for each row of a full step; longer drafts pay only in steps with fewer rows
OWN_MEMORY_SHARE, PEAK_MARGIN = 0.95, 1.5  # the rest is for fragmentation, graphs, and steps unlike the trial's


def build_engine(
    settings: EngineSettings, hardware: Hardware, warnings: list[str] | None = None
) -> tuple[Engine, EngineInfo]:
    """`warnings` gets those of the info, and any that arise while the engine runs."""
    warnings = [] if warnings is None else warnings
    with _naming_fatal_errors():
        return assemble_engine(settings, hardware, *load_runners(settings, hardware, warnings.append), warnings)


def build_any_engine(
    settings: EngineSettings, hardware: Hardware, warnings: list[str] | None = None
) -> tuple[Engine | EncoderEngine, EngineInfo]:
    """As `build_engine`, but the checkpoint may be an encoder with a head."""
    warnings = [] if warnings is None else warnings
    if not (settings.model.head and is_encoder(load_config(settings.model))):
        return build_engine(settings, hardware, warnings)
    with _naming_fatal_errors():
        runner = load_encoder(settings.model, hardware.weight_config(settings.dtype), warnings.append, settings.kernels)
    limits = StepLimits(
        chunk_tokens=settings.chunk_tokens or hardware.chunk_tokens,
        max_sequences=settings.max_sequences or hardware.max_sequences * ENCODER_BATCH_FACTOR,
        max_in_flight=1 + hardware.steps_ahead,
    )
    return EncoderEngine(runner, limits), _info(settings, runner, limits, warnings)


def _info(settings: EngineSettings, runner: Runner, limits: StepLimits, warnings: list[str]) -> EngineInfo:
    return EngineInfo(
        device=str(runner.device),
        dtype=runner.dtype,
        threads=torch.get_num_threads(),
        attention=runner.attention,
        model_path=runner.path,
        chunk_tokens=limits.chunk_tokens,
        max_sequences=limits.max_sequences,
        cache_tokens=None,
        warnings=tuple(dict.fromkeys(warnings)),
        weights=runner.weights,
        steps_in_flight=limits.max_in_flight,
        kernels=settings.kernels,
    )


@contextmanager
def _naming_fatal_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_fatal(error):
            raise FatalCudaError(str(error).strip().partition("\n")[0]) from error
        raise


def load_runners(
    settings: EngineSettings, hardware: Hardware, warn: Callable[[str], None]
) -> tuple[ModelRunner, ModelRunner | None]:
    """The target, and the assistant if the settings use one."""
    weights = hardware.weight_config(settings.dtype)
    load = partial(load_runner, warn=warn, cache_bits=settings.cache_bits, kernels=settings.kernels)
    target = load(settings.model, replace(weights, with_tower=settings.with_images))
    if not settings.assistant or settings.speculation == "never":
        return target, None
    if target.images:
        warn("model.assistant drafts without seeing images, which changes no answer but gains less")
    return target, load(settings.assistant, replace(weights, num_devices=1))


def assemble_engine(
    settings: EngineSettings,
    hardware: Hardware,
    target: ModelRunner,
    draft_model: ModelRunner | None,
    warnings: list[str],
) -> tuple[Engine, EngineInfo]:
    """Builds an engine with a KV cache of its own around runners that are loaded already."""
    tokenizer = load_tokenizer(settings.tokenizer)
    cache_loss = _check_quantization(settings, target, tokenizer, warnings)
    policy = _policy(settings, target, draft_model)
    if draft_model:
        _share_equal_encoder(target, draft_model)

    is_torch = usable_kernels(settings.kernels, target.device, warnings.append) == "torch"
    sampler = TorchSampler() if is_torch else load_sampler(target.devices[-1], warnings.append)
    guides = Guides(tokenizer, target.vocabulary_size)
    limits = step_limits(settings, hardware, target)
    sizing = CacheSizing(settings, hardware, [target, draft_model] if draft_model else [target])
    detokenize = Detokenizer(tokenizer)

    def make_engine(cache_bytes: int, policy: DraftPolicy | None) -> Engine:
        sequences = SequenceTable()
        cache, *others = sizing.make_caches(cache_bytes, sequences.tokens)
        picker = Picker(sampler, guides, sequences)
        assistant = (
            Assistant(draft_model, others[0], sequences, picker, target.vocabulary_size) if draft_model else None
        )
        speculator = Speculator(assistant, policy, sequences, target.vocabulary_size) if policy else None
        return Engine(
            target, Scheduler(cache, sequences, replace(limits), target.images), picker, detokenize, speculator
        )

    cache_bytes = sizing.total_bytes(limits.max_running, make_engine)
    hardware.release_memory()  # of the trial
    engine = make_engine(cache_bytes, policy)
    cache = engine.scheduler.cache
    growth = cache.layout.growth_pages
    return engine, replace(
        _info(settings, target, limits, warnings),
        cache_tokens=cache.num_pages // growth * BLOCK_SIZE if growth else None,
        cache_loss=cache_loss,
        batch_invariant=target.is_batch_invariant and not settings.model.head and not isinstance(sampler, TorchSampler),
    )


def _share_equal_encoder(target: ModelRunner, assistant: ModelRunner) -> None:
    """As with Distil-Whisper and its teacher. Each recording is then encoded once."""
    if target.encoder and assistant.encoder and assistant.encoder.fingerprint == target.encoder.fingerprint:
        target.encoder.share()
        assistant.encoder = target.encoder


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
        runner, runner, settings.cache_bits, [Text(tokens, encoder_input=sample_encoder_input(runner.encoder, tokens))]
    )
    if not loss.expected_rise <= NOTABLE_LOSS:
        warnings.append(
            f"engine.cache_dtype {settings.cache_dtype} raises this model's perplexity by about "
            f"{loss.expected_rise:.1%} on a short text; `shardgen verify` measures it on your rows"
        )
    return loss.expected_rise


def _policy(settings: EngineSettings, target: ModelRunner, assistant: ModelRunner | None) -> DraftPolicy | None:
    if settings.model.head:
        return None
    if settings.speculation == "auto":
        return MeasuredPolicy(StepCost.measure(target), StepCost.measure(assistant) if assistant else None)
    return FixedPolicy(settings.draft_tokens) if settings.speculation == "always" else None


class CacheSizing:
    """Target and assistant hold the same sequences, so each gets room for equally many."""

    def __init__(self, settings: EngineSettings, hardware: Hardware, runners: list[ModelRunner]) -> None:
        self._settings, self._hardware, self._target = settings, hardware, runners[0]
        self._layouts = [replace(runner.layout, bits=settings.cache_bits) for runner in runners]

    def total_bytes(self, max_running: int, make_engine: Callable[[int, DraftPolicy | None], Engine]) -> int:
        """`make_engine` takes a total, and serves for a trial."""
        hardware, free = self._hardware, self._hardware.free_bytes()
        if (asked := self._settings.cache_bytes) is not None:
            if asked > free:
                raise SetupError(
                    f"engine.cache_memory is {asked // MIB} MiB, but an actor has {free // MIB} MiB free "
                    f"on {hardware.device}; lower it, or set it to auto"
                )
            return asked
        # A draft holds several recurrent states at once, and idle pages keep prefixes.
        longest_rows = (self._row_bytes(layout, self._target.context_length) for layout in self._layouts)
        usable = 4 * (max_running + 1) * sum(longest_rows)
        if not hardware.is_own_memory:
            return min(int(free * SHARED_MEMORY_SHARE), usable)
        least = min(int(free * TRIAL_SHARE), usable)
        num_drafts = {"never": 0, "auto": AUTO_DRAFT_TOKENS}.get(
            self._settings.speculation, self._settings.draft_tokens
        )
        trial = make_engine(least, FixedPolicy(num_drafts) if num_drafts else None)
        peak = hardware.peak_bytes(lambda: run_fullest_steps(trial, num_drafts))
        if images := self._target.images:
            peak += hardware.peak_bytes(images.run_largest) + MAX_KEPT_BYTES
        return min(max(int(free * OWN_MEMORY_SHARE - peak * PEAK_MARGIN), least), usable)

    def make_caches(self, total: int, tokens: TokenTable) -> list[CacheManager]:
        shares = [self._row_bytes(layout, TYPICAL_TOKENS) for layout in self._layouts]
        caches = []
        for layout, share in zip(self._layouts, shares, strict=True):
            size = total * share // sum(shares)
            if size < (least := self._row_bytes(layout, BLOCK_SIZE)):
                is_asked = self._settings.cache_bytes is not None
                raise SetupError(
                    f"the KV cache has {total:,} bytes, but one short row needs {least * sum(shares) // share:,}; "
                    + ("raise engine.cache_memory, with a unit such as 2GiB" if is_asked else "use a larger device")
                )
            storage = PagedStorage(layout, size // layout.page_bytes, self._hardware.device)
            caches.append(CacheManager(storage, tokens, prefix_sharing=self._settings.prefix_sharing))
        return caches

    def _row_bytes(self, layout: CacheLayout, tokens: int) -> int:
        encoder = self._target.encoder
        return layout.pages_for(tokens, (encoder.speech_positions or tokens) if encoder else 0) * layout.page_bytes


def run_fullest_steps(engine: Engine, num_drafts: int) -> None:
    """As many tokens, rows and drafts as steps may have, sampled in the costliest way; then as many scored tokens."""
    runner, limits, draw = engine.runner, engine.scheduler.limits, random.Random(0)

    def run(prompts: list[list[int]], decoding: Decoding, choices: Choices | None = None) -> None:
        for row, tokens in enumerate(prompts):
            encoder_input = sample_encoder_input(runner.encoder, tokens)
            prompt, encoder_inputs = (tokens[:1], (encoder_input,)) if encoder_input else (tokens, ())
            engine.add(Request(row, prompt, decoding, choices=choices, encoder_inputs=encoder_inputs))
        while engine.has_work:
            engine.advance()

    def noise(length: int) -> list[int]:
        return draw.choices(range(runner.vocabulary_size), k=min(length, runner.context_length // 2))

    # A prompt is (first, forced, ..., first), and its answer starts with `forced`. So a draft is found in the prompt.
    forced, length = FIRST_ORDINARY_TOKEN, max(limits.chunk_tokens // limits.max_sequences - 3, num_drafts)
    prompts = [[first, forced, *noise(length), first] for (first,) in (noise(1) for _ in range(limits.max_running))]
    sampled = Decoding(temperature=1, top_p=0.9, presence_penalty=1, logprobs=True, top_logprobs=1)
    run(prompts, replace(sampled, max_new_tokens=num_drafts + 2, logit_bias=((forced, 100.0),)))

    option = noise(min(limits.max_scored, limits.chunk_tokens))
    num_rows = math.ceil(min(limits.max_scored, limits.chunk_tokens) / len(option))
    run([noise(1) for _ in range(num_rows)], Decoding(max_new_tokens=1), Choices((tuple(option),)))
