import pytest

pytest.register_assert_rewrite("tests.simulated_gpu.jobs")
