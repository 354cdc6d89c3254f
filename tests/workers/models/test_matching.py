import copy

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig, Phi3Config
from transformers.activations import NewGELUActivation, QuickGELUActivation
from transformers.models.bert.modeling_bert import BertConfig, BertSelfOutput
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.mamba2.modeling_mamba2 import Mamba2RMSNormGated
from transformers.models.phi3.modeling_phi3 import Phi3MLP
from transformers.pytorch_utils import Conv1D

from tests.support.families import FUSED_DENSE, FUSED_WITH_EXPERTS, GROUPED
from tests.support.running import CPU, load
from workers.kernels.cpu import CpuKernels
from workers.kernels.interface import GatedMlp
from workers.models.matching.decoder import match_decoder
from workers.models.matching.parts import match_gated_mlp, match_rms_norm, or_none
from workers.models.matching.swap import swap_modules
from workers.models.runners.transformers import TransformersRunner

SIZES = {"hidden_size": 40, "intermediate_size": 50, "num_attention_heads": 4}
HALVES = [torch.bfloat16, torch.float16]


class OffsetNorm(LlamaRMSNorm):
    def forward(self, hidden_states):
        return super().forward(hidden_states) + hidden_states


class ClampedMlp(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(max=7))


def mlp(activation, kind=LlamaMLP):
    return kind(LlamaConfig(**SIZES, hidden_act=activation))


def with_noise(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    return module


PARTS = [
    (lambda: mlp("silu"), True),
    (lambda: mlp("gelu"), True),
    (lambda: mlp("gelu_pytorch_tanh"), True),
    (lambda: Phi3MLP(Phi3Config(**SIZES)), True),
    (lambda: mlp("relu"), False),
    (lambda: mlp("silu", ClampedMlp), False),
    (lambda: LlamaRMSNorm(40), True),
    (lambda: GemmaRMSNorm(40), True),
    (lambda: OffsetNorm(40), False),
    (lambda: nn.LayerNorm(40, bias=False), False),
    (lambda: Mamba2RMSNormGated(40, 40), False),
]
OTHERS = [(lambda: Conv1D(7, 40), True), (NewGELUActivation, True), (QuickGELUActivation, False)]
OTHERS += [
    (lambda: nn.Sequential(nn.Linear(40, 37), nn.GELU()), True),
    (lambda: nn.Sequential(nn.Linear(40, 37), NewGELUActivation(), nn.Linear(37, 9)), True),
    (lambda: nn.Sequential(nn.Linear(40, 37), QuickGELUActivation(), nn.Linear(37, 9)), False),
    (lambda: nn.Sequential(nn.Linear(40, 37), nn.GELU(), nn.Linear(37, 9), nn.Tanh()), False),
    (lambda: nn.Sequential(nn.Tanh(), nn.Linear(40, 37), nn.GELU()), False),
]


class ScaledResidual(BertSelfOutput):
    def forward(self, hidden_states, input_tensor):
        return super().forward(hidden_states, 2 * input_tensor)


@pytest.mark.parametrize(("make", "is_swapped"), [(BertSelfOutput, True), (ScaledResidual, False)])
@torch.no_grad()
def test_a_norm_after_a_residual_add_joins_the_linear_layer_before_it(make, is_swapped):
    original = with_noise(nn.Sequential(make(BertConfig(hidden_size=45, num_attention_heads=1)))).eval()
    swapped = copy.deepcopy(original)
    swap_modules(swapped, CpuKernels(), torch.float32, CPU)
    assert (type(swapped[0]) is not make) == is_swapped
    inputs, residual = torch.randn(2, 50, 45), torch.randn(45, 50, 2).permute(2, 1, 0) + 30  # a mean far from zero
    torch.testing.assert_close(swapped[0](inputs, residual), original[0](inputs, residual), atol=5e-5, rtol=0)


@pytest.mark.parametrize(("make", "is_swapped"), PARTS + OTHERS)
@torch.no_grad()
def test_only_modules_with_the_same_function_are_swapped(make, is_swapped):
    original = with_noise(nn.Sequential(make()))
    swapped = copy.deepcopy(original)
    swap_modules(swapped, CpuKernels(), torch.float32, CPU)
    assert (type(swapped[0]) is not type(original[0])) == is_swapped
    inputs = torch.randn(2, 50, 40)
    torch.testing.assert_close(swapped(inputs), original(inputs))


@pytest.mark.parametrize("dtype", HALVES)
@torch.no_grad()
def test_rounding_neither_hides_a_match_nor_makes_one(dtype):
    modules = [with_noise(make()).to(dtype) for make, _ in PARTS]
    matches = [or_none(match_gated_mlp)(module) or or_none(match_rms_norm)(module) for module in modules]
    assert [match is not None for match in matches] == [is_match for _, is_match in PARTS]
    assert [match.activation for match in matches[:3]] == ["silu", "gelu", "gelu_tanh"]


@pytest.mark.parametrize("dtype", HALVES)
@torch.inference_mode()
def test_the_families_match_in_half_precision(zoo, dtype):
    for family in FUSED_DENSE + FUSED_WITH_EXPERTS:
        matched = match_decoder(AutoModelForCausalLM.from_pretrained(zoo.path(family), dtype=dtype))
        assert matched, family
        assert isinstance(matched.layers[0].mlp, GatedMlp) == (family in FUSED_DENSE), family


FAR_SCALING = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 1.28,
    "original_max_position_embeddings": 200,
    "llama_4_scaling_beta": 0.1,
}


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("helium", {}),  # rotates neighbouring features
        ("olmoe", {"num_experts": 2, "num_experts_per_tok": 1}),  # one norm over all heads
        ("granite", {"residual_multiplier": 1.001}),  # too little for the probe to notice
        ("granite", {"embedding_multiplier": 1.001}),
        ("granite", {"logits_scaling": 1.001}),
        ("ministral3", {"rope_parameters": FAR_SCALING}),  # scales queries, but only beyond the probe's positions
    ],
)
def test_a_family_that_only_looks_alike_keeps_its_modules_without_a_warning(zoo, family, keys):
    runner, warnings = load(zoo.path(family, **GROUPED, **keys))
    assert (type(runner), runner.attention, warnings) == (TransformersRunner, "cpu-kernel", [])
