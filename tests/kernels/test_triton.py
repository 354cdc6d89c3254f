"""Without a GPU, these run in Triton's interpreter (see tests/conftest.py)."""

import os
import sys

import pytest
import torch

from tests.kernels.test_attention import LAYERS, check_against_dense
from tests.support.commands import CHECKOUT, execute
from tests.support.engines import answers, family_requests, make_engine
from tests.support.oracle import greedy
from workers.kernels.gpu import TritonKernels
from workers.models import loading

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(("layer", "bits"), [(LAYERS[1], 4), (LAYERS[2], 8), (LAYERS[4], None)])
def test_it_equals_dense_attention(layer, bits):
    check_against_dense(TritonKernels(torch.device(DEVICE)), layer, bits, DEVICE)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_an_engine_on_it_gives_the_oracles_tokens(zoo, monkeypatch, family):
    monkeypatch.setattr(loading, "CpuKernels", lambda: TritonKernels(torch.device("cpu")))
    engine, requests = make_engine(zoo.path(family), device=DEVICE), family_requests(family, max_new_tokens=3)[1:4]
    assert engine.runner.attention == "triton"
    assert answers(engine, requests) == [
        greedy(zoo.path(family), each.prompt, 3, source=next(iter(each.sources), None)) for each in requests
    ]


@pytest.mark.parametrize("architecture", [80, 90])
def test_it_compiles_within_a_small_cards_shared_memory(architecture, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = execute(sys.executable, "-m", "tests.support.compile_triton", architecture, cwd=CHECKOUT, env=environment)
    assert result.returncode == 0, result.stderr
    launches, shared_bytes = map(int, result.stdout.split())
    assert (launches, shared_bytes <= 99 << 10) == (10, True)
