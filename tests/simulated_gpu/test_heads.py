"""Embeddings and classifiers."""

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification

from tests.simulated_gpu.jobs import SMALL, assert_waits_only_to_capture
from tests.support.heads import headed
from tests.support.simulated_gpu import simulated_gpu
from workers.engine.build import build_any_engine
from workers.engine.hardware import Hardware
from workers.protocol.engine import Checkpoint, EngineSettings
from workers.protocol.requests import Decoding, Pooling, Request

pytestmark = pytest.mark.simulated_gpu
PROMPTS = [list(range(10, 50)), [7, 8, 9], list(range(100, 121))]


@pytest.mark.parametrize(
    ("family", "labels", "attention"),
    [
        ("modernbert", [], "triton"),
        ("bert", ["a", "b"], "triton"),
        ("mpnet", [], "the model's own"),
        ("qwen3", [], "triton+graphs"),
    ],
)
def test_a_model_with_a_head_agrees_with_float32(zoo, family, labels, attention):
    path, warnings = headed(zoo, family, labels, **SMALL, num_attention_heads=2), []
    model = Checkpoint(path, head="classify" if labels else "embed")
    settings = EngineSettings(model, model, max_sequences=4, chunk_tokens=48, cache_bytes=8 << 20)
    with simulated_gpu() as gpu:
        engine, info = build_any_engine(settings, Hardware(torch.device("cuda", 0)), warnings)
        gpu.forget()
        for row, prompt in enumerate(PROMPTS):
            engine.add(Request(row, prompt, Decoding(), pooling=Pooling(() if labels else ("mean",))))
        found = {}
        while engine.has_work:
            found |= {result.row: np.frombuffer(result.outcome.values, np.float32) for result in engine.step()}
    assert (warnings, info.dtype, engine.runner.attention) == ([], "bfloat16", attention)
    if info.model_path == "flat":  # otherwise transformers waits to see whether a step has padding
        assert_waits_only_to_capture(gpu)
    plain = (AutoModelForSequenceClassification if labels else AutoModel).from_pretrained(path).requires_grad_(False)
    for row, prompt in enumerate(PROMPTS):
        output = plain(torch.tensor([prompt]))[0][0]
        np.testing.assert_allclose(found[row], output if labels else output.mean(0), atol=0.08)
