"""How the simulator reports a fault."""

import sys
from pathlib import Path

import torch

_NOT_CALLERS = str(Path(torch.__file__).parent), str(Path(__file__).parent)


class Violation(BaseException):
    """What would crash or give wrong results on a GPU. It is no Exception, so that no fallback hides it."""


def caller():
    """The innermost line that is neither torch's nor the simulator's."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_CALLERS):
        frame = frame.f_back
    return f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}"
