"""A quantized checkpoint's tensors, grouped by layer and not yet read."""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import EllipsisType
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedConfig

from workers import hub
from workers.kernels.packed import PackedMatrix
from workers.messages import Checkpoint, SetupError
from workers.models.quantized.formats import StoredFormat, stored_format, unreadable
from workers.models.quantized.layouts import NAMINGS, read_matrix

SAFETENSORS_FILES = ("model.safetensors", "model.safetensors.index.json")
INPUT_SCALES = (".input_scale", ".input_scale_ub", ".input_zero_point", ".activation_scale")  # each token gets its own
ITEM_BYTES = {"I32": 4, "F32": 4, "I64": 8, "F16": 2, "BF16": 2}  # by safetensors' names; the others have one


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
        return self.stored.layout == "mxfp4"

    @property
    def unpacked_shape(self) -> list[int] | None:
        """That of its codes, if each has a place of its own. Only then can it be read transposed."""
        return self.tensors[""].get_shape() if "" in self.tensors else None

    def read(self, device: torch.device, *, transposed: bool = False) -> PackedMatrix:
        tensors = {suffix: part[...].to(device) for suffix, part in self.tensors.items()}
        if transposed:
            tensors = {suffix: tensor.mT if tensor.ndim == 3 else tensor for suffix, tensor in tensors.items()}
        try:
            return read_matrix(tensors, self.stored, self.dtype)
        except torch.OutOfMemoryError:
            raise
        except KeyError as error:
            raise self.malformed(f"it lacks its tensor {error.args[0].lstrip('._') or 'of codes'}") from None
        except (ValueError, IndexError, RuntimeError) as error:
            raise self.malformed(str(error)) from None

    def malformed(self, reason: str) -> SetupError:
        return SetupError(
            f"cannot read {self.name} as {self.stored.name}: {reason}. "
            "Check that config.json belongs to these weights, and that they were saved whole."
        )

    def __getitem__(self, _: EllipsisType) -> torch.Tensor:
        """The expanded parameter. This is how transformers reads each entry of a state dict."""
        expanded = self.read(torch.device("cpu")).expand()
        return expanded.mT.contiguous() if self.is_transposed else expanded


@contextmanager
def open_checkpoint(checkpoint: Checkpoint, config: PreTrainedConfig, dtype: torch.dtype) -> Iterator[dict[str, Any]]:
    """The state dict of the unquantized model, with a `StoredLayer` for each weight that is quantized."""
    stored = stored_format(checkpoint.name, config)
    assert stored
    with ExitStack() as stack:
        state: dict[str, Any] = {}
        for path in _paths(checkpoint):
            # Not mapped: pages that were read would count as the actor's memory for as long as the file is open.
            file = stack.enter_context(safe_open(path, "pt", backend="pread"))
            state |= {key: file.get_slice(key) for key in file.offset_keys() if not key.endswith(INPUT_SCALES)}
        _group_layers(state, checkpoint.name, stored, dtype)
        yield state


def _paths(checkpoint: Checkpoint) -> list[Path]:
    first = hub.fetch_first(checkpoint, SAFETENSORS_FILES)
    if first is None:
        raise unreadable(checkpoint.name, f"it is quantized, and has no {' or '.join(SAFETENSORS_FILES)}")
    if first.suffix != ".json":
        return [first]
    return [first.parent / name for name in sorted(set(json.loads(first.read_bytes())["weight_map"].values()))]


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
