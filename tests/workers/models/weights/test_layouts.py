"""Layers that AutoAWQ, AutoGPTQ and ModelOpt packed are read as the weights that they were given."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig

from workers.checkpoints.quantization import stored_format
from workers.models.weights.layouts import read_matrix


@pytest.mark.parametrize(("name", "method", "bits"), [("awq", "awq", 4), ("gptq4", "gptq", 4), ("gptq8", "gptq", 8)])
def test_a_layer_from_the_formats_own_tool(name, method, bits):
    tensors = load_file(Path(__file__).parent / "layouts" / f"{name}.safetensors")
    weight = tensors.pop("weight").float()
    config = LlamaConfig(quantization_config={"quant_method": method, "bits": bits, "group_size": 32})
    by_suffix = {f".{key}": tensor for key, tensor in tensors.items()}
    assert torch.equal(read_matrix(by_suffix, stored_format(name, config), torch.float32).dequantize(), weight)


@pytest.mark.parametrize("algorithm", ["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "NVFP4"])
def test_a_layer_that_modelopt_exported(algorithm):
    tensors, stem = load_file(Path(__file__).parent / "layouts/modelopt.safetensors"), f"{algorithm}.weight"
    by_suffix = {key.removeprefix(stem): tensor for key, tensor in tensors.items() if key.startswith(stem)}
    stored = stored_format("model", LlamaConfig(quantization_config={"quant_algo": algorithm}))
    found, expected = read_matrix(by_suffix, stored, torch.float32).dequantize(), tensors[f"{algorithm}.dequantized"]
    assert torch.equal(found[:: len(found) // len(expected)], expected)
