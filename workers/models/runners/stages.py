"""Takes a transformers decoder's layers out of its own loop, so that they can run device by device, or as graphs.

The model's forward still does what comes before and after the layers. Each layer only notes its arguments
and hands its input on, and the last runs them all. By then every argument is known, so the few tensors
that all layers read (positions, cosines and sines) can travel with the hidden states from one device to the
next. accelerate's hooks fetch them from the first device, which makes that device wait for all the others.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate.hooks import remove_hook_from_submodules
from torch import nn
from transformers import PreTrainedModel

from workers.models.hooks import attend_to_nothing, route_attention

WATCHED_TOKENS = 3
RunDevices = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]


@dataclass(frozen=True)
class _Shared:
    """Stands for a tensor among a layer's arguments."""

    index: int


class _Call(NamedTuple):
    module: nn.Module
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    output: Any = None


class LayerStack:
    """Its tensors are the hidden states and then the shared ones, each [tokens, ...]."""

    def __init__(self, layers: Sequence[nn.Module], tuple_length: int | None) -> None:
        """`tuple_length` is that of a layer's output, if that is not just the hidden states."""
        self._tuple_length = tuple_length
        self._forwards = {layer: layer.forward for layer in layers}
        self._layers = {device: list(run) for device, run in itertools.groupby(layers, _device_of)}
        self.devices = list(self._layers)
        self._run_devices: RunDevices = self._run_in_turn
        self._calls: dict[nn.Module, _Call] = {}
        self._shared: list[torch.Tensor] = []
        for layer in layers:
            layer.forward = partial(self._note, layer)

    @contextmanager
    def running(self, run_devices: RunDevices) -> Iterator[None]:
        """Within this, a forward hands its tensors to `run_devices`, which calls `run_layers` or replays it."""
        self._run_devices = run_devices
        try:
            yield
        finally:
            self._run_devices = self._run_in_turn

    def run_layers(self, device: torch.device, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Those of one device, with the arguments of the pass in progress."""
        hidden, *shared = (tensor[None] for tensor in tensors)
        for layer in self._layers[device]:
            call = _replaced(self._calls[layer], _Shared, lambda stand_in: shared[stand_in.index])
            hidden = _hidden_of(self._forwards[layer](hidden, *call.arguments, **call.options))
        return [hidden[0]] if device == self.devices[-1] else [hidden[0], *tensors[1:]]

    def _run_in_turn(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        for device in self.devices:
            tensors = self.run_layers(device, [tensor.to(device) for tensor in tensors])
        return tensors

    def _note(self, layer: nn.Module, hidden: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        if layer is self._layers[self.devices[0]][0]:
            self._calls, self._shared = {}, []
        self._calls[layer] = _replaced(_Call(layer, arguments, options), torch.Tensor, self._share)
        if len(self._calls) == len(self._forwards):
            hidden = self._run_devices([tensor[0] for tensor in (hidden, *self._shared)])[0][None]
        return hidden if self._tuple_length is None else (hidden, *[None] * (self._tuple_length - 1))

    def _share(self, tensor: torch.Tensor) -> _Shared:
        for index, known in enumerate(self._shared):
            if known is tensor:
                return _Shared(index)
        self._shared.append(tensor)
        return _Shared(len(self._shared) - 1)


def take_layers(model: PreTrainedModel) -> LayerStack | None:
    """None unless the model is a plain chain of layers. What follows them goes to the last one's device."""
    decoder = model.get_decoder()
    if decoder is model:  # Llama 4 does not declare its own
        decoder = getattr(model, "model", model)
    lists = [child for child in decoder.children() if isinstance(child, nn.ModuleList)]
    if model.config.is_encoder_decoder or len(lists) != 1:
        return None
    layers = list(lists[0])
    shares_kv = getattr(model.config.get_text_config(), "num_kv_shared_layers", None)
    if shares_kv and len(set(map(_device_of, layers))) > 1:  # only accelerate's hooks take those to the next device
        return None
    inner = {module for layer in layers for child in layer.children() for module in child.modules()}
    calls = _watch(model, [module for module in model.modules() if module not in inner])
    places = [place for place, call in enumerate(calls) if call.module in layers]
    if not places or not _is_chain(chain := calls[places[0] : places[-1] + 1], layers):
        return None

    remove_hook_from_submodules(model)
    for call in calls[: places[0]]:
        _move(call.module, _device_of(layers[0]))
    for call in calls[places[-1] + 1 :]:
        _move(call.module, _device_of(layers[-1]))
    output = chain[0].output
    return LayerStack(layers, len(output) if isinstance(output, tuple) else None)


def _watch(model: PreTrainedModel, modules: list[nn.Module]) -> list[_Call]:
    """The calls to these modules in one pass, in the order in which they end."""
    calls: list[_Call] = []
    route_attention(model, attend_to_nothing)
    positions = torch.arange(WATCHED_TOKENS, device=model.device)[None]
    with ExitStack() as hooks:
        for module in modules:
            hook = module.register_forward_hook(lambda *call: calls.append(_Call(*call)), with_kwargs=True)
            hooks.enter_context(hook)
        model(input_ids=positions, position_ids=positions, use_cache=False)
    return calls


def _is_chain(calls: list[_Call], layers: list[nn.Module]) -> bool:
    """Whether each layer gets nothing from the one before but its hidden states, and only tensors by token."""
    if [call.module for call in calls] != layers or not all(call.arguments for call in calls):
        return False
    tensors: list[torch.Tensor] = []
    for call in calls:
        _replaced(call, torch.Tensor, tensors.append)
        if isinstance(call.output, tuple) and any(extra is not None for extra in call.output[1:]):
            return False
    is_linked = all(after.arguments[0] is _hidden_of(before.output) for before, after in itertools.pairwise(calls))
    return is_linked and all(tensor.shape[:2] == (1, WATCHED_TOKENS) for tensor in tensors)


def _replaced(call: _Call, kind: type, replace: Callable[[Any], Any]) -> _Call:
    """A dictionary stays the same object, since layers may pass things on in it."""

    def visit(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(visit, value))
        return replace(value) if isinstance(value, kind) else value

    return _Call(call.module, visit(call.arguments), {name: visit(value) for name, value in call.options.items()})


def _move(module: nn.Module, device: torch.device) -> None:
    """Not its children. A head that is tied to the embedding gets a copy."""
    for name, parameter in list(module.named_parameters(recurse=False)):
        if parameter.device != device:
            setattr(module, name, nn.Parameter(parameter.to(device), requires_grad=False))
    for name, buffer in list(module.named_buffers(recurse=False)):
        setattr(module, name, buffer.to(device))


def _device_of(layer: nn.Module) -> torch.device:
    return next(itertools.chain(layer.parameters(), layer.buffers())).device


def _hidden_of(output: Any) -> torch.Tensor:
    hidden: torch.Tensor = output[0] if isinstance(output, tuple) else output
    return hidden
