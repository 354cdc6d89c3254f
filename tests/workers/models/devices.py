"""The CPU standing in for several GPUs: a tensor remembers which `cpu:N` it was put on, and may not meet another's."""

import sys
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from accelerate import dispatch_model
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from cachelib import storage, transfer
from workers import loading

READS = {"tolist", "item", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"}


class StandInDevices(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self._places = WeakKeyDictionary()  # by storage; memory that is not here is the host's
        self.moves = []  # (from, to, shape)
        self.reads = []  # what would make the host wait for a device

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        inputs = tree_leaves((arguments, options))
        places = {self._places.get(value.untyped_storage()) for value in inputs if torch.is_tensor(value)} - {None}
        if function == torch.Tensor.device.__get__ and places:
            return places.pop()
        target = next((value for value in inputs if isinstance(value, torch.device) and value.index is not None), None)
        if function is torch.Tensor.to and target and places == {target}:
            arguments = [torch.device("cpu") if value is target else value for value in arguments]
            options = {name: value for name, value in options.items() if name != "device"}
        elif function is torch.Tensor.to and target and places:
            self.moves.append((places.pop().index, target.index, tuple(arguments[0].shape)))
        elif function is torch.Tensor.copy_ and len(places) > 1:
            target, source = (self._places[tensor.untyped_storage()] for tensor in arguments[:2])
            self.moves.append((source.index, target.index, tuple(arguments[1].shape)))
        elif len(places) > 1 and function.__name__ not in ("__set__", "_has_compatible_shallow_copy_type"):
            raise RuntimeError(f"{function.__name__} got tensors on {places}")
        if places and function.__name__ in READS:
            self.reads.append(function.__name__)
        if function is torch.Tensor.cpu:
            return arguments[0].clone()

        result = function(*arguments, **options)
        if place := target or next(iter(places), None):
            for value in filter(torch.is_tensor, tree_leaves(result)):
                self._places.setdefault(value.untyped_storage(), place)
        return result


def split_models(monkeypatch):
    """Makes `num_devices` do on the CPU what it does on GPUs. Use it within `StandInDevices`."""
    load_model, upload = loading.load_model, transfer.upload

    def load_split(checkpoint, weights):
        model, encoder = load_model(checkpoint, replace(weights, device=torch.device("cpu"), num_devices=1))
        devices = _device_map(model, weights.num_devices)
        for name, device in devices.items():
            model.get_submodule(name).to(device)
        dispatch_model(model, devices, skip_keys=model._skip_keys_device_placement)
        return model, encoder

    monkeypatch.setattr(loading, "load_model", load_split)
    monkeypatch.setattr(storage, "_allocate", lambda *shape: torch.empty(shape[:2], dtype=torch.uint8, device=shape[2]))
    for module in list(sys.modules.values()):
        if vars(module).get("upload") is upload:
            monkeypatch.setattr(
                module, "upload", lambda values, device, dtype=None: upload(values, device, dtype).to(device)
            )


def _device_map(model, num_devices):
    """As accelerate makes it: modules fill the devices in the order in which they were declared."""
    devices, number = {}, 0
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.ModuleList) and name.count(".") == 1:
            for index in range(len(module)):
                number = index * num_devices // len(module)
                devices[f"{name}.{index}"] = torch.device("cpu", number)
        elif name.count(".") == 1 or name == "lm_head":
            is_tied = name == "lm_head" and model.config.tie_word_embeddings
            devices[name] = torch.device("cpu", 0 if is_tied else number)
    return devices
