"""Settings of the whole process that a run changes, and puts back."""

import gc
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

OBJECTS_BETWEEN_COLLECTIONS = 200_000


@contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    """Makes `ray job stop` and a scheduler's SIGTERM end a run as Ctrl-C does.

    A handler that the caller's program has set stays in place.
    """
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def keeping_sigterm_handler() -> Iterator[None]:
    """`ray.init` replaces it."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def overriding(holder: object, name: str, value: object) -> Iterator[None]:
    """For a library's setting that has no argument."""
    before = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, before)


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Keeps Python's cycle collector from taking half of the driver's time.

    Rows make many objects and no cycles, and a full collection walks the million that torch has.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], OBJECTS_BETWEEN_COLLECTIONS) if thresholds[0] else 0)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
