"""Each check of the simulator can fail, and it leaves nothing behind."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

from cachelib.transfer import Download, upload
from tests.support.running import CUDA
from tests.support.simulated_gpu import Violation, simulated_gpu
from workers.device import capability

pytestmark = pytest.mark.simulated_gpu


@pytest.fixture
def gpu():
    with simulated_gpu(num_devices=2) as gpu:
        yield gpu


@triton.jit
def copy_four(source, target, READ_STEP: tl.constexpr, WRITE_STEP: tl.constexpr, READS_BACK: tl.constexpr):
    written = target + tl.program_id(0) * WRITE_STEP + tl.arange(0, 4)
    tl.store(written, tl.load(source + tl.program_id(0) * READ_STEP + tl.arange(0, 4)))
    if READS_BACK:
        tl.load(written)


@triton.jit
def round_and_cube(values, rounded, cubes, SIZE: tl.constexpr):
    places = tl.arange(0, SIZE)
    narrow = tl.load(values + places).to(rounded.dtype.element_ty)
    tl.store(rounded + places, narrow)
    halves = narrow.to(tl.bfloat16)
    tl.store(cubes + places, halves * halves * halves)


def captured(action):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        action()
    return graph


def test_it_holds_for_new_threads_and_leaves_nothing_behind():
    before = dict(vars(torch.cuda))
    with ThreadPoolExecutor(1) as pool:
        for version in [(8, 0), (8, 9)]:
            with simulated_gpu(capability=version), ThreadPoolExecutor(1) as inner:
                assert inner.submit(lambda: torch.ones(1, device="cuda").device).result() == CUDA
                assert capability(CUDA) == version
                pool.submit(int).result()  # its thread outlives the simulation
        with pytest.raises((AssertionError, RuntimeError)):
            pool.submit(torch.ones, 1, device="cuda").result()
    assert not torch.cuda.is_available()
    assert all(getattr(torch.cuda, name) is value for name, value in before.items() if callable(value))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda values: values + torch.ones(8), "mixes the devices"),
        (lambda values: values + values.to("cuda:1"), "mixes the devices"),
        (lambda values: values.numpy(), "numpy of a CUDA tensor"),
        (lambda values: values.to("cpu", non_blocking=True).sum(), "before its event"),
        (lambda values: captured(lambda: values.sum().item()), "waits for the device in a capture"),
        (lambda values: captured(lambda: upload([1], CUDA)), "from the host is captured"),
        (lambda values: captured(values.to("cuda:1").exp), "escapes the capture"),
        (lambda values: captured(values.clone().exp).replay(), "freed memory"),
        (lambda values: captured(lambda: copy_four[(1,)](values, values, 0, 0, False)), "compiled in a capture"),
        (lambda values: copy_four[(2,)](values.to("cuda:1"), values, 4, 4, False), "with memory of cuda:1"),
        (lambda values: copy_four[(1, 65536)](values.clone(), values, 4, 4, False), "refuses a grid"),
        (lambda values: copy_four[(2,)](values.clone()[:7], values, 4, 4, False), "illegal memory access"),
        (lambda values: copy_four[(2,)](values.clone(), values, 4, 3, False), "two programs write"),
        (lambda values: copy_four[(2,)](values, values, 3, 4, False), "reads what another writes"),
        (lambda values: copy_four[(2,)](values.clone(), values, 4, 4, True), "no barrier"),
    ],
)
def test_it_refuses_what_would_go_wrong_on_a_gpu(gpu, fault, message):
    with pytest.raises(Violation, match=message):
        fault(torch.ones(8, device=CUDA))


def test_it_notes_each_wait_and_none_for_upload_and_download(gpu):
    values = upload([1.0, 2.0], CUDA)
    assert (Download(values * 2).wait().tolist(), gpu.waits) == ([2, 4], [])
    for wait in (values.cpu, values.tolist, values.nonzero, lambda: values[values > 1], lambda: values[[0]]):
        gpu.forget()
        wait()
        assert len(gpu.waits) == 1


def test_a_replay_reads_new_values_and_runs_no_python(gpu):
    values, out, factors = torch.ones(2, device=CUDA), torch.empty(2, device=CUDA), [2]
    assert out.isnan().all()
    graph = captured(lambda: out.copy_(values * factors[0]))
    values.fill_(5)
    factors[0] = 3
    graph.replay()
    assert out.tolist() == [10, 10]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_kernels_round_as_torch_does(gpu, dtype):
    for seed in range(2):  # the second launch repeats the instructions that the first noted
        values = torch.randn(1024, generator=torch.Generator().manual_seed(seed)).half().float().to(CUDA)  # with ties
        rounded, cubes = torch.empty_like(values, dtype=dtype), torch.empty_like(values, dtype=torch.bfloat16)
        round_and_cube[(1,)](values, rounded, cubes, 1024)
        halves = values.to(dtype).bfloat16()
        assert torch.equal(rounded.float(), values.to(dtype).float())
        assert torch.equal(cubes, halves * halves * halves)
