import numpy as np

from workers.kernels.sampler import NO_MASK, SamplingBatch
from workers.sampling.picker import noise_key


def sampling_batch(rows, temperature=1, top_k=0, top_p=1, min_p=0, keys=None, positions=None, mask=NO_MASK, masks=None):
    """Each setting is one for all draws, or a list."""
    count = len(rows)
    return SamplingBatch(
        rows=np.array(rows, np.int64),
        temperatures=np.full(count, temperature, np.float32),
        top_ks=np.full(count, top_k, np.int64),
        top_ps=np.full(count, top_p, np.float32),
        min_ps=np.full(count, min_p, np.float32),
        noise_keys=np.array(keys or [noise_key(7, b"row", draw) for draw in range(count)], np.uint64),
        positions=np.arange(count) if positions is None else np.array(positions),
        mask_rows=np.full(count, mask, np.int64),
        masks=np.zeros((0, 0), np.uint32) if masks is None else masks,
    )


def assert_follows(counts, probabilities):
    """Pearson's test at five standard deviations, with rare outcomes pooled."""
    total = sum(counts.values())
    assert all(probabilities.get(outcome, 0) > 0 for outcome in counts)
    cells = [(counts[outcome], p * total) for outcome, p in probabilities.items() if p * total >= 5]
    assert len(cells) >= 8
    cells.append((total - sum(seen for seen, _ in cells), max(total - sum(due for _, due in cells), 1)))
    assert sum((seen - due) ** 2 / due for seen, due in cells) < len(cells) + 5 * (2 * len(cells)) ** 0.5
