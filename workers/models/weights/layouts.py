"""A quantized checkpoint's tensors, grouped by layer, and how each format's become a `QuantizedMatrix`.

No code is ever rounded again. Everything is inferred from the tensors, so lists of layers to skip and settings for
single layers need no reading.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from math import ceil
from types import EllipsisType
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers import PreTrainedConfig

from workers.checkpoints import hub
from workers.checkpoints.quantization import Layout, StoredFormat, stored_format, unreadable
from workers.device import allows_fallback
from workers.kernels import fp8
from workers.kernels.quantized import Element, QuantizedMatrix, split_bytes
from workers.protocol.engine import Checkpoint, SetupError

Tensors = Mapping[str, torch.Tensor]  # by suffix

AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # in a word, of each of eight neighbouring outputs
MXFP4_GROUP = 32

# They are not used: where inputs are quantized, each token gets a scale of its own.
INPUT_SCALES = (
    ".input_scale",
    "_proj_input_scale",
    ".input_scale_ub",
    ".input_global_scale",
    ".input_zero_point",
    ".activation_scale",
)
FUSED_EXPERTS_SCALE = re.compile(r"(?<=_proj)_weight(?=_scale(_2)?$)")  # ModelOpt's names have this word more
ITEM_BYTES = {"I32": 4, "F32": 4, "I64": 8, "F16": 2, "BF16": 2}  # by safetensors' names; the others have one


class Naming(NamedTuple):
    """A layer's tensors are named by one stem and these suffixes."""

    markers: tuple[str, ...]  # any of these shows a quantized layer
    others: tuple[str, ...]
    plain: str  # what the layer's weight would be called if it were not quantized


QWEIGHT = Naming((".qweight",), (".qzeros", ".scales", ".g_idx"), ".weight")
NAMINGS: dict[Layout, Naming] = {
    "scaled": Naming(
        ("_scale", "_scale_inv"), ("", "_packed", "_shape", "_zero_point", "_g_idx", "_scale_2", "_global_scale"), ""
    ),
    "gptq": QWEIGHT,
    "gptq_v2": QWEIGHT,
    "awq": QWEIGHT,
    "mxfp4": Naming(("_blocks",), ("_scales",), ""),
}


def read_matrix(tensors: Tensors, stored: StoredFormat, dtype: torch.dtype) -> QuantizedMatrix:
    """Raises KeyError, ValueError or RuntimeError for tensors that are not what the format says."""
    return READERS[stored.layout](tensors, stored, dtype)


def _read_scaled(tensors: Tensors, stored: StoredFormat, dtype: torch.dtype) -> QuantizedMatrix:
    """FP8, ModelOpt and compressed-tensors. Despite its name, `_scale_inv` multiplies too."""
    if (codes := tensors["_packed" if "_packed" in tensors else ""]).dtype == torch.uint8:
        return _read_fp4(codes, tensors, stored, dtype)
    if "_scale_2" in tensors or "_global_scale" in tensors:
        raise ValueError("it has a second scale, but is not in NVFP4")
    scales = tensors["_scale"] if "_scale" in tensors else tensors["_scale_inv"]
    zeros = tensors["_zero_point"] if stored.has_zero_points else tensors.get("_zero_point")
    element: Element
    if "_packed" in tensors:  # int32 [out, words]; integers plus half their range, the earliest lowest
        *_, width, depth = tensors["_shape"].tolist()
        bits = _bits(depth, tensors["_packed"].shape[-1])
        codes, element = _in_order(_bytes(tensors["_packed"]), bits, depth)
        if zeros is not None and zeros.dtype == torch.int32:  # packed too, but along the outputs
            zeros = _signed(_bytes(zeros.mT), bits)[..., :width].mT
    elif tensors[""].dtype in (torch.int8, fp8.DTYPE):
        codes, depth = tensors[""].view(torch.uint8), tensors[""].shape[-1]
        element = "int8" if tensors[""].dtype == torch.int8 else "fp8"
    else:
        raise ValueError(f"it has scales, but its weights are {tensors[''].dtype}")
    if scales.ndim == codes.ndim + 2:  # ModelOpt's blocks: [rows, 1, columns, 1]
        scales = scales.squeeze((-3, -1))
    if element == "fp8" and zeros is not None:
        if zeros.float().any():
            raise ValueError("it has FP8 weights with zero points")
        zeros = None
    return _matrix(codes, element, depth, scales, zeros, tensors.get("_g_idx"), stored, dtype)


def _read_fp4(codes: torch.Tensor, tensors: Tensors, stored: StoredFormat, dtype: torch.dtype) -> QuantizedMatrix:
    """NVFP4's scales are e4m3, under a second one for the whole matrix. MXFP4's are exponents."""
    scales, depth = tensors["_scale"], 2 * codes.shape[-1]
    is_nvfp4 = scales.dtype == fp8.DTYPE
    if scales.itemsize != 1 or is_nvfp4 != ("_scale_2" in tensors or "_global_scale" in tensors):
        raise ValueError(f"its scales are {scales.dtype}, with{'out' * is_nvfp4} a second scale")
    if "_zero_point" in tensors and tensors["_zero_point"].float().any():
        raise ValueError("it has FP4 weights with zero points")
    matrix = _matrix(codes, "fp4", depth, scales.view(torch.uint8), None, None, stored, dtype)
    if not is_nvfp4:
        return matrix
    # ModelOpt's multiplies, and that of compressed-tensors divides. Layers that are joined each keep their own.
    whole = tensors["_scale_2"].float() if "_scale_2" in tensors else 1 / tensors["_global_scale"].float()
    return replace(matrix, row_scales=whole.reshape(*[-1] * (codes.ndim - 2), 1).expand(codes.shape[:-1]).contiguous())


def _read_gptq(tensors: Tensors, stored: StoredFormat, dtype: torch.dtype) -> QuantizedMatrix:
    """`qweight` is [words, out], packed along the inputs. `qzeros` is [groups, words], packed along the outputs."""
    words, zeros, groups = tensors[".qweight"], tensors[".qzeros"], tensors.get(".g_idx")
    width = words.shape[1]
    bits = _bits(width, zeros.shape[1])
    depth = len(words) * 32 // bits if groups is None else len(groups)
    if stored.layout == "gptq":  # version 1 took one from every zero, by subtracting from the whole word
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
    codes, element = _in_order(_bytes(words.T), bits, depth)
    zeros = _signed(_bytes(zeros), bits)[:, :width]
    return _matrix(codes, element, depth, tensors[".scales"].T, zeros.T, groups, stored, dtype)


def _read_awq(tensors: Tensors, stored: StoredFormat, dtype: torch.dtype) -> QuantizedMatrix:
    """`qweight` is [in, words] and `qzeros` [groups, words], both packed along the outputs."""

    def unpack(words: torch.Tensor) -> torch.Tensor:
        return split_bytes(_bytes(words)).view(len(words), -1, 8)[:, :, AWQ_PLACES].flatten(1)

    values, zeros = unpack(tensors[".qweight"]), unpack(tensors[".qzeros"]).view(torch.int8) - 8
    codes = values[::2] | values[1::2] << 4
    return _matrix(codes.T, "int4", len(values), tensors[".scales"].T, zeros.T, None, stored, dtype)


def _read_mxfp4(tensors: Tensors, stored: StoredFormat, dtype: torch.dtype) -> QuantizedMatrix:
    """`blocks` is [experts, out, groups, 16], and `scales` holds an exponent for each group."""
    blocks, scales = tensors["_blocks"].view(torch.uint8), tensors["_scales"].view(torch.uint8)
    if blocks.shape != (*scales.shape, MXFP4_GROUP // 2):
        raise ValueError(f"it has blocks of shape {[*blocks.shape]} and scales of shape {[*scales.shape]}")
    depth = scales.shape[-1] * MXFP4_GROUP
    return QuantizedMatrix(blocks.flatten(-2), scales, None, None, "fp4", depth, MXFP4_GROUP, dtype)


READERS: dict[Layout, Callable[[Tensors, StoredFormat, torch.dtype], QuantizedMatrix]] = {
    "scaled": _read_scaled,
    "gptq": _read_gptq,
    "gptq_v2": _read_gptq,
    "awq": _read_awq,
    "mxfp4": _read_mxfp4,
}


def _matrix(
    codes: torch.Tensor,
    element: Element,
    depth: int,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    groups: torch.Tensor | None,
    stored: StoredFormat,
    dtype: torch.dtype,
) -> QuantizedMatrix:
    """Gives every row its own scales and zeros. It checks every shape, since the kernels check none."""
    *experts, width, _ = codes.shape
    if scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)

    def by_row(grid: torch.Tensor) -> torch.Tensor:
        if grid.ndim < codes.ndim:  # one for the whole matrix, or one for each row
            grid = grid.reshape(()).expand(*experts, 1, 1) if grid.numel() == 1 else grid.reshape(*experts, -1, 1)
        if list(grid.shape[:-2]) != experts:
            raise ValueError(f"it has scales or zeros of shape {[*grid.shape]}")
        return grid.repeat_interleave(_block_size(width, grid.shape[-2], stored), dim=-2)[..., :width, :].contiguous()

    scales = by_row(scales)
    num_groups = scales.shape[-1]
    group_size = _block_size(depth, num_groups, stored)
    if zeros is not None:
        zeros = by_row(zeros).to(torch.int8).expand_as(scales).contiguous()
    if groups is not None:
        groups = _act_order(groups, (*experts, depth), group_size, num_groups)
    return QuantizedMatrix(codes.contiguous(), scales, zeros, groups, element, depth, group_size, dtype)


def _act_order(groups: torch.Tensor, shape: tuple[int, ...], group_size: int, num_groups: int) -> torch.Tensor | None:
    """None if the groups are in order. compressed-tensors says so with -1."""
    if groups.shape == shape:
        in_order = torch.arange(shape[-1], device=groups.device) // group_size
        if (groups == in_order).all() or (groups == -1).all():
            return None
        if groups.min() >= 0 and groups.max() < num_groups:
            return groups.int()
    raise ValueError(f"its g_idx does not put {shape[-1]} inputs into {num_groups} groups")


def _block_size(size: int, num_blocks: int, stored: StoredFormat) -> int:
    """The last block may be short, so the count alone does not tell."""
    if num_blocks in (1, size):
        return size // num_blocks
    fitting = [block for block in stored.block_sizes if ceil(size / block) == num_blocks]
    if len(fitting) != 1:
        raise ValueError(f"it has {num_blocks} scales for {size} weights, and groups of {sorted(stored.block_sizes)}")
    return fitting[0]


def _bits(num_values: int, num_words: int) -> int:
    for bits in (4, 8):
        if ceil(num_values * bits / 32) == num_words:
            return bits
    raise ValueError(f"it has {num_values} values in {num_words} words, which is neither 4 nor 8 bits for each")


def _bytes(words: torch.Tensor) -> torch.Tensor:
    if words.dtype != torch.int32:
        raise ValueError(f"it is packed into {words.dtype}")
    return words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def _in_order(codes: torch.Tensor, bits: int, depth: int) -> tuple[torch.Tensor, Element]:
    """From integers that are stored plus half their range, in whole words."""
    row_bytes = ceil(depth * bits / 8)
    if codes.shape[-1] < row_bytes:
        raise ValueError(f"it has too few words for {depth} inputs")
    return (codes[..., :row_bytes], "int4") if bits == 4 else (codes[..., :row_bytes] ^ 128, "int8")


def _signed(codes: torch.Tensor, bits: int) -> torch.Tensor:
    return split_bytes(codes).view(torch.int8) - 8 if bits == 4 else (codes ^ 128).view(torch.int8)


@dataclass(frozen=True)
class StoredLayer:
    name: str  # with the checkpoint's, for messages
    tensors: dict[str, Any]  # safetensors' slices, by suffix
    stored: StoredFormat
    dtype: torch.dtype

    @property
    def num_bytes(self) -> int:
        return sum(math.prod(part.get_shape()) * ITEM_BYTES.get(part.get_dtype(), 1) for part in self.tensors.values())

    @property
    def is_transposed(self) -> bool:
        """Whether the parameter that it stands for is the transpose of `read()`."""
        return self.stored.layout == "mxfp4" or self._is_packed_by_column

    @property
    def _is_packed_by_column(self) -> bool:
        """As ModelOpt saves experts that the model holds as [experts, in, out]."""
        if not {"", "_scale", "_scale_2"} <= self.tensors.keys():
            return False
        codes, scales = (self.tensors[suffix].get_shape() for suffix in ("", "_scale"))
        return len(codes) == 3 and codes[-1:] == scales[-1:]

    @property
    def dequantized_shape(self) -> list[int] | None:
        """That of its codes, if each has a place of its own. Only then can it be read transposed."""
        codes = self.tensors.get("")
        return None if codes is None or codes.get_dtype() == "U8" else codes.get_shape()

    def read(self, device: torch.device, *, transposed: bool = False) -> QuantizedMatrix:
        tensors = {suffix: part[...].to(device) for suffix, part in self.tensors.items()}
        if transposed or self._is_packed_by_column:
            tensors = {suffix: tensor.mT if tensor.ndim == 3 else tensor for suffix, tensor in tensors.items()}
        try:
            return read_matrix(tensors, self.stored, self.dtype)
        except KeyError as error:
            raise self.malformed(f"it lacks its tensor {error.args[0].lstrip('._') or 'of codes'}") from None
        except (ValueError, IndexError, RuntimeError) as error:
            if not allows_fallback(error):
                raise
            raise self.malformed(str(error)) from None

    def malformed(self, reason: str) -> SetupError:
        return SetupError(
            f"cannot read {self.name} as {self.stored.name}: {reason}. "
            "Check that config.json belongs to these weights, and that they were saved whole."
        )

    def __getitem__(self, _: EllipsisType) -> torch.Tensor:
        """The dequantized parameter. This is how transformers reads each entry of a state dict."""
        dequantized = self.read(torch.device("cpu")).dequantize()
        return dequantized.mT.contiguous() if self.is_transposed else dequantized


@contextmanager
def open_checkpoint(checkpoint: Checkpoint, config: PreTrainedConfig, dtype: torch.dtype) -> Iterator[dict[str, Any]]:
    """The state dict of the unquantized model, with a `StoredLayer` for each weight that is quantized."""
    stored = stored_format(checkpoint.name, config)
    if not (paths := hub.fetch_weights(checkpoint, hub.SAFETENSORS_FILES)):
        raise unreadable(checkpoint.name, f"it is quantized, and has no {' or '.join(hub.SAFETENSORS_FILES)}")
    with ExitStack() as stack:
        state: dict[str, Any] = {}
        for path in paths:
            # Not mapped: pages that were read would count as the actor's memory for as long as the file is open.
            file = stack.enter_context(safe_open(path, "pt", backend="pread"))
            keys = (key for key in file.offset_keys() if not key.endswith(INPUT_SCALES))
            state |= {FUSED_EXPERTS_SCALE.sub("", key): file.get_slice(key) for key in keys}
        if stored:
            _group_layers(state, checkpoint.name, stored, dtype)
        yield state


def _group_layers(state: dict[str, Any], name: str, stored: StoredFormat, dtype: torch.dtype) -> None:
    naming = NAMINGS[stored.layout]
    stems = {key.removesuffix(marker) for key in state for marker in naming.markers if key.endswith(marker)}
    for stem in stems:
        suffixes = [suffix for suffix in (*naming.markers, *naming.others) if stem + suffix in state]
        # Scales of the cache, and a model's own parameters that end alike, belong to no weight.
        if stored.layout == "scaled" and not {"", "_packed"} & set(suffixes):
            continue
        tensors = {suffix: state.pop(stem + suffix) for suffix in suffixes}
        state[stem + naming.plain] = StoredLayer(f"{stem} of {name}", tensors, stored, dtype)
    for key, value in state.items():  # transformers would take these codes for the weights themselves
        is_weight = not isinstance(value, StoredLayer) and not key.endswith(("scale", "zero_point"))
        if is_weight and value.get_dtype().startswith(("F8", "I8")):
            raise unreadable(name, f"{key} is in 8 bits, and has no scale of a kind that {stored.name} has")
