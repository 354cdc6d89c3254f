"""A stock model's linear layers: reading their weights, and quantizing them."""

from collections.abc import Collection

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from workers.kernels.linear import LinearWeights, Quantization, quantize, torch_linear
from workers.models.quantized.modules import PackedLinear

READ_NOT_CALLED = {"dt_proj"}  # Mamba multiplies by this layer's weight itself


class QuantizedLinear(nn.Module):
    """Computes in plain torch, so that an uncached forward of a quantized model is the oracle for its kernels."""

    def __init__(self, original: LinearWeights, quantization: Quantization) -> None:
        super().__init__()
        quantized = quantize(original, quantization)
        self.in_features, self.out_features = original.in_features, original.out_features
        self.weight = nn.Buffer(original.values.new_empty(self.out_features, 0))  # modeling code asks it for a dtype
        self.codes = nn.Buffer(quantized.values)
        self.scales = None if quantized.scales is None else nn.Buffer(quantized.scales)
        self.bias = None if quantized.bias is None else nn.Buffer(quantized.bias)

    @property
    def weights(self) -> LinearWeights:
        return LinearWeights(self.codes, self.in_features, self.bias, self.scales)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        out = torch_linear(self.weights)(inputs.reshape(-1, self.in_features).to(self.codes.device))
        return out.view(*inputs.shape[:-1], self.out_features)


def linear_weights(module: nn.Module | None) -> LinearWeights | None:
    """None for any other module, and for a subclass, which may compute something else."""
    if isinstance(module, QuantizedLinear | PackedLinear):
        return module.weights
    if type(module) is nn.Linear:
        values = module.weight.detach()
    elif type(module) is Conv1D:
        values = module.weight.detach().T.contiguous()
    else:
        return None
    return LinearWeights(values, values.shape[1], None if module.bias is None else module.bias.detach())


def quantize_linears(parent: nn.Module, quantization: Quantization, skipped: Collection[nn.Module | None] = ()) -> None:
    # By name, so that each original is released before the next is quantized.
    for name in [
        name for name, child in parent.named_children() if name not in READ_NOT_CALLED and child not in skipped
    ]:
        if weights := linear_weights(parent.get_submodule(name)):
            setattr(parent, name, QuantizedLinear(weights, quantization))
        else:
            quantize_linears(parent.get_submodule(name), quantization, skipped)
