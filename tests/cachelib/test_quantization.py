import random
from dataclasses import replace

import pytest
import torch

from cachelib.layout import BLOCK_SIZE, CacheLayout, LayerShape
from cachelib.quantization import RowQuantizer, quantizers
from tests.support.caches import forked, make_cache, opened


@pytest.mark.parametrize("dims", [(64, 64), (80, 80), (96, 96), (128, 128), (192, 128)])
@pytest.mark.parametrize(("bits", "gain"), [(8, 1.8), (4, 3)])
def test_the_pool_is_really_smaller(dims, bits, gain):
    layout = CacheLayout((LayerShape(3, *dims),) * 5, torch.bfloat16)
    plain, quantized = (make_cache(4, variant).storage for variant in (layout, replace(layout, bits=bits)))
    assert plain.pages.nbytes >= gain * quantized.pages.nbytes
    views = [slots.rows for pool in quantized.layers for slots in (pool.keys, pool.values)]
    assert {view.untyped_storage().data_ptr() for view in views} == {quantized.pages.data_ptr()}


@pytest.mark.parametrize(("bits", "error"), [(8, 0.008), (4, 0.1)])
@pytest.mark.parametrize("dim", [12, 64, 80, 192])
@pytest.mark.parametrize("size", [0, 1e-9, 1, 1e6])
def test_packing_loses_no_more_than_its_bits_must(bits, error, dim, size):
    values = torch.randn(200, dim, generator=torch.Generator().manual_seed(0)) * size
    for quantizer in quantizers(bits, dim, dim):
        assert (quantizer.dequantize(quantizer.quantize(values)) - values).norm() <= error * values.norm()


@pytest.mark.parametrize("bits", [8, 4])
def test_reorders_and_rollbacks_keep_every_byte_in_its_beams_order(bits, monkeypatch):
    cache, draw = (
        make_cache(60, CacheLayout((LayerShape(2, 64, 64),) * 2, torch.float32, bits=bits), prefix_sharing=False),
        random.Random(0),
    )
    quantize, quantized_tokens, written = RowQuantizer.quantize, [], 0
    monkeypatch.setattr(
        RowQuantizer, "quantize", lambda self, values: quantized_tokens.append(len(values)) or quantize(self, values)
    )
    slots = [store for pool in cache.storage.layers for store in (pool.keys, pool.values)]

    def place(table, positions):
        return torch.tensor(table)[positions // BLOCK_SIZE], positions % BLOCK_SIZE

    beams = [
        (opened(cache, [0] * 100), [torch.empty(0, 2, store.rows.shape[-1], dtype=torch.uint8) for store in slots])
    ]
    for _ in range(25):
        for _ in range(draw.randint(1, 3)):  # several reorders in a row, with repeated indices
            chosen = [(forked(cache, sequence), stored) for sequence, stored in draw.choices(beams, k=4)]
            for sequence, _ in beams:
                cache.free(sequence)
            beams = chosen
        for index, (sequence, stored) in enumerate(beams):
            batch, new = cache.reserve([sequence], [3], [2]), torch.randn(len(slots), 3, 2, 64) * (index + 1)
            for store, values in zip(slots, new, strict=True):
                store.write(*place(batch.block_tables[0, 0], torch.tensor(batch.positions)), values)
                written += 3
            cache.commit([sequence], [kept := draw.randint(1, 3)])
            rows = [quantize(store.quantizer, values)[:kept] for store, values in zip(slots, new, strict=True)]
            beams[index] = sequence, [torch.cat(pair) for pair in zip(stored, rows, strict=True)]

    assert sum(quantized_tokens) == written
    for sequence, stored in beams:
        batch = cache.reserve([sequence], [1])
        pages, offsets = place(batch.block_tables[0, 0], torch.arange(batch.starts[0]))
        for store, rows in zip(slots, stored, strict=True):
            assert torch.equal(store.rows[pages, :, offsets], rows)
