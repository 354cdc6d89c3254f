"""Reference counts, and eviction of what was least recently used."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

# A block of a model without full attention has no pages, so nothing else would ever evict it.
SPARE_IDLE_EXTENTS = 1 << 16


@dataclass(eq=False, slots=True)
class Extent:
    """Pages that are held and freed together: a block, a recurrent state or an encoder's output."""

    pages: tuple[int, ...]
    holders: int = 1
    # Set while the extent is findable for reuse, and so must not change. Eviction calls it.
    forget: Callable[[], object] | None = None

    @property
    def is_exclusive(self) -> bool:
        return self.holders == 1 and self.forget is None


class PagePool:
    """A page is held, idle (unheld, but findable for reuse) or empty."""

    def __init__(self, num_pages: int) -> None:
        self._empty = list(reversed(range(num_pages)))
        self._idle: OrderedDict[Extent, None] = OrderedDict()  # least recently used first
        self._most_idle = num_pages + SPARE_IDLE_EXTENTS
        self.num_free = num_pages

    def allocate(self, count: int) -> Extent:
        """Evicts no more than it must. An extent that evicts its own size gets those same pages."""
        while len(self._empty) < count or len(self._idle) > self._most_idle:
            evicted, _ = self._idle.popitem(last=False)
            assert evicted.forget
            evicted.forget()
            self._empty += reversed(evicted.pages)
        self.num_free -= count
        return Extent(tuple(self._empty.pop() for _ in range(count)))

    def hold(self, extent: Extent) -> Extent:
        if extent.holders == 0:
            del self._idle[extent]
            self.num_free -= len(extent.pages)
        extent.holders += 1
        return extent

    def release(self, extent: Extent) -> None:
        """Release a sequence's blocks last to first, so that the oldest idle block is a leaf."""
        extent.holders -= 1
        if extent.holders == 0:
            self.num_free += len(extent.pages)
            if extent.forget:
                self._idle[extent] = None
            else:
                self._empty += reversed(extent.pages)
