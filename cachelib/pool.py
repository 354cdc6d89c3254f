"""Reference counts for pages, and LRU eviction."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

# A block of a model without full attention has no pages, so nothing else would ever evict it.
SPARE_IDLE_EXTENTS = 1 << 16


@dataclass(eq=False, slots=True)
class Extent:
    """Pages that are held and freed together: a block, a recurrent state or an encoder's output."""

    pages: list[int]
    # The block before this one. A block holds its parent for as long as it is held itself, so a sequence
    # holds only its last block, and a long prefix costs nothing to share.
    parent: "Extent | None" = field(default=None, repr=False)
    ref_count: int = 1
    # Set while the extent is findable for reuse, and so must not change. Eviction calls it.
    forget: Callable[[], object] | None = None

    @property
    def is_exclusive(self) -> bool:
        return self.ref_count == 1 and self.forget is None


class PagePool:
    """A page is held, idle (unheld, but findable for reuse) or empty."""

    def __init__(self, num_pages: int) -> None:
        self._empty = list(reversed(range(num_pages)))
        # Least recently used first. A block falls idle before its parent, so the first is a leaf.
        self._idle: OrderedDict[Extent, None] = OrderedDict()
        self._max_idle = num_pages + SPARE_IDLE_EXTENTS
        self.num_free = num_pages
        self.copies: dict[int, int] = {}  # to be made before the next forward pass: a source for each target page

    def allocate(self, count: int, parent: Extent | None = None) -> Extent:
        """The caller's hold on `parent` passes to the new extent. Evicts no more than it must."""
        while len(self._empty) < count or len(self._idle) > self._max_idle:
            evicted, _ = self._idle.popitem(last=False)
            assert evicted.forget
            evicted.forget()
            evicted.forget = None
            self._empty += reversed(evicted.pages)
        self.num_free -= count
        return Extent([self._empty.pop() for _ in range(count)], parent)

    def writable(self, extent: Extent) -> Extent:
        """Copy on write: moves the caller's hold to a copy of the extent, unless nobody else can read it."""
        if extent.is_exclusive:
            return extent
        self.hold(extent.parent)
        self.release(extent)  # first, so that a full cache can evict it and write in place
        copy = self.allocate(len(extent.pages), extent.parent)
        self.copies.update(zip(copy.pages, extent.pages, strict=True))
        return copy

    def hold(self, extent: Extent | None) -> None:
        while extent:
            extent.ref_count += 1
            if extent.ref_count > 1:
                return
            del self._idle[extent]
            self.num_free -= len(extent.pages)
            extent = extent.parent

    def release(self, extent: Extent | None) -> None:
        while extent:
            extent.ref_count -= 1
            if extent.ref_count:
                return
            self.num_free += len(extent.pages)
            if extent.forget:
                self._idle[extent] = None
            else:
                self._empty += reversed(extent.pages)
            extent = extent.parent
