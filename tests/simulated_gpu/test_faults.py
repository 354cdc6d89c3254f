"""What can go wrong on a GPU node while a model loads."""

import sysconfig
from unittest import mock

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.commands import invoke
from tests.support.engines import generate, random_tokens
from tests.support.oracle import greedy
from tests.support.quantized import quantized
from tests.support.simulated_gpu import simulated_gpu
from workers.checks import doctor
from workers.checks import kernels as checks
from workers.engine.build import build_engine
from workers.engine.hardware import Hardware
from workers.models.weights.load import WeightConfig, load_model
from workers.protocol.engine import Checkpoint, EngineSettings, FatalCudaError
from workers.verification.reference import load_reference

pytestmark = pytest.mark.simulated_gpu

GPU = torch.device("cuda", 0)
ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered"
PROMPT = random_tokens(9)


@pytest.fixture(autouse=True)
def _unchecked_sampler():
    checks._checked_kernel.cache_clear()


def build(path, warnings=None, **settings):
    settings = {"speculation": "never", "cache_bytes": 1 << 20} | settings
    return build_engine(EngineSettings(Checkpoint(path), Checkpoint(path), **settings), Hardware(GPU), warnings)


@pytest.mark.parametrize("load", [load_model, load_reference])
@pytest.mark.parametrize("kind", ["plain", "fp8", "awq", "adapter"])
def test_no_load_asks_for_kernels_from_the_hub(zoo, tmp_path, monkeypatch, load, kind):
    checkpoint = Checkpoint(quantized(zoo.path(), "awq")[0] if kind == "awq" else zoo.path())
    if kind == "adapter":
        model = AutoModelForCausalLM.from_pretrained(zoo.path())
        peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained(tmp_path)
        checkpoint = Checkpoint(zoo.path(), adapter=Checkpoint(str(tmp_path)))
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    with simulated_gpu(), mock.patch("transformers.modeling_utils.kernelize") as kernelize:
        model, _ = load(checkpoint, WeightConfig(GPU, torch.bfloat16, "fp8" if kind == "fp8" else None))
        assert (model.device, kernelize.call_count) == (GPU, 0)


@pytest.mark.parametrize(
    ("kernels", "attention", "is_batch_invariant"),
    [("auto", "triton+graphs", True), ("no-graphs", "triton", True), ("torch", "torch", False)],
)
def test_the_job_chooses_its_kernels(zoo, kernels, attention, is_batch_invariant):
    path = zoo.path()
    with simulated_gpu(runs_kernels=False) as gpu:
        engine, info = build(path, kernels=kernels)
        generate(engine, [PROMPT], max_new_tokens=2)
    assert (info.attention, info.batch_invariant, info.warnings) == (attention, is_batch_invariant, ())
    assert (gpu.num_captures > 0, bool(gpu.launches)) == (kernels == "auto", kernels != "torch")


@pytest.mark.parametrize(
    ("family", "kernel"),
    [
        ("llama", "add_and_norm_rows"),
        ("llama", "attend"),
        ("llama", "a capture"),
        ("llama", "sample"),
        ("qwen3_moe", "multiply_by_experts"),
        ("qwen3_5_text", "apply_delta_rule"),
    ],
)
def test_nothing_falls_back_after_a_fatal_error(zoo, family, kernel):
    path, warnings = zoo.path(family), []
    with simulated_gpu(runs_kernels=False) as gpu:

        def break_the_context(name):
            if name == kernel or (kernel == "a capture" and gpu.thread.graph):
                gpu.sticky_error = RuntimeError(f"{ILLEGAL_ACCESS}\nHints for debugging")
                gpu.raise_if_broken()

        gpu.before_launch = break_the_context
        with pytest.raises(FatalCudaError, match=f"^{ILLEGAL_ACCESS}$"):
            build(path, warnings)
    assert warnings == []


@pytest.mark.parametrize("kernel", ["gate_rows", "sample"])
def test_one_op_in_torch_ends_the_claim_of_batch_invariance(zoo, kernel):
    def refuse(name):
        if name == kernel:
            raise RuntimeError("out of resources: shared memory")

    path = zoo.path()
    with simulated_gpu(runs_kernels=False) as gpu:
        gpu.before_launch = refuse
        _, info = build(path, kernels="no-graphs")
    (warning,) = info.warnings
    assert "in plain torch, because a faster way failed: out of resources" in warning
    assert (info.attention, info.batch_invariant) == ("triton", False)


@pytest.mark.parametrize(
    ("lack", "capability", "cause"),
    [
        ("tensor cores", (7, 5), "need a GPU of sm_80 (Ampere) or later, and this one is sm_75"),
        ("compiler", (9, 0), "lacks a C compiler (gcc or clang); on Debian or Ubuntu, run `apt-get install gcc"),
        ("headers", (9, 0), "lacks Python's headers ("),
    ],
)
def test_without_triton_the_model_runs_in_torch_and_the_cause_is_named(
    zoo, tmp_path, monkeypatch, lack, capability, cause
):
    path = zoo.path()
    monkeypatch.setattr(doctor, "_device_checks", lambda *_: {})
    if lack == "compiler":
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
    elif lack == "headers":
        monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    with simulated_gpu(capability=capability) as gpu:
        engine, info = build(path, dtype="float32")
        found, report = generate(engine, [PROMPT], max_new_tokens=4), invoke("doctor")
    (warning,) = info.warnings
    assert cause in warning
    assert (info.attention, info.batch_invariant, gpu.launches) == ("torch", False, [])
    assert found == [greedy(path, PROMPT, 4)]
    assert cause in report.stdout.partition("GPU kernels: plain torch, because")[2].partition("\n")[0]
    assert report.exit_code == (lack != "tensor cores")
