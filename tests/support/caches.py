import torch

from cachelib.layout import CacheLayout, LayerShape
from cachelib.manager import CacheManager
from cachelib.storage import PagedStorage
from cachelib.tokens import TokenTable

FULL, WINDOW, SOURCE = (LayerShape(1, 4, 4, kind) for kind in ("full", "window", "cross"))
LAYOUTS = {
    "attention": CacheLayout((FULL, LayerShape(2, 4, 8), FULL), torch.float32),
    "window": CacheLayout((WINDOW, WINDOW), torch.float32, window=20),
    "mixed": CacheLayout((WINDOW, WINDOW, FULL), torch.float32, window=33),
    "recurrent": CacheLayout((), torch.float32, state_units=2),
    "hybrid": CacheLayout((FULL, FULL, WINDOW, WINDOW), torch.float32, window=20, state_units=2),
    "encoder-decoder": CacheLayout((FULL, SOURCE, FULL, SOURCE), torch.float32),
}


def make_cache(num_pages, layout="attention", device="cpu", **options):
    layout = LAYOUTS[layout] if isinstance(layout, str) else layout
    return CacheManager(PagedStorage(layout, num_pages, torch.device(device)), TokenTable(), **options)


def opened(cache, tokens, max_reused=None, **options):
    """A new sequence's id."""
    sequence = cache.tokens.add(tokens)
    cache.open(sequence, len(tokens) if max_reused is None else max_reused, **options)
    return sequence


def forked(cache, parent):
    child = cache.tokens.copy(parent)
    cache.fork(parent, child)
    return child
