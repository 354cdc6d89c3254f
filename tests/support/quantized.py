"""Quantized copies of tiny checkpoints, each with a dequantized twin that plain transformers loads as the oracle.

A writer gives a layer's tensors, and the weights that they stand for. Those for compressed-tensors and MXFP4 ask the
format's own library. The others follow the specification, and test_layouts.py holds the readers to the formats' tools.
"""

import functools
import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

FP8 = torch.float8_e4m3fn
LINEAR = r"(_proj|\.w[123]|proj_(qkv|z)|\.fc[12]|\.[qkvo]|\.wi_\d)\.weight$"
FUSED_EXPERTS = r"experts\.(gate_up|down)_proj$"


@dataclass(frozen=True)
class Format:
    name: str  # in the summary
    config: dict
    writers: dict[str, Callable]  # by a pattern for the names of weights; the first that matches


def block_scales(weight, block, largest):
    """One for each block, where the last may be short; and for each weight."""
    rows, columns = block[0] or weight.shape[-2], block[1] or weight.shape[-1]
    scales = functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0] / largest
    spread = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return scales, spread[..., : weight.shape[-2], : weight.shape[-1]]


def write_fp8(block, scale_name, key, weight):
    scales, spread = block_scales(weight, block, 448)
    codes = (weight / spread).to(FP8)
    tensors = {key: codes, key + scale_name: scales.squeeze() if block == (None, None) else scales}
    return tensors | {key.removesuffix("weight") + "input_scale": torch.ones(())}, codes.float() * spread


def write_compressed(group, key, weight):
    scheme = QuantizationScheme.model_validate(group)
    arguments, compressor = scheme.weights, BaseCompressor.get_value_from_registry(scheme.format)
    blocks = {"tensor": (None, None), "channel": (1, None), "group": (1, arguments.group_size)}
    largest = 448 if arguments.type == "float" else 2 ** (arguments.num_bits - 1) - 1
    scales, _ = block_scales(weight, arguments.block_structure or blocks[arguments.strategy], largest)
    state = {"weight": weight, "weight_scale": scales.flatten() if arguments.strategy == "tensor" else scales}
    if not arguments.symmetric:
        state["weight_zero_point"] = torch.randint(-2, 3, scales.shape, dtype=torch.int8)
    state = compressor.compress(state, scheme)
    tensors = {key.removesuffix("weight") + name: tensor for name, tensor in state.items()}
    return tensors, compressor.decompress(state, scheme)["weight"]


def write_compressed_fp4(group, key, weight):
    scheme = QuantizationScheme.model_validate(group)
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    scales, _ = block_scales(weight, (1, scheme.weights.group_size), 6)
    if scheme.weights.strategy == "tensor_group":
        whole = 448 / scales.max()
        state = {"weight_scale": (scales * whole).to(FP8).float(), "weight_global_scale": whole[None]}
    else:
        state = {"weight_scale": scales.log2().ceil().exp2()}
    state = compressor.compress(state | {"weight": weight}, scheme)
    # Its decompressor does the same, but rounds the weights to bfloat16.
    values = unpack_fp4_from_uint8(state["weight_packed"], *weight.shape, torch.float32)
    scales = compressor.decompress(state, scheme)["weight_scale"].float()
    expanded = dequantize(values, scales, args=scheme.weights, global_scale=state.get("weight_global_scale"))
    return {key.removesuffix("weight") + name: tensor for name, tensor in state.items()}, expanded


def write_modelopt_nvfp4(key, weight):
    """Random codes. Experts that are stored together are [experts, in, out], and stay so."""
    is_fused, stem = weight.ndim == 3, key.removesuffix("weight") if weight.ndim == 2 else key + "_"
    *rows, depth = (weight.mT if is_fused else weight).shape
    codes = torch.randint(256, (*rows, depth // 2), dtype=torch.uint8)
    scales, whole = (448 * torch.rand(*rows, depth // 16)).to(FP8), weight.std() / (500 + 500 * torch.rand(()))
    values = unpack_fp4_from_uint8(codes.flatten(0, -2), codes[..., 0].numel(), depth, torch.float32)
    expanded = values.view(*rows, depth) * (scales.float() * whole).repeat_interleave(16, -1)
    if is_fused:
        codes, scales, expanded = codes.mT, scales.mT, expanded.mT
    others = {"weight_scale": scales, "weight_scale_2": whole, "input_scale": torch.ones(())}
    if stem.endswith("k_proj."):
        others["k_scale"] = torch.ones(())
    return {key: codes} | {stem + name: tensor for name, tensor in others.items()}, expanded


def write_modelopt_fp8(key, weight):
    scale, stem = weight.abs().max() / 448, key.removesuffix("weight") if weight.ndim == 2 else key + "_"
    codes = (weight / scale).to(FP8)
    return {key: codes, stem + "weight_scale": scale, stem + "input_scale": torch.ones(())}, codes.float() * scale


def words(values, bits):
    """Packs the last axis, the earliest value lowest."""
    fields = values.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)
    return fields.sum(-1).to(torch.int32)


def integer_groups(weight, bits, groups):
    """Codes [out, in], scales and zeros [out, groups], and the weights that they stand for."""
    middle = 2 ** (bits - 1)
    sizes = [weight[:, groups == group].abs().amax(1) for group in range(groups.max() + 1)]
    scales = (torch.stack(sizes, 1) / middle).half()
    zeros = middle + torch.randint(-2, 3, scales.shape)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2 * middle - 1)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()


def write_gptq(bits, group_size, key, weight, zero_offset=1, act_order=False):
    stem, depth = key.removesuffix("weight"), weight.shape[1]
    groups = torch.arange(depth) // (group_size or depth)
    if act_order:  # layers that have the same inputs have the same order
        seed = sum(map(int, re.findall(r"\.(\d+)\.", key)))
        groups = groups[torch.randperm(depth, generator=torch.Generator().manual_seed(seed))]
    codes, scales, zeros, expanded = integer_groups(weight, bits, groups)
    tensors = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - zero_offset, bits), "scales": scales.T}
    return {stem + name: tensor for name, tensor in (tensors | {"g_idx": groups.int()}).items()}, expanded


def write_awq(group_size, key, weight):
    def interleaved(values):
        return words(values.T.unflatten(1, (-1, 8))[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    codes, scales, zeros, expanded = integer_groups(weight, 4, torch.arange(weight.shape[1]) // group_size)
    tensors = {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}
    return {key.removesuffix("weight") + name: tensor for name, tensor in tensors.items()}, expanded


def write_mxfp4(key, weight):
    """Random codes: the weights are random anyway."""
    num_experts, depth, width = weight.shape
    blocks = torch.randint(256, (num_experts, width, depth // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
    expanded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {key + "_blocks": blocks, key + "_scales": scales}, expanded


def fp8_format(block, scale_name="_scale_inv", method="fp8", **config):
    writer = partial(write_fp8, block, scale_name)
    return Format(f"{method}-w8a8", {"quant_method": method, **config}, {LINEAR: writer, FUSED_EXPERTS: writer})


def scheme(packing, bits, strategy, kind="int", has_8_bit_inputs=False, **weights):
    inputs = {"num_bits": 8, "type": kind, "strategy": "token", "dynamic": True} if has_8_bit_inputs else None
    weights = {"num_bits": bits, "type": kind, "strategy": strategy, **weights}
    return {"targets": ["Linear"], "weights": weights, "input_activations": inputs, "format": f"{packing}-quantized"}


def compressed_format(name, schemes):
    config = {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision" if len(schemes) > 1 else schemes[LINEAR]["format"],
        "config_groups": {f"group_{number}": group for number, group in enumerate(schemes.values())},
    }
    writers = {
        pattern: partial(write_compressed_fp4 if "fp4" in group["format"] else write_compressed, group)
        for pattern, group in schemes.items()
    }
    return Format(f"compressed-tensors-{name}", config, writers)


def gptq_format(bits, group_size, **config):
    options = {"zero_offset": int("checkpoint_format" not in config), "act_order": config.get("desc_act", False)}
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size or -1, **config}
    return Format(f"gptq-w{bits}a16", config, {LINEAR: partial(write_gptq, bits, group_size, **options)})


def modelopt_format(name, algorithm, writer):
    """As older releases write it: only hf_quant_config.json states the format."""
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    return Format(f"modelopt-{name}", {"quantization": settings}, {LINEAR: writer, FUSED_EXPERTS: writer})


W4A16 = scheme("pack", 4, "group", group_size=8)
W8A8 = scheme("int", 8, "channel", has_8_bit_inputs=True)
FORMATS = {
    "fp8 by tensor": fp8_format((None, None), "_scale", activation_scheme="static"),
    "fp8 by block": fp8_format((24, 48), weight_block_size=[24, 48]),
    "fbgemm fp8": fp8_format((1, None), "_scale", "fbgemm_fp8"),
    "compressed fp8 by channel": compressed_format("fp8-w8a8", {LINEAR: scheme("float", 8, "channel", "float", True)}),
    "compressed fp8 by block": compressed_format(
        "fp8-w8a16", {LINEAR: scheme("float", 8, "block", "float", block_structure=[24, 48])}
    ),
    "compressed w8a8": compressed_format("w8a8", {LINEAR: W8A8}),
    "compressed w8a16 with zeros": compressed_format("w8a16", {LINEAR: scheme("pack", 8, "channel", symmetric=False)}),
    "compressed w4a16": compressed_format("w4a16", {LINEAR: W4A16}),
    "compressed w4a16 with zeros": compressed_format(
        "w4a16", {LINEAR: scheme("pack", 4, "group", group_size=8, symmetric=False)}
    ),
    "compressed mixed": compressed_format("w4a16+w8a8", {r"(down|o)_proj\.weight$": W8A8, LINEAR: W4A16}),
    "compressed nvfp4": compressed_format(
        "nvfp4", {LINEAR: scheme("nvfp4-pack", 4, "tensor_group", "float", group_size=16)}
    ),
    "compressed mxfp4": compressed_format(
        "mxfp4", {LINEAR: scheme("mxfp4-pack", 4, "group", "float", group_size=32, scale_dtype="torch.uint8")}
    ),
    "modelopt fp8": modelopt_format("fp8", "FP8", write_modelopt_fp8),
    "modelopt nvfp4": modelopt_format("nvfp4", "NVFP4", write_modelopt_nvfp4),
    "modelopt fp8 and nvfp4": Format(
        "modelopt-fp8+nvfp4",
        {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {"attention": {"quant_algo": "FP8"}, "mlp": {"quant_algo": "W4A16_NVFP4"}},
        },
        {r"attn\.\w+_proj(_qkv|_z)?\.weight$": write_modelopt_fp8, LINEAR: write_modelopt_nvfp4},
    ),
    "gptq": gptq_format(4, 32),
    "gptq in act-order": gptq_format(4, 16, desc_act=True),
    "gptq v2 in 8 bits": gptq_format(8, None, checkpoint_format="gptq_v2"),
    "awq": Format("awq-w4a16", {"quant_method": "awq", "group_size": 16}, {LINEAR: partial(write_awq, 16)}),
    "mxfp4": Format("mxfp4", {"quant_method": "mxfp4"}, {FUSED_EXPERTS: write_mxfp4}),
}


@functools.cache
def quantized(path, format_name, skipped=None, also=None, by_expert=False):
    """The folders of the quantized copy and its twin. `skipped` and `also` are patterns for the names of weights.

    `by_expert` saves experts one by one, where the checkpoint holds them together.
    """
    quantization, tensors, twin_tensors = FORMATS[format_name], {}, {}
    writers = quantization.writers | ({also: quantization.writers[LINEAR]} if also else {})

    def write(key, weight):
        writer = next((writer for pattern, writer in writers.items() if re.search(pattern, key)), None)
        is_skipped = writer is None or weight.ndim not in (2, 3) or (skipped and re.search(skipped, key))
        written, expanded = ({key: weight}, weight) if is_skipped else writer(key, weight)
        tensors.update(written)
        return expanded

    torch.manual_seed(0)
    width = AutoConfig.from_pretrained(path).get_text_config().hidden_size
    for key, weight in load_file(Path(path, "model.safetensors")).items():
        is_split = by_expert and re.search(FUSED_EXPERTS, key)
        twin_tensors[key] = write_by_expert(write, key, weight, width) if is_split else write(key, weight)
    assert tensors.keys() != twin_tensors.keys(), "nothing was quantized"
    name = f"{path}-quantized-{quantized.cache_info().currsize}"
    return copy_with(path, name, tensors, quantization.config), copy_with(path, name + "-twin", twin_tensors)


def write_by_expert(write, key, weight, width):
    """No expert's matrices may be square: their shape tells which axis has the inputs."""
    stem, name = key.rsplit(".", 1)
    names = ["down"] if name == "down_proj" else ["gate", "up"]
    is_transposed = weight.shape[2 if name == "down_proj" else 1] == width
    experts = [
        torch.cat(
            [
                write(f"{stem}.{index}.{name}_proj.weight", part.clone())
                for name, part in zip(names, expert.chunk(len(names)), strict=True)
            ]
        )
        for index, expert in enumerate(weight.mT.contiguous() if is_transposed else weight)
    ]
    return torch.stack(experts).mT if is_transposed else torch.stack(experts)


def copy_with(path, target, tensors=None, quantization_config=None):
    shutil.copytree(path, target)
    if tensors:
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, Path(target, "model.safetensors"))
    if "quantization" in (quantization_config or {}):
        Path(target, "hf_quant_config.json").write_text(json.dumps(quantization_config))
    elif quantization_config is not None:
        file = Path(target, "config.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": quantization_config}))
    return str(target)
