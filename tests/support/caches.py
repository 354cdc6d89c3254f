import torch

from cachelib.layout import CacheLayout, LayerShape
from cachelib.manager import CacheManager
from cachelib.storage import PagedStorage

FULL, WINDOW, SOURCE = (LayerShape(1, 4, 4, reach) for reach in ("full", "window", "source"))
LAYOUTS = {
    "attention": CacheLayout((FULL, LayerShape(2, 4, 8), FULL), torch.float32),
    "window": CacheLayout((WINDOW, WINDOW), torch.float32, window=20),
    "mixed": CacheLayout((WINDOW, WINDOW, FULL), torch.float32, window=33),
    "recurrent": CacheLayout((), torch.float32, state_units=2),
    "hybrid": CacheLayout((FULL, FULL, WINDOW, WINDOW), torch.float32, window=20, state_units=2),
    "encoder-decoder": CacheLayout((FULL, SOURCE, FULL, SOURCE), torch.float32),
}


def make_cache(num_pages, layout="attention", **options):
    layout = LAYOUTS[layout] if isinstance(layout, str) else layout
    return CacheManager(PagedStorage(layout, num_pages, torch.device("cpu")), **options)
