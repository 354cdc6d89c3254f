"""Dense decoders in bfloat16, with the head sizes of real models."""

from unittest import mock

import pytest

from tests.simulated_gpu.jobs import (
    A100,
    ATTENTION,
    BFLOAT16,
    COARSE,
    DENSE,
    H100,
    L4,
    MILD,
    SMALL,
    assert_agrees_with_float32,
    run_job,
    run_without_arithmetic,
    text_requests,
)
from tests.support.engines import random_tokens, requests_for
from workers.protocol.engine import Checkpoint

pytestmark = pytest.mark.simulated_gpu


@pytest.mark.parametrize(
    ("family", "sizes", "capability"),
    [
        ("llama", {"head_dim": 128, "max_position_embeddings": 256}, H100),  # the probe has cascade attention
        ("llama", {"head_dim": 64, "num_attention_heads": 3, "num_key_value_heads": 1, "hidden_size": 96}, L4),
        ("qwen2", {"head_dim": 64}, A100),  # biases, and a window in one layer
        ("phi3", {}, A100),  # rotates part of each head
        ("gemma2", {"head_dim": 128, "query_pre_attn_scalar": 144}, A100),  # softcap
        ("gemma3_text", {"head_dim": 256, "query_pre_attn_scalar": 256}, H100),
    ],
    ids=["llama", "smollm2", "qwen2", "phi3", "gemma2", "gemma3"],
)
def test_a_fused_model_agrees_with_float32(zoo, family, sizes, capability):
    path = zoo.path(family, **SMALL | sizes)
    matmuls = set() if capability == H100 else {"multiply_tiles"}  # there cuBLAS can be kept batch invariant
    job = run_job(path, text_requests(family), DENSE | matmuls, gpu={"capability": capability})
    assert (job.info.dtype, job.info.batch_invariant) == ("bfloat16", True)
    assert_agrees_with_float32(job, path)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("gpt2", {}),
        ("gemma4_text", {"head_dim": 256, "global_head_dim": 512}),
    ],
    ids=["gpt2", "gemma4"],
)
def test_transformers_layers_agree_with_float32(zoo, family, sizes):
    path = zoo.path(family, **SMALL | sizes)
    job = run_job(path, text_requests(family), ATTENTION | {"store_heads"})
    # Gemma 4 does not scale its scores, so at these head sizes transformers' own bfloat16 is off by 0.25.
    assert_agrees_with_float32(job, path, COARSE if family == "gemma4_text" else BFLOAT16)


def test_layers_that_read_anothers_kv_cache_never_wait(zoo):
    path, kernels = zoo.path("gemma3n_text", **SMALL), ATTENTION | {"store_heads"}
    run_without_arithmetic(path, text_requests("gemma3n_text"), kernels, attention="triton")


@pytest.mark.parametrize("num_devices", [1, 2])
def test_gemma_4s_layers_that_share_a_kv_cache_give_the_oracles_logits(zoo, num_devices):
    layers = {"layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}
    path, attention = zoo.path("gemma4_text", **SMALL | layers), "triton+graphs" if num_devices == 1 else "triton"
    options = {"gpu": {"num_devices": num_devices}, "dtype": "float32", "attention": attention}
    assert_agrees_with_float32(run_job(path, text_requests("gemma4_text")[:3], ATTENTION, **options), path, 1e-3)


@pytest.mark.parametrize(("cache_dtype", "capability"), [("int8", A100), ("int4", H100)])
def test_a_quantized_kv_cache_stays_near_float32(zoo, cache_dtype, capability):
    path = zoo.path("qwen3", **SMALL, head_dim=64)
    options = {"gpu": {"capability": capability}, "cache_dtype": cache_dtype, "warning": "perplexity"}
    job = run_job(path, text_requests("qwen3"), DENSE, **options)
    assert job.engine.scheduler.cache.layout.bits == int(cache_dtype[-1])
    assert_agrees_with_float32(job, path, BFLOAT16 if cache_dtype == "int8" else COARSE)


def test_drafts_a_second_gpu_and_the_blank_steps_before_a_capture_change_no_bit(zoo):
    path, requests = zoo.path(**SMALL), text_requests("llama")
    assistant = Checkpoint(zoo.path(blur=0.01, **SMALL))
    drafts = {"assistant": assistant, "speculation": "always", "draft_tokens": 2}
    drafted = run_job(path, requests, DENSE, gpu={"num_devices": 2}, **drafts)
    assert {launch.device for launch in drafted.gpu.launches if launch.kernel == "attend"} == {0, 1}
    assert 0 < drafted.engine.counters.draft_tokens_accepted < drafted.engine.counters.draft_tokens
    plain = run_job(path, requests, DENSE, gpu={"runs_warm_ups": True}, cache_bytes=None)
    assert drafted.outcomes == plain.outcomes
    assert_agrees_with_float32(drafted, path)


def test_long_contexts_are_split_in_graphs_and_change_no_bit(zoo):
    """With one KV head a segment has 256 keys. The rows share 704 keys, and the first goes on for another segment."""
    path = zoo.path(**MILD, num_attention_heads=2, num_key_value_heads=1, max_position_embeddings=832)
    stem = random_tokens(710)
    requests = requests_for([stem + random_tokens(90, 1), stem], max_new_tokens=4, logprobs=True)
    split = run_job(path, requests, DENSE, chunk_tokens=270)
    with mock.patch("workers.kernels.plan.MAX_PARTIALS", 0):
        unsplit = run_job(path, requests, DENSE, chunk_tokens=900)
    assert split.info.batch_invariant
    assert split.outcomes == unsplit.outcomes
    assert_agrees_with_float32(split, path)


def test_the_default_speculation_times_steps_and_then_never_waits(zoo):
    run_without_arithmetic(zoo.path(), text_requests("llama"), DENSE, speculation="auto")
