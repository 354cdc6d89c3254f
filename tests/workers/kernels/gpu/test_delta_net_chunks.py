"""The chunked form of the gated delta rule, against transformers' token loop in float32."""

import inspect
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch.nn import functional
from transformers.models.qwen3_5 import modeling_qwen3_5

from cachelib.batch import NO_PAGE, StatePages
from cachelib.layout import STATE_UNIT_FLOATS
from cachelib.storage import StatePool
from tests.support.triton_runs import DEVICE
from tests.workers.kernels.test_delta_net import run_steps
from workers.kernels.compare import Noise
from workers.kernels.delta_net import DeltaNet, upload_tables
from workers.kernels.gpu.delta_net import triton_delta_rule
from workers.kernels.gpu.delta_net_runs import find_chunk

# Of the worst token, relative to the outputs' root mean square.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 2.5e-3, torch.float32: 2e-5}
SMALL = 1, 2, 16, 16


def make_layer(key_heads, value_heads, key_dim, value_dim):
    """The first head forgets next to nothing, and the last forgets within a few tokens."""
    taps = Noise(DEVICE)(4, 2 * key_heads * key_dim + value_heads * value_dim)
    rates = torch.logspace(-5, 0, value_heads, device=DEVICE)
    return DeltaNet(key_heads, value_heads, key_dim, value_dim, taps, rates, torch.zeros_like(rates))


def widths_of(layer):
    return [layer.taps.shape[1], layer.value_heads, layer.value_heads]


def make_inputs(layer, num_sequences, length, dtype):
    return Noise(DEVICE)(num_sequences, length, sum(widths_of(layer)), dtype=dtype)


def run(layer, inputs, steps):
    def rule(pool, tables, rows):
        return triton_delta_rule(layer, pool, 0, tables, *rows.split(widths_of(layer), dim=1))

    return run_steps(rule, layer, inputs, steps)


def transformers_outputs(layer, inputs):
    qkv, a, b = inputs.float().split(widths_of(layer), dim=2)
    windows = functional.pad(qkv, (0, 0, len(layer.taps) - 1, 0)).unfold(1, len(layer.taps), 1)
    mixed = functional.silu((windows * layer.taps.T).sum(-1)).to(inputs.dtype).float()  # cuDNN would use TF32
    key_width = layer.key_heads * layer.key_dim
    query, key = (mixed[..., start : start + key_width].unflatten(2, (-1, layer.key_dim)) for start in (0, key_width))
    value = mixed[..., 2 * key_width :].unflatten(2, (-1, layer.value_dim))
    query, key = (heads.repeat_interleave(layer.value_heads // layer.key_heads, 2) for heads in (query, key))
    decay = -layer.decay_rate * functional.softplus(a + layer.decay_bias)
    token_loop = inspect.unwrap(modeling_qwen3_5.torch_recurrent_gated_delta_rule)
    return token_loop(query, key, value, decay, b.sigmoid(), use_qk_l2norm_in_kernel=True)[0]


def assert_agrees(layer, inputs, steps, slack=1):
    found, expected = run(layer, inputs, steps), transformers_outputs(layer, inputs)
    errors, sizes = (found - expected).flatten(2).norm(dim=2), expected.flatten(2).norm(dim=2)
    assert (errors / torch.maximum(sizes, sizes.square().mean().sqrt())).max() < slack * TOLERANCES[inputs.dtype]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1, 2, 128, 32), torch.bfloat16), ((2, 2, 8, 12), torch.float16), ((1, 2, 36, 40), torch.float32)],
)
def test_long_and_short_runs_continue_each_other(shape, dtype):
    layer = make_layer(*shape)
    steps = [[(3, 1), (130, 0)], [(130, 0), (3, 0)], [(1, 0), (1, 0)]]
    assert_agrees(layer, make_inputs(layer, 2, 134, dtype), steps)


def test_a_long_run_with_drafts_keeps_a_state_for_each():
    layer = make_layer(1, 1, 16, 16)
    assert_agrees(layer, make_inputs(layer, 1, 65, torch.float32), [[(63, 2)], [(2, 0)]])


def repeat_a_token(layer, inputs):
    inputs[:] = inputs[:, :1].clone()
    inputs[..., -layer.value_heads :] = torch.linspace(0.7, 4, layer.value_heads)
    return replace(layer, decay_rate=torch.full_like(layer.decay_rate, 1e-5))


def forget_all_at_some_tokens(layer, inputs):
    inputs[:, 5::23, -2 * layer.value_heads : -layer.value_heads] = 6e4
    return replace(layer, decay_rate=torch.logspace(-1, 35, layer.value_heads, device=DEVICE))


def blank_the_keys_and_enlarge_the_values(layer, inputs):
    key_width = layer.key_heads * layer.key_dim
    inputs[:, 10:30, key_width : 2 * key_width] = 0
    inputs[..., 2 * key_width : layer.taps.shape[1]] *= 1000
    return layer


HARD_CASES = [repeat_a_token, forget_all_at_some_tokens, blank_the_keys_and_enlarge_the_values]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("change", HARD_CASES)
def test_hard_inputs_keep_their_precision(change, dtype):
    layer = make_layer(*SMALL)
    inputs = make_inputs(layer, 1, 128, dtype)
    assert_agrees(change(layer, inputs), inputs, [[(128, 0)]])


def test_the_bits_depend_neither_on_other_runs_nor_on_cuts_between_chunks():
    layer = make_layer(1, 1, 16, 16)
    inputs = make_inputs(layer, 2, 140, torch.bfloat16)
    together = run(layer, inputs, [[(140, 0), (140, 0)]])
    assert torch.equal(together[1:], run(layer, inputs[1:], [[(64, 0)], [(76, 0)]]))


@triton.jit
def list_chunks(num_runs, runs, found):
    sequence, start, exists = find_chunk(num_runs, runs, tl.program_id(0), tl.program_id(1))
    tl.store(found + 2 * tl.program_id(0) + tl.program_id(1), tl.where(exists, 1000 * sequence + start, -1))


@pytest.mark.parametrize("counts", [[], [64], [1, 64], [63, 65, 1, 127], [1] * 300 + [129, 70], [5, 5]])
def test_each_chunk_is_found_once(counts):
    """As in a graph, spare tokens follow the runs, and the table has a spare row."""
    rows, num_anchors = len(counts) + 1, sum(counts) // 64 + 3
    states = StatePages(np.zeros((rows, 1)), np.ones(rows, int), np.zeros((rows, 1)))
    tables = upload_tables(np.array([*counts, 64]), states, DEVICE)
    found = torch.empty(2 * num_anchors, dtype=torch.int32, device=DEVICE)
    list_chunks[num_anchors, 2](tables.num_runs - 1, tables.runs, found)
    starts = [range(0, count if count >= 64 else 0, 64) for count in counts]
    assert found[found >= 0].tolist() == [1000 * run + start for run in range(len(counts)) for start in starts[run]]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("value_heads", "dtype"), [(32, torch.bfloat16), (64, torch.bfloat16), (32, torch.float16), (32, torch.float32)]
)
@pytest.mark.parametrize("change", [lambda layer, _: layer, *HARD_CASES])
def test_4096_tokens_at_the_shapes_of_qwen3_5(change, value_heads, dtype):
    layer = make_layer(16, value_heads, 128, 128)
    inputs = make_inputs(layer, 1, 4098, dtype)
    assert_agrees(change(layer, inputs), inputs, [[(4096, 0)], [(2, 1)]], slack=10 if dtype == torch.float32 else 1)


@pytest.mark.gpu
def test_a_graph_recorded_with_no_runs_gives_each_run_the_bits_that_it_has_alone():
    layer, counts = make_layer(16, 32, 128, 128), np.array([1, 4096, 3, 200])
    inputs = make_inputs(layer, 1, counts.sum() + 70, torch.bfloat16)[0]
    pool = StatePool(torch.empty(4 * layer.state_units, STATE_UNIT_FLOATS, device=DEVICE), layer.state_units)
    tables = upload_tables(counts, StatePages(np.full((4, 1), NO_PAGE), np.ones(4, int), np.arange(4)[:, None]), DEVICE)
    arguments, graph = (layer, pool, 0, tables, *inputs.split(widths_of(layer), dim=1)), torch.cuda.CUDAGraph()
    tables.num_runs.zero_()
    assert not triton_delta_rule(*arguments).any()
    with torch.cuda.graph(graph):
        out = triton_delta_rule(*arguments)
    tables.num_runs.fill_(4)
    graph.replay()
    *runs, spare = out.split([*counts.tolist(), 70])
    for found, rows in zip(runs, inputs[:-70].split(counts.tolist()), strict=True):
        assert torch.equal(found, run(layer, rows[None], [[(len(rows), 0)]])[0])
    assert not spare.any()
