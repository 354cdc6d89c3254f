"""A job picks LongRoPE's short or long frequencies for all its rows."""

import pytest
import torch

from pipeline.errors import JobError
from pipeline.models import resolve_models
from pipeline.spec.resources import ModelSpec
from tests.support.engines import random_tokens, requests_for
from tests.support.oracle import all_logits
from tests.support.running import CPU, cache_for, run_in_chunks
from workers.engine.hardware import Hardware
from workers.loading import load_runner
from workers.models.weights.load import WeightConfig
from workers.protocol.engine import EngineSettings
from workers.verification import verify

ORIGINAL_CONTEXT = 48
ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}


@pytest.fixture
def path(zoo):
    return zoo.path("phi3", original_max_position_embeddings=ORIGINAL_CONTEXT, rope_parameters=ROPE)


@pytest.mark.parametrize(("long_context", "context"), [(False, ORIGINAL_CONTEXT), (True, 256)])
def test_short_and_long_rows_get_the_frequencies_of_the_jobs_context(path, long_context, context):
    models, row = resolve_models(ModelSpec(name=path, long_context=long_context)), random_tokens(context)
    runner = load_runner(models.target, WeightConfig(CPU, torch.float32), pytest.fail)
    assert (models.context_length, runner.context_length, runner.is_batch_invariant) == (context, context, True)
    expected = all_logits(path, row)  # transformers picks by the length of this row
    assert torch.allclose(expected[:20], all_logits(path, row[:20]), atol=1e-3) != long_context
    for length in (context, 20):
        (found,) = run_in_chunks(runner, cache_for(runner), [row[:length]], 17)
        torch.testing.assert_close(found, expected[:length], atol=1e-3, rtol=1e-3)


def test_verify_replays_a_short_row_with_the_long_frequencies(path):
    model = resolve_models(ModelSpec(name=path, long_context=True)).target
    settings = EngineSettings(model, model, dtype="float32", cache_bytes=4 << 20, speculation="never")
    (comparison,) = verify(settings, Hardware(CPU), requests_for([random_tokens(20)], max_new_tokens=8)).comparisons
    assert (comparison.num_tokens, comparison.differences) == (8, [])


def test_the_key_is_refused_for_a_model_without_longrope(zoo):
    with pytest.raises(JobError, match=r"model\.long_context: .* has no LongRoPE"):
        resolve_models(ModelSpec(name=zoo.path(), long_context=True))
