"""Refuses, on a CPU, what would make a host wait for a GPU."""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

# `lift_fresh` is a tensor made of Python's numbers, which a GPU would get from ordinary memory.
WAITING_OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2", "lift_fresh"}
WAITING_METHODS = {"tolist", "numpy", "cpu", "item", "__bool__", "__int__", "__index__", "__float__"}


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        name = operator.overloadpacket.__name__
        assert name not in WAITING_OPERATORS, f"{name} waits for the device"
        if name in ("index", "index_put", "index_put_"):
            assert all(index is None or index.dtype != torch.bool for index in arguments[1]), "a mask as an index waits"
        return operator(*arguments, **options or {})


class _Methods(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        assert function.__name__ not in WAITING_METHODS, f"{function.__name__} waits for the device"
        return function(*arguments, **options or {})


@contextmanager
def forbid_waiting():
    with _Operators(), _Methods():
        yield


def as_the_device(function):
    """What stands in for a kernel may read any tensor."""

    def unwatched(*arguments, **options):
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return function(*arguments, **options)

    return unwatched
