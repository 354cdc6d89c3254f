"""Derives a test's markers from what it uses, so that a new test needs none written by hand."""

import inspect
from types import CodeType, FunctionType

SLOW_MARKERS = {"ray", "download", "triton", "triton_compile", "gpu", "simulated_gpu", "matrix"}
# Each case of a test here runs a model or a whole job.
COSTLY_PATHS = (
    "tests/workers/",
    "tests/cachelib/",
    "tests/pipeline/resume/",
    "tests/pipeline/run/",
    "tests/jobs/tasks/",
    "tests/jobs/tools/",
    "tests/jobs/commands/",
    "tests/docs/",
)


def add_markers(items):
    """`make test-fast` and `make gpu-check` select tests by these. pyproject.toml describes each."""
    has_fast_case = set()
    for item in items:
        for name in _derived_markers(item):
            item.add_marker(name)
        test = item.path, item.originalname
        if test in has_fast_case or any(marker.name in SLOW_MARKERS for marker in item.iter_markers()):
            item.add_marker("slow")
        elif item.nodeid.startswith(COSTLY_PATHS):
            has_fast_case.add(test)


def _derived_markers(item):
    names, fixtures = _names_used_by(item), set(item.fixturenames)
    words = " ".join([item.name, *names]).lower()
    found = {
        "ray": item.path.parent.name == "end_to_end",
        "download": "downloaded" in names or "smollm" in fixtures,
        "triton": "triton" in words or "DEVICE" in names or item.path.parent.match("kernels/gpu"),
        "triton_compile": "tests.support.compile_triton" in names,
    }
    return [name for name, applies in found.items() if applies]


def _names_used_by(item):
    """The names in the test and in the functions of its module that it calls, and where imported ones are from."""
    scope, names = vars(item.module), set()
    pending = [inspect.unwrap(item.function).__code__]
    while pending:
        code = pending.pop()
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        new_names = set(code.co_names) - names
        names |= new_names
        for function in (scope.get(name) for name in new_names):
            if isinstance(function, FunctionType) and function.__globals__ is scope:
                pending.append(function.__code__)
            elif isinstance(function, FunctionType):
                names.add(function.__module__)
    return names
