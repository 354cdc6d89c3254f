"""Every kernel compiles for real models' sizes, without spills and within a small card's shared memory."""

from unittest import mock

import pytest
import torch

from cachelib.layout import CacheLayout, LayerShape
from tests.support.caches import make_cache, opened
from tests.support.compile_triton import check_compiles
from workers.kernels import fp8
from workers.kernels.gpu import TritonKernels
from workers.kernels.interface import AttentionLayer, GatedMlp, ResidualNorm, RmsNorm, Rotary
from workers.kernels.linear import FloatWeights, Fp8Weights, Int8Weights
from workers.kernels.plan import plan_attention

LLAMA = AttentionLayer(LayerShape(8, 128, 128), 32, 0.1)
GEMMA = AttentionLayer(LayerShape(8, 256, 256), 16, 0.1, window=4096, softcap=50.0)
SMALL = AttentionLayer(LayerShape(8, 64, 64), 64, 0.1, window=128, sinks=torch.zeros(64), bias=torch.zeros(64, 512))
CPU, BFLOAT16 = torch.device("cpu"), torch.bfloat16


def launch_attention(layer, bits=None, dtype=BFLOAT16, is_fused=True):
    """Steps of several sizes, which must all be served by the same compiled kernels."""
    kernels, dim, num_kv_heads = TritonKernels(), layer.shape.key_dim, layer.shape.num_kv_heads
    cache = make_cache(40, CacheLayout((layer.shape,), dtype, bits=bits), prefix_sharing=False)
    norm, angles = RmsNorm(torch.ones(dim), 1e-6), torch.zeros(64, dim // 2)
    for counts in ([1], [16], [3, 2, 70]):
        batch = cache.reserve([opened(cache, [0] * count) for count in counts], counts)
        step, pool = kernels.prepare(plan_attention(batch, 0, kernels.tiling), CPU), cache.storage.layers[0]
        qkv = torch.empty(sum(counts), layer.heads + 2 * num_kv_heads, dim, dtype=dtype)
        if is_fused:
            step.attend_fused(layer, pool, qkv.flatten(1), Rotary(angles, angles, norm, norm))
        else:
            query, *new = qkv.transpose(0, 1).split([layer.heads, num_kv_heads, num_kv_heads])
            step(layer, pool, query, new)


def launch_layer(width, inner_width, activation, weight_dtype, dtype=BFLOAT16):
    def weights(out_features, in_features):
        values = torch.empty(out_features, in_features, dtype=weight_dtype, device="meta")
        scales, bias = (values.new_empty(out_features, dtype=kind) for kind in (torch.float32, dtype))
        if weight_dtype == torch.int8:
            return Int8Weights(values, scales, in_features, bias=bias)
        return FloatWeights(values, bias=bias) if weight_dtype == dtype else Fp8Weights(values, scales, bias=bias)

    kernels, norm = TritonKernels(), RmsNorm(torch.ones(width), 1e-6)
    mlp = GatedMlp(weights(inner_width, width), weights(inner_width, width), weights(width, inner_width), activation)
    for num_tokens in (1, 16, 2001):
        hidden = torch.empty(num_tokens, width, dtype=dtype, device="meta")
        kernels.norm_mlp(ResidualNorm(norm, norm), mlp)(hidden, hidden)
        kernels.linear(mlp.down)(hidden.new_empty(num_tokens, inner_width))


def launch_everything(architecture):
    with mock.patch("workers.device.capability", return_value=divmod(architecture, 10)):
        launch_attention(LLAMA)
        launch_attention(GEMMA)
        launch_attention(SMALL, is_fused=False)
        launch_attention(LLAMA, bits=4)
        launch_attention(GEMMA, bits=8, is_fused=False)
        launch_layer(4096, 14336, "silu", BFLOAT16)
        launch_layer(8192, 29568, "gelu", torch.int8)
        if architecture >= 89:
            launch_layer(4608, 36864, "gelu_tanh", fp8.DTYPE)


@pytest.mark.parametrize(("architecture", "num_formats"), [(80, 2), (90, 3)])
def test_they_compile_once_each_and_do_not_spill(architecture, num_formats):
    assert check_compiles(launch_everything, architecture) == {
        "attend": 5,
        "rotate_and_store_heads": 3,
        "store_heads": 2,
        "rotate_runs": 1,
        "add_and_norm_rows": num_formats,
        "gate_rows": num_formats,
        "quantize_rows": num_formats - 1,
        "multiply_tiles": 4 * num_formats,  # two shapes, and two tiles
    }
