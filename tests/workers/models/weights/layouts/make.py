"""Writes the layers beside this file with AutoAWQ 0.2.9 and AutoGPTQ 0.7.1.

Neither package imports under today's transformers, so only their packing modules are loaded:

    pip install --no-deps --no-build-isolation --target TOOLS autoawq==0.2.9 auto-gptq==0.7.1
    python tests/workers/models/weights/layouts/make.py TOOLS
"""

import runpy
import sys
from pathlib import Path
from types import ModuleType

import torch
from safetensors.torch import save_file

DEPTH, WIDTH, GROUP = 64, 32, 32


def layer_on_a_grid(bits, groups):
    """Its weights are exact in float16, so a tool's rounding changes none."""
    scales = 2.0 ** torch.randint(-8, -4, (WIDTH, DEPTH // GROUP))
    zeros = torch.randint(1, 2**bits, scales.shape).float()
    layer = torch.nn.Linear(DEPTH, WIDTH, bias=False).requires_grad_(False)
    layer.weight.copy_((torch.randint(2**bits, (WIDTH, DEPTH)) - zeros[:, groups]) * scales[:, groups])
    return layer, scales, zeros


def save(name, packed, layer):
    tensors = {**packed.state_dict(), "weight": layer.weight.half()}
    save_file({key: value.contiguous() for key, value in tensors.items()}, Path(__file__).with_name(name))


def main(tools):
    torch.manual_seed(0)
    for package in ("awq", "awq.modules", "awq.modules.linear"):
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = [str(tools / package.replace(".", "/"))]
    from awq.modules.linear.gemm import WQLinear_GEMM

    in_order = torch.arange(DEPTH) // GROUP
    layer, scales, zeros = layer_on_a_grid(4, in_order)
    save("awq.safetensors", WQLinear_GEMM.from_linear(layer, 4, GROUP, scales=scales.T, zeros=zeros.T), layer)

    gptq_linear = runpy.run_path(tools / "auto_gptq/nn_modules/qlinear/qlinear_cuda.py")["QuantLinear"]
    for bits, groups in ((4, in_order[torch.randperm(DEPTH)]), (8, in_order)):
        layer, scales, zeros = layer_on_a_grid(bits, groups)
        packed = gptq_linear(bits, GROUP, DEPTH, WIDTH, bias=False)
        packed.pack(layer, scales, zeros, groups.int())
        save(f"gptq{bits}.safetensors", packed, layer)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
