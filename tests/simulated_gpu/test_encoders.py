"""Encoder-decoders, images, and the padded path."""

import pytest

from tests.simulated_gpu.jobs import (
    ATTENTION,
    DENSE,
    MILD,
    assert_agrees_with_float32,
    assert_images_agree_with_float32,
    run_job,
    text_requests,
)
from tests.support import vision

pytestmark = pytest.mark.simulated_gpu


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("t5", {"d_kv": 64}), ("whisper", {"init_std": 0.1, "max_target_positions": 48})],
    ids=["t5", "whisper"],
)
def test_an_encoder_decoder_agrees_with_float32(zoo, family, sizes):
    path = zoo.path(family, **sizes)
    job = run_job(path, text_requests(family), ATTENTION | {"store_heads"}, attention="triton")
    assert_agrees_with_float32(job, path)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_rows_with_images_agree_with_float32(zoo, family):
    path, rows = vision.vision_model(zoo, family, **MILD, max_position_embeddings=96), vision.mixed_rows()[2:]
    requests = [
        vision.image_request(path, row, parts, max_new_tokens=3, logprobs=True) for row, parts in enumerate(rows)
    ]
    assert_images_agree_with_float32(run_job(path, requests, DENSE, with_images=True), path, rows)


def test_the_padded_path_agrees_with_float32(zoo):
    path = zoo.path("bloom", **MILD)
    job = run_job(path, text_requests("bloom"), {"sample"}, attention="the model's own")
    assert_agrees_with_float32(job, path)
