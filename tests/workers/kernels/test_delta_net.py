"""Without a GPU, the Triton kernels run in its interpreter (see tests/support/triton_runs.py)."""

import functools

import numpy as np
import pytest
import torch
from transformers import AutoConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from cachelib.batch import NO_PAGE, StatePages
from cachelib.layout import STATE_UNIT_FLOATS
from cachelib.storage import StatePool
from tests.support.families import DELTA_NET
from tests.support.triton_runs import DEVICE
from workers.checks.kernels import check_delta_rule
from workers.kernels.compare import MismatchError
from workers.kernels.cpu.delta_net import CpuDeltaRule
from workers.kernels.cpu.library import load_library
from workers.kernels.delta_net import DeltaNet, torch_delta_rule, upload_tables
from workers.kernels.gpu import delta_net as gpu_delta_net
from workers.kernels.gpu.delta_net import triton_delta_rule
from workers.models.recurrent.delta_net import DeltaMixer, match_delta_net
from workers.models.recurrent.mixers import TracedMixer

CPU = torch.device("cpu")
RULES = {
    "torch": lambda: (torch_delta_rule, CPU),
    "c": lambda: (CpuDeltaRule(load_library()), CPU),
    "triton": lambda: (triton_delta_rule, DEVICE),
}
WIDTH = 16


def layer_of(key_heads, value_heads, key_dim, value_dim, num_taps=4, device=CPU):
    taps = torch.zeros(num_taps, 2 * key_heads * key_dim + value_heads * value_dim, device=device)
    return DeltaNet(key_heads, value_heads, key_dim, value_dim, taps, *torch.zeros(2, value_heads, device=device))


def transformers_mixer(device=CPU):
    torch.manual_seed(0)
    module = Qwen3_5GatedDeltaNet(
        AutoConfig.for_model("qwen3_5_text", hidden_size=WIDTH, num_hidden_layers=2, **DELTA_NET), 0
    )
    module.A_log.data = torch.tensor([-5.0, -3.0, -1.0, 1.0])  # most heads remember all of a short input
    return TracedMixer(module.requires_grad_(False).to(device), torch.zeros(1, 3, WIDTH, device=device), 0)


def run_steps(rule, layer, inputs, steps):
    """A step is (tokens kept, drafts undone) for each sequence. A first new state always overwrites the old one."""
    device, num_sequences = layer.taps.device, len(inputs)
    pages = np.random.default_rng(0).permutation(num_sequences * 4 * layer.state_units).reshape(num_sequences, 4, -1)
    pool = StatePool(torch.full((pages.size, STATE_UNIT_FLOATS), torch.nan, device=device), 1)
    done, outputs = np.zeros(num_sequences, int), [[] for _ in inputs]
    for step in steps:
        kept, undone = np.array(step).T
        rows = [
            torch.cat([sequence[start : start + count], torch.ones_like(sequence[:wrong])])
            for sequence, start, count, wrong in zip(inputs, done, kept, undone, strict=True)
        ]
        before = np.where(done[:, None] > 0, pages[:, 0], NO_PAGE)
        after = np.concatenate([states[: wrong + 1] for states, wrong in zip(pages, undone, strict=True)])
        tables = upload_tables(kept + undone, StatePages(before, undone + 1, after), device)
        out = rule(pool, tables, torch.cat(rows))
        for found, run, count in zip(outputs, out.split((kept + undone).tolist()), kept, strict=True):
            found.append(run[:count])
        done += kept
    return torch.stack([torch.cat(found) for found in outputs])


WHOLE, CUT = [[(9, 0), (9, 0)]], [[(1, 0), (6, 1)], [(1, 3), (2, 0)], [(7, 0), (1, 1)]]


@pytest.mark.parametrize("name", RULES)
def test_cut_prompts_and_undone_drafts_give_the_transformers_modules_output(name):
    rule, device = RULES[name]()
    traced = transformers_mixer(device)
    layer, inputs = match_delta_net(traced), torch.randn(2, 9, WIDTH, device=device)
    mixer = DeltaMixer(traced.module, layer, rule, 0)
    found = run_steps(lambda pool, tables, rows: mixer.mix(rows, pool, tables), layer, inputs, CUT)
    torch.testing.assert_close(found, traced.module(inputs), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["c", "triton"])
def test_the_bits_of_short_runs_do_not_depend_on_cuts_or_drafts(name, monkeypatch):
    monkeypatch.setattr(gpu_delta_net, "MAX_RUNS_AT_ONCE", 1)  # so that a program takes several
    rule, device = RULES[name]()
    layer = match_delta_net(transformers_mixer(device))
    widths = [layer.taps.shape[1], layer.value_heads, layer.value_heads]
    inputs = torch.randn(2, 9, sum(widths), device=device)

    def run(pool, tables, rows):
        return rule(layer, pool, 0, tables, *rows.split(widths, dim=1))

    assert torch.equal(run_steps(run, layer, inputs, WHOLE), run_steps(run, layer, inputs, CUT))


@pytest.mark.parametrize("shape", [(2, 4, 128, 128), (3, 3, 40, 72, 3), (1, 1, 256, 256)])
def test_the_c_kernel_equals_the_reference(target_flags, shape):
    check_delta_rule(CpuDeltaRule(load_library(target_flags)), layer_of(*shape), torch.float32)


@pytest.mark.parametrize(("shape", "dtype"), [((1, 1, 128, 32), torch.bfloat16), ((1, 2, 36, 40, 3), torch.float32)])
def test_the_triton_kernel_equals_the_reference(shape, dtype):
    check_delta_rule(triton_delta_rule, layer_of(*shape, device=DEVICE), dtype)


def test_a_slow_decay_keeps_its_digits_in_triton():
    """The decay is -rate * softplus(a), where `log(1 + exp(a))` would be off by a tenth."""
    layer = DeltaNet(1, 1, 4, 4, torch.ones(4, 12, device=DEVICE), *torch.tensor([[1e6], [-15.0]], device=DEVICE))
    inputs = torch.randn(1, 3, 14, generator=torch.Generator().manual_seed(0)).to(DEVICE)

    def run(rule, pool, tables, rows):
        return rule(layer, pool, 0, tables, *rows.split([12, 1, 1], dim=1))

    found, expected = (
        run_steps(functools.partial(run, rule), layer, inputs, [[(3, 0)]])
        for rule in (triton_delta_rule, torch_delta_rule)
    )
    torch.testing.assert_close(found, expected)


def forgets_its_state(layer, pool, first_unit, tables, *inputs):
    return torch_delta_rule(layer, pool, first_unit, tables._replace(before=tables.before * 0 + NO_PAGE), *inputs)


def swaps_a_drafts_states(layer, pool, first_unit, tables, *inputs):
    return torch_delta_rule(layer, pool, first_unit, tables._replace(after=tables.after[[0, 2, 1, 3]]), *inputs)


@pytest.mark.parametrize(("rule", "part"), [(forgets_its_state, "outputs"), (swaps_a_drafts_states, "states")])
def test_the_load_check_catches_a_wrong_kernel(rule, part):
    with pytest.raises(MismatchError, match=part):
        check_delta_rule(rule, layer_of(2, 4, 8, 12), torch.bfloat16)


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module, "activation", "relu"),
        lambda module: setattr(module.conv1d, "bias", torch.nn.Parameter(torch.ones(module.conv_dim))),
        lambda module: module.register_forward_hook(lambda *call: call[-1] * 1.01),
        lambda module: delattr(module, "in_proj_z"),
    ],
)
def test_a_mixer_that_computes_something_else_is_not_matched(change):
    traced = transformers_mixer()
    assert match_delta_net(traced)
    change(traced.module)
    assert match_delta_net(traced) is None
