"""CUDA GPUs that are not there. shardgen runs unchanged, down its CUDA branches and through its real graph recorder.

    @pytest.mark.simulated_gpu
    def test_something(zoo):
        path = zoo.path("llama")  # make checkpoints, and ask the oracle, outside the block
        with simulated_gpu(capability=(8, 0), num_devices=2, runs_kernels=False) as gpu:
            engine = make_engine(path, device="cuda", num_devices=2)
            gpu.forget()  # what loading did
            generate(engine, [[5, 6, 7]], max_new_tokens=3)
        assert "attend" in gpu.kernels and gpu.num_replays > 0
        assert {wait.reason for wait in gpu.waits} <= {"synchronize"}  # which comes before each capture

`SimulatedGpu` in device.py lists the options and the records. With `runs_kernels=False` nothing but the sampler is
computed, and the load checks pass: that is many times as fast, and still checks devices, waits and captures. To plant
a fault, let `gpu.before_launch(name)` raise or set `gpu.sticky_error`. With a real GPU the test is skipped.

A `Violation` is raised for:
- tensors of two devices in one call, `.numpy()` of GPU memory, and a Triton launch with another device's memory;
- reading a download before its event;
- a wait, a compilation or a copy from the host in a capture, and a replay on freed memory;
- in a kernel, an access out of bounds, a race, or a grid beyond CUDA's limits.
Fresh memory is NaN, and torch's matmuls refuse what cuBLAS refuses.

Time, concurrent streams, the caching allocator and cuBLAS's order of summation are not simulated. shortcuts.py has the
few values of shardgen's that are changed.
"""

from tests.support.simulated_gpu.install import simulated_gpu
from tests.support.simulated_gpu.violation import Violation

__all__ = ["Violation", "simulated_gpu"]
