"""Mixtures of experts, and models with recurrent state."""

import pytest

from tests.simulated_gpu.jobs import (
    A100,
    ATTENTION,
    DELTA_NET,
    EXPERTS,
    FUSED,
    H100,
    L4,
    SMALL,
    assert_agrees_with_float32,
    run_job,
    run_without_arithmetic,
    text_requests,
)
from tests.support.engines import random_tokens, requests_for
from tests.support.running import with_slow_decay
from workers.protocol.engine import Checkpoint

pytestmark = pytest.mark.simulated_gpu

REAL_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
ONE_REAL_HEAD = {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


# Each token takes every expert, since rounding could turn the router's choice, and with it a tiny model's logits.
@pytest.mark.parametrize(
    ("family", "sizes", "kernels", "capability"),
    [
        ("qwen3_moe", {"num_experts": 2}, FUSED, H100),
        ("gpt_oss", {"num_local_experts": 2, "head_dim": 64}, ATTENTION, A100),  # with attention sinks
        ("deepseek_v3", REAL_LATENT | {"n_routed_experts": 2, "n_group": 1}, ATTENTION, H100),
        ("llama4_text", {"num_local_experts": 2, "num_experts_per_tok": 2, "head_dim": 128}, ATTENTION, L4),
    ],
    ids=["qwen3_moe", "gpt_oss", "deepseek_v3", "llama4"],
)
def test_experts_agree_with_float32(zoo, family, sizes, kernels, capability):
    path = zoo.path(family, **SMALL, **sizes)
    job = run_job(path, text_requests(family), kernels | EXPERTS, gpu={"capability": capability})
    assert_agrees_with_float32(job, path)


def test_routed_and_shared_experts_in_float32_give_the_oracles_logits(zoo):
    path = zoo.path("qwen2_moe", **SMALL)
    job = run_job(path, text_requests("qwen2_moe"), FUSED | EXPERTS, gpu={"capability": L4}, dtype="float32")
    assert_agrees_with_float32(job, path, 1e-3)


def test_a_delta_net_with_drafts_agrees_with_float32(zoo):
    path = with_slow_decay(zoo.path("qwen3_5_text", **SMALL, linear_num_key_heads=1, linear_num_value_heads=2))
    assistant = Checkpoint(zoo.path(**SMALL, num_hidden_layers=1))
    drafts = {"assistant": assistant, "speculation": "always", "draft_tokens": 2}
    job = run_job(path, text_requests("qwen3_5_text"), ATTENTION | DELTA_NET, **drafts)
    assert job.engine.counters.draft_tokens_accepted < job.engine.counters.draft_tokens
    assert_agrees_with_float32(job, path)


def test_a_delta_net_prefills_a_long_prompt_in_chunks_and_agrees_with_float32(zoo):
    path = with_slow_decay(zoo.path("qwen3_5_text", **SMALL | ONE_REAL_HEAD | {"max_position_embeddings": 96}))
    requests = requests_for([random_tokens(80)], max_new_tokens=3, logprobs=True)
    kernels = ATTENTION | DELTA_NET | {"solve_chunks", "scan_chunks"}
    assert_agrees_with_float32(run_job(path, requests, kernels, gpu={"capability": L4}, chunk_tokens=96), path)


def test_a_delta_net_with_experts_never_waits(zoo):
    kernels = ATTENTION | DELTA_NET | EXPERTS
    run_without_arithmetic(zoo.path("qwen3_next"), text_requests("qwen3_next"), kernels, gpu={"capability": A100})


@pytest.mark.parametrize("family", ["granitemoehybrid", "falcon_h1", "jamba", "mamba"])
def test_other_mixers_never_wait(zoo, family):
    """tests/workers/models/test_recurrent.py has the arithmetic of such mixers in graphs."""
    kernels = ATTENTION - {"attend"} if family == "mamba" else ATTENTION
    run_without_arithmetic(zoo.path(family), text_requests(family), kernels)
