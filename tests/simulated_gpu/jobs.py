"""Runs a small job from `build_engine` to its answers on a simulated GPU, and checks what every such job must do."""

from dataclasses import dataclass, replace

import torch

from tests.support import oracle, vision
from tests.support.engines import family_requests, outcomes
from tests.support.simulated_gpu import simulated_gpu
from workers.engine.build import build_engine
from workers.engine.hardware import Hardware
from workers.protocol.engine import Checkpoint, EngineSettings
from workers.protocol.requests import Choices, Decoding, RowError

A100, L4, H100 = (8, 0), (8, 9), (9, 0)
MILD = {"initializer_range": 0.1}  # with the zoo's larger weights, bfloat16's rounding grows from layer to layer
SMALL = MILD | {"max_position_embeddings": 48}  # which shortens the load checks, and leaves out cascade attention
# Allowed errors of a log-probability. The largest measured are 0.04 for bfloat16 and int8, and 0.32 for fp8 and int4.
BFLOAT16, COARSE = 0.1, 0.5
ATTENTION = {"attend", "sample", "log_totals"}
FUSED = ATTENTION | {"rotate_and_store_heads", "add_and_norm_rows"}
DENSE = FUSED | {"gate_rows"}
DELTA_NET = {"apply_delta_rule"}
EXPERTS = {"sort_pairs", "multiply_by_experts", "sum_pairs"}

NUM_GREEDY = 5
SAMPLED = Decoding(
    max_new_tokens=3,
    n=2,
    temperature=0.8,
    top_p=0.9,
    top_k=20,
    presence_penalty=1,
    repetition_penalty=1.1,
    no_repeat_ngram_size=2,
    logit_bias=((5, 1.0),),
    logprobs=True,
    top_logprobs=2,
)


@dataclass
class Job:
    gpu: object  # with the records of the job alone, not of loading
    engine: object
    info: object
    requests: list
    outcomes: list


def text_requests(family):
    """Greedy rows that share prefixes, and then a row for each other way of decoding."""
    greedy = family_requests(family, max_new_tokens=3, logprobs=True)
    others = [
        replace(greedy[2], decoding=SAMPLED),
        replace(greedy[2], decoding=Decoding(max_new_tokens=2, num_beams=2)),
        replace(greedy[2], choices=Choices(((5, 6), (5, 7, 8), (9,)))),
    ]
    return [replace(request, row=row) for row, request in enumerate([*greedy, *others])]


def run_job(path, requests, kernels, *, attention="triton+graphs", gpu=None, warning=None, **settings):
    """`kernels` must all run. `gpu` has options of the simulator, and `warning` is part of the only one expected."""
    defaults = {"max_sequences": 4, "chunk_tokens": 48, "speculation": "never", "cache_bytes": 8 << 20}
    settings, warnings = EngineSettings(Checkpoint(path), Checkpoint(path), **defaults | settings), []
    with simulated_gpu(**gpu or {}) as device:
        engine, info = build_engine(settings, Hardware(torch.device("cuda", 0), 1.0, device.num_devices), warnings)
        device.forget()
        found = outcomes(engine, requests)

    assert [text for text in warnings if not (warning and warning in text)] == []
    assert (info.device, engine.runner.attention) == ("cuda:0", attention)
    assert [outcome for outcome in found if isinstance(outcome, RowError)] == []
    assert kernels - device.kernels == set(), device.kernels
    assert (device.num_replays > 0) == attention.endswith("+graphs")
    assert_waits_only_to_capture(device)
    return Job(device, engine, info, requests, found)


def run_without_arithmetic(path, requests, kernels, *, gpu=None, **options):
    """It is cheap, so it also has the trial that sizes the KV cache."""
    return run_job(path, requests, kernels, gpu={"runs_kernels": False, **(gpu or {})}, cache_bytes=None, **options)


def assert_waits_only_to_capture(gpu):
    """A graph is captured when a step first needs it, between two synchronizations."""
    assert {wait for wait in gpu.waits if wait.reason != "synchronize"} == set()
    assert len(gpu.waits) == 2 * gpu.num_captures


def assert_agrees_with_float32(job, path, allowed=BFLOAT16):
    for request, (sample,) in zip(job.requests[:NUM_GREEDY], job.outcomes, strict=False):
        logits = oracle.all_logits(path, [*request.prompt, *sample.tokens[:-1]], *request.encoder_inputs)
        assert_is_greedy(sample, logits[-len(sample.tokens) :].log_softmax(-1), allowed)


def assert_images_agree_with_float32(job, path, rows, allowed=BFLOAT16):
    for parts, (sample,) in zip(rows, job.outcomes, strict=True):
        assert_is_greedy(sample, vision.plain_logprobs(path, parts, sample.tokens), allowed)


def assert_is_greedy(sample, logprobs, allowed):
    """Rounding may turn a near tie, so the oracle follows the sample's own tokens."""
    chosen = logprobs[range(len(sample.tokens)), list(sample.tokens)]
    torch.testing.assert_close(torch.tensor(sample.logprobs), chosen, atol=allowed, rtol=0)
    torch.testing.assert_close(chosen, logprobs.max(-1).values, atol=2 * allowed, rtol=0)
