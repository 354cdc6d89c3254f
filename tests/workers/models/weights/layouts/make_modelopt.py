"""Writes modelopt.safetensors with NVIDIA's Model Optimizer 0.49: layers that it exported, and how it dequantizes them.

In an environment that has nvidia-modelopt: python tests/workers/models/weights/layouts/make_modelopt.py
"""

import re
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export.unified_export_hf import _export_quantized_weight
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor
from safetensors.torch import save_file

KEPT_ROWS = 8  # of the dequantized weights, evenly spread
ALGORITHMS = {  # its recipe, the class that dequantizes, the layer's shape and the sizes of its blocks
    "FP8": (mtq.FP8_DEFAULT_CFG, FP8QTensor, (8, 64), None),
    "FP8_PER_CHANNEL_PER_TOKEN": (mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG, FP8QTensor, (8, 64), None),
    "FP8_PB_WO": (mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG, FP8QTensor, (256, 128), {-1: 128, -2: 128}),
    "MXFP8": (mtq.MXFP8_DEFAULT_CFG, MXFP8QTensor, (8, 64), {-1: 32}),
    "NVFP4": (mtq.NVFP4_DEFAULT_CFG, NVFP4QTensor, (8, 64), {-1: 16}),
}


def exported(recipe, tensor_class, shape, block_sizes):
    model = torch.nn.Sequential(torch.nn.Linear(shape[1], shape[0], bias=False)).requires_grad_(False)
    original = model[0].weight.mul_(torch.rand(shape[0], 1)).clone()
    mtq.quantize(model, recipe, lambda model: model(torch.randn(4, shape[1])))
    _export_quantized_weight(model[0], torch.float32)
    tensors = {key: value for key, value in model[0].state_dict().items() if not re.search("input|quantizer", key)}
    scale = tensors["weight_scale"]
    scale = scale.squeeze((1, 3)) if scale.ndim == 4 else scale[:, None] if scale.ndim == 1 else scale
    weight = tensor_class(torch.Size(shape), torch.float32, tensors["weight"]).dequantize(
        scale=scale, double_scale=tensors.get("weight_scale_2"), block_sizes=block_sizes
    )
    assert (weight - original).norm() < 0.15 * original.norm()
    return tensors | {"dequantized": weight[:: shape[0] // KEPT_ROWS]}


if __name__ == "__main__":
    torch.manual_seed(0)
    layers = {name: exported(*arguments) for name, arguments in ALGORITHMS.items()}
    tensors = {f"{name}.{key}": value.contiguous() for name, layer in layers.items() for key, value in layer.items()}
    save_file(tensors, Path(__file__).with_name("modelopt.safetensors"))
