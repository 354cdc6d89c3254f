import torch

from cachelib.layout import CacheLayout, LayerShape
from cachelib.manager import CacheManager
from cachelib.storage import PagedStorage


def make_cache(num_blocks, **options):
    layout = CacheLayout((LayerShape(1, 1, 1), LayerShape(2, 1, 2), LayerShape(1, 1, 1)), torch.float64)
    return CacheManager(PagedStorage(layout, num_blocks, torch.device("cpu")), **options)
