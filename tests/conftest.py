import importlib.util
import os
import signal
import uuid
from unittest import mock

# Set before any library reads them: tests talk to this machine only.
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    AWS_EC2_METADATA_DISABLED="true",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_AUTH_MODE="disabled",
    RAY_worker_niceness="0",  # or actors starve beside the other tests
    OMP_WAIT_POLICY="passive",  # tests run side by side, and a spinning thread would starve the other
)
os.environ.pop("RAY_ADDRESS", None)

import fsspec
import pytest
import torch

from tests.support.markers import add_markers
from tests.support.models import ModelZoo, downloaded

# A shell ignores SIGINT in a background job, and every child inherits an ignored or blocked signal.
# Tests that stop a job need both signals to act as they do in a terminal.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, signal.SIG_DFL)
signal.pthread_sigmask(signal.SIG_SETMASK, ())

os.fsync = lambda descriptor: None  # no test cuts the power, and waiting for the disk takes much of a small job's time
torch.set_num_threads(1)
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton"):
        importlib.import_module("tests.support.simulated_gpu.interpreter").install()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # All tests with Ray run in turn: `ray job submit` picks the newest cluster on a machine, whichever it was sent to.
    for item in items:
        item.add_marker(pytest.mark.xdist_group("ray" if item.path.parent.name == "end_to_end" else str(item.path)))
    add_markers(items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """After an illegal access every CUDA call of the process fails, so pytest-xdist must start a new worker."""
    try:
        return (yield)
    finally:
        if HAS_GPU and torch.cuda.is_initialized() and hasattr(item.config, "workerinput"):
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                os._exit(1)


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    return ModelZoo(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def smollm():
    return downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def s3():
    from tests.support.s3 import S3Server

    server = S3Server()
    with mock.patch.dict(os.environ, server.environment):
        yield server
    server.close()


@pytest.fixture
def bucket(s3):
    s3.refusal, name = lambda request: None, uuid.uuid4().hex
    fsspec.filesystem("s3").mkdir(name)
    return f"s3://{name}"
