"""The delta-net and expert kernels at real sizes. The compiler's process imports this, so it imports little."""

import numpy as np
import pytest
import torch

from cachelib.batch import StatePages
from cachelib.layout import STATE_UNIT_FLOATS
from cachelib.storage import StatePool
from tests.support.compile_triton import check_compiles
from workers.kernels.delta_net import DeltaNet, upload_tables
from workers.kernels.experts import Experts
from workers.kernels.gpu.delta_net import triton_delta_rule
from workers.kernels.gpu.experts import triton_experts


def launch_at_real_sizes(architecture):
    qwen3_5_4b, pages = (
        DeltaNet(16, 32, 128, 128, torch.empty(4, 8192), torch.empty(32), torch.empty(32)),
        np.zeros((2, 9)),
    )
    tables = upload_tables(np.array([1, 99]), StatePages(pages, np.array([1, 1]), pages), torch.device("cpu"))
    inputs = [torch.empty(100, width, dtype=torch.bfloat16) for width in (8192, 32, 32)]
    for first_unit, page_units in [(0, 512), (1, 3)]:
        pool = StatePool(torch.empty(1, STATE_UNIT_FLOATS), page_units)
        triton_delta_rule(qwen3_5_4b, pool, first_unit, tables, *inputs)

    qwen3_30b = Experts(*(torch.empty(128, *shape, dtype=torch.bfloat16) for shape in [(1536, 2048), (2048, 768)]))
    for num_tokens in (1, 70, 2048):
        hidden, weights = (torch.empty(num_tokens, width, dtype=torch.bfloat16) for width in (2048, 8))
        triton_experts(qwen3_30b, hidden, torch.zeros(num_tokens, 8, dtype=torch.long), weights)


@pytest.mark.parametrize("architecture", [80, 90])
def test_one_version_of_each_kernel_serves_every_layer_pool_and_step(architecture):
    assert check_compiles(launch_at_real_sizes, architecture) == {
        "convolve_chunks": 1,
        "convolve_runs": 1,
        "solve_chunks": 1,
        "scan_chunks": 1,
        "apply_delta_rule": 1,
        "sort_pairs": 1,
        "multiply_by_experts": 2,  # up, and down
        "sum_pairs": 1,
    }
