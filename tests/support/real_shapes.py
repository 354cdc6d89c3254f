"""Launches every kernel at the shapes of published models, on tensors without data. It is for compiling them.

Each case launches steps of several sizes, which must be served by the same few compiled kernels.
"""

from functools import partial

import numpy as np
import torch

from cachelib.batch import StatePages
from cachelib.layout import STATE_UNIT_FLOATS, CacheLayout, LayerShape
from cachelib.storage import StatePool
from tests.support.caches import make_cache, opened
from workers.device import has_fp8_matmul
from workers.kernels import fp8
from workers.kernels.delta_net import DeltaNet, upload_tables
from workers.kernels.experts import Experts
from workers.kernels.gpu import TritonKernels
from workers.kernels.gpu.sampler import TritonSampler
from workers.kernels.interface import AttentionLayer, GatedMlp, ResidualNorm, RmsNorm, Rotary
from workers.kernels.linear import CheckpointWeights, FloatWeights, Fp8Weights, Int8Weights
from workers.kernels.plan import plan_attention
from workers.kernels.quantized import BITS, QuantizedMatrix
from workers.kernels.sampler import NO_MASK, SamplingBatch

CPU, BFLOAT16 = torch.device("cpu"), torch.bfloat16
LLAMA = AttentionLayer(LayerShape(8, 128, 128), 32, 0.1)
GEMMA_2 = AttentionLayer(LayerShape(8, 256, 256), 16, 0.1, window=4096, softcap=50.0)
DEEPSEEK = AttentionLayer(LayerShape(1, 64, 512), 128, 0.1, is_latent=True)


def empty(*shape, dtype=BFLOAT16):
    return torch.empty(shape, dtype=dtype, device="meta")


def attention(layer, bits=None, is_fused=True):
    kernels, shape = TritonKernels(), layer.shape
    kernels.check_attention(layer)
    cache = make_cache(40, CacheLayout((shape,), BFLOAT16, bits=bits), prefix_sharing=False)
    norm, angles = RmsNorm(torch.ones(shape.key_dim), 1e-6), torch.zeros(64, shape.key_dim // 2)
    sizes = (layer.heads, layer.query_dim), (shape.num_kv_heads, shape.key_dim), (shape.num_kv_heads, shape.value_dim)
    for counts in ([1], [16], [3, 2, 70]):
        batch = cache.reserve([opened(cache, [0] * count) for count in counts], counts)
        step, pool = kernels.prepare(plan_attention(batch, 0, kernels.tiling), CPU), cache.storage.layers[0]
        if is_fused:
            qkv = empty(sum(counts), sum(heads * dim for heads, dim in sizes))
            step.attend_fused(layer, pool, qkv, Rotary(angles, angles, norm, norm))
        else:
            query, *new = (empty(sum(counts), *size).transpose(0, 1) for size in sizes)
            step(layer, pool, query, new)


def mlp(width, inner_width, activation, dtype):
    def weights(out_features, in_features):
        values, bias = empty(out_features, in_features, dtype=dtype), empty(out_features)
        scales = empty(out_features, dtype=torch.float32)
        if dtype == torch.int8:
            return Int8Weights(values, scales, in_features, bias=bias)
        return FloatWeights(values, bias=bias) if dtype == BFLOAT16 else Fp8Weights(values, scales, bias=bias)

    norm, up = RmsNorm(torch.ones(width), 1e-6), weights(inner_width, width)
    run = TritonKernels().norm_mlp(ResidualNorm(norm, norm), GatedMlp(up, up, weights(width, inner_width), activation))
    for num_tokens in (1, 16, 33):
        run(empty(num_tokens, width), empty(num_tokens, width))


def matrix(shape, element, group_size, scales=torch.float16, has_zeros=False, is_act_order=False, is_nvfp4=False):
    *rows, depth = shape
    codes, num_groups = empty(*rows, depth * BITS[element] // 8, dtype=torch.uint8), -(-depth // group_size)
    zeros = empty(*rows, num_groups, dtype=torch.int8) if has_zeros else None
    groups = empty(*rows[:-1], depth, dtype=torch.int32) if is_act_order else None
    scales = empty(*rows, num_groups, dtype=scales)
    row_scales = empty(*rows, dtype=torch.float32) if is_nvfp4 else None
    return QuantizedMatrix(codes, scales, zeros, groups, element, depth, group_size, BFLOAT16, row_scales)


def checkpoint(*layout, activation_dtype=None, **options):
    if activation_dtype == "fp8" and not has_fp8_matmul(CPU):
        activation_dtype = None
    linear = TritonKernels().linear(CheckpointWeights(matrix((4096, 14336), *layout, **options), activation_dtype))
    for num_tokens in (1, 16, 64, 256, 2001):
        linear(empty(num_tokens, 14336))


def experts(num_experts, width, inner_width, *layout, activation=None, **options):
    shapes = (num_experts, 2 * inner_width, width), (num_experts, width, inner_width)
    up, down = (matrix(shape, *layout, **options) if layout else empty(*shape) for shape in shapes)
    run = TritonKernels().experts(Experts(up, down, activation=activation))
    for num_tokens in (1, 70, 2048):
        run(empty(num_tokens, width), empty(num_tokens, 8, dtype=torch.long), empty(num_tokens, 8))


def delta_net():
    layer, pages = DeltaNet(16, 32, 128, 128, torch.empty(4, 8192), torch.empty(32), torch.empty(32)), np.zeros((2, 9))
    tables = upload_tables(np.array([1, 99]), StatePages(pages, np.array([1, 1]), pages), CPU)
    inputs = [torch.empty(100, width, dtype=BFLOAT16) for width in (8192, 32, 32)]
    for first_unit, page_units in [(0, 512), (1, 3)]:
        pool = StatePool(torch.empty(1, STATE_UNIT_FLOATS), page_units)
        TritonKernels().delta_rule(layer, BFLOAT16)(layer, pool, first_unit, tables, *inputs)


def sampler():
    for num_rows in (1, 16, 77):
        zeros, ones, logits = np.zeros(num_rows, int), np.ones(num_rows, np.float32), empty(num_rows, 128_256)
        no_masks = zeros + NO_MASK, np.zeros((0, 0), np.uint32)
        TritonSampler().sample(
            logits, SamplingBatch(zeros, ones, zeros, ones, ones, zeros.astype(np.uint64), zeros, *no_masks)
        )
        TritonSampler().log_totals(logits)


CASES = {
    "llama": partial(attention, LLAMA),
    "qwen2": partial(attention, AttentionLayer(LayerShape(4, 128, 128), 28, 0.1)),
    "gemma2": partial(attention, GEMMA_2),
    "gemma4": partial(attention, AttentionLayer(LayerShape(2, 512, 512), 16, 1.0), is_fused=False),
    "gpt_oss": partial(
        attention, AttentionLayer(LayerShape(8, 64, 64), 64, 0.1, 128, sinks=torch.zeros(64)), is_fused=False
    ),
    "t5": partial(
        attention, AttentionLayer(LayerShape(12, 64, 64), 12, 1.0, bias=torch.zeros(12, 512)), is_fused=False
    ),
    "deepseek": partial(attention, DEEPSEEK, is_fused=False),
    "deepseek_int8_cache": partial(attention, DEEPSEEK, bits=8, is_fused=False),
    "llama4": partial(attention, AttentionLayer(LayerShape(8, 128, 128), 40, 0.1, window=8192), is_fused=False),
    "int4_cache": partial(attention, LLAMA, bits=4),
    "int8_cache": partial(attention, GEMMA_2, bits=8, is_fused=False),
    "bfloat16": partial(mlp, 4096, 14336, "silu", BFLOAT16),
    "int8": partial(mlp, 8192, 29568, "gelu", torch.int8),
    "fp8": partial(mlp, 4608, 36864, "gelu_tanh", fp8.DTYPE),
    "awq": partial(checkpoint, "int4", 128, has_zeros=True),
    "w8a16": partial(checkpoint, "int8", 14336),
    "fp8_blocks": partial(checkpoint, "fp8", 128, torch.float32, activation_dtype="fp8"),
    "experts": partial(experts, 128, 2048, 768),
    "awq_experts": partial(experts, 128, 2048, 768, "int4", 128, has_zeros=True),
    "gptq_experts": partial(experts, 128, 2048, 768, "int4", 128, has_zeros=True, is_act_order=True),
    "fp8_experts": partial(experts, 128, 2048, 768, "fp8", 128, torch.float32),
    "mxfp4_experts": partial(experts, 32, 2880, 2880, "fp4", 32, torch.uint8, activation=lambda inner: inner[:, ::2]),
    "nvfp4": partial(checkpoint, "fp4", 16, torch.uint8, is_nvfp4=True),
    "nvfp4_experts": partial(experts, 128, 2048, 768, "fp4", 16, torch.uint8, is_nvfp4=True),
    "delta_net": delta_net,
    "sampler": sampler,
}
