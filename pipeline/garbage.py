"""Keeps Python's cycle collector from taking half of the driver's time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

OBJECTS_BETWEEN_COLLECTIONS = 200_000


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Rows make many objects and no cycles, and a full collection walks the million that torch has."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], OBJECTS_BETWEEN_COLLECTIONS) if thresholds[0] else 0)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
