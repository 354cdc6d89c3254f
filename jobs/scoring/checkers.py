"""Loads a user's own metric, so that the code which runs is the code whose hash is stored."""

import importlib.util
import inspect
import math
import os
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import xxhash

from pipeline.errors import JobError, first_line
from pipeline.sources.source import Values

_loaded: dict[str, str] = {}  # by module, the hash of the source that it ran


class Checker:
    def __init__(self, path: str) -> None:
        self.path = path
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        try:
            self._function, self.version = _load(*path.rpartition(":" if ":" in path else ".")[::2])
            signature = inspect.signature(self._function)
            self.takes_row = "row" in signature.parameters
            self.takes_reference = not self.takes_row or len(signature.parameters) > 2
            signature.bind(*["text"] * (1 + self.takes_reference), **({"row": {}} if self.takes_row else {}))
        except Exception as error:  # importing runs the user's code
            raise JobError(
                f"eval.metrics: cannot use {path} ({type(error).__name__}: {first_line(error)}); name a function of "
                "(prediction, reference), (prediction, reference, row) or (prediction, row) as module:function"
            ) from None

    def score(self, prediction: str, references: list[str], row: Values | None = None) -> float:
        """Against the best reference."""
        keywords = {"row": row} if self.takes_row else {}
        calls = [(prediction, reference) for reference in references] if self.takes_reference else [(prediction,)]
        try:
            values = [float(self._function(*texts, **keywords)) for texts in calls]
            if not all(map(math.isfinite, values)):
                raise ValueError(f"it returned {sum(values)}")
        except Exception as error:
            raise JobError(
                f"eval.metrics: {self.path} failed on {prediction[:80]!r} ({type(error).__name__}: "
                f"{first_line(error)}); mend it and run again, which generates nothing twice"
            ) from None
        return max(values)


def _load(module: str, name: str) -> tuple[Callable[..., Any], str]:
    version = _refresh(module)
    function = getattr(sys.modules[module], name)
    if (home := getattr(function, "__module__", None)) != module and home in sys.modules:  # imported from there
        version += _refresh(home)
        if getattr(function, "__name__", None) in vars(sys.modules[home]) and inspect.isfunction(function):
            function = vars(sys.modules[home])[function.__name__]
    return function, version


def _refresh(name: str) -> str:
    """Imports the module, or runs it again if its file has changed. Returns the hash of what it ran."""
    if name == "__main__":  # a script or a notebook cannot be run again, and nothing tells what it ran
        return uuid.uuid4().hex
    importlib.invalidate_caches()
    module = sys.modules.get(name)
    if module and not module.__spec__:
        return uuid.uuid4().hex
    spec = importlib.util.find_spec(name)
    if not spec or not (spec.origin or "").endswith(".py") or not (file := Path(str(spec.origin))).is_file():
        importlib.import_module(name)
        return ""
    source = file.read_bytes()
    version = xxhash.xxh3_64_hexdigest(source)
    if module and name not in _loaded and file.stat().st_ctime < psutil.Process().create_time():
        _loaded[name] = version
    if not module or _loaded.get(name) != version:
        sys.modules[name] = module or importlib.util.module_from_spec(spec)
        _loaded[name] = ""  # if it fails, it runs again next time
        # Not by `import`, whose bytecode cache misses an edit that keeps the file's size and second.
        exec(compile(source, file, "exec"), vars(sys.modules[name]))
        _loaded[name] = version
    return version
