"""A step with images or an encoder is launched without a wait for the GPU."""

import pytest
import torch

from tests.simulated_gpu.jobs import run_job
from tests.support import vision
from tests.support.engines import family_requests, make_engine, outcomes
from workers.protocol.requests import RowError

ENCODERS = ["t5", "bart", "whisper"]
FAMILIES = [*ENCODERS, *vision.VISION_FAMILIES]


def job_for(zoo, family):
    """A checkpoint, and rows whose inputs differ in size."""
    if family in ENCODERS:
        return zoo.path(family), family_requests(family, max_new_tokens=2)
    path, rows = vision.vision_model(zoo, family), vision.mixed_rows()[2:4]
    return path, [vision.image_request(path, row, parts, max_new_tokens=2) for row, parts in enumerate(rows)]


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(("family", "num_devices"), [*((family, 1) for family in FAMILIES), ("qwen2_5_vl", 2)])
def test_no_step_waits(zoo, family, num_devices):
    """`run_job` allows no wait but those around a capture."""
    has_images, gpu = family not in ENCODERS, {"runs_kernels": False, "num_devices": num_devices}
    attention = "triton+graphs" if has_images else "triton"
    job = run_job(*job_for(zoo, family), {"attend"}, attention=attention, gpu=gpu, with_images=has_images)
    assert not has_images or job.engine.runner.images.num_encoded >= 2


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_no_step_waits_on_a_real_gpu(zoo, family):
    """Without graphs, since a capture waits, and since the recorder makes this same check of what it captures."""
    path, requests = job_for(zoo, family)
    engine = make_engine(path, device="cuda", kernels="no-graphs", with_images=family not in ENCODERS)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            torch.ones(1, device="cuda").item()
        found = outcomes(engine, requests)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [outcome for outcome in found if isinstance(outcome, RowError)] == []
