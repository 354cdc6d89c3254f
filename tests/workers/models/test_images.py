"""Images on each way of running a model."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from cachelib import images
from tests.support.caches import opened
from tests.support.running import CPU, CUDA, cache_for
from tests.support.simulated_gpu import simulated_gpu
from tests.support.triton_runs import DEVICE
from tests.support.vision import image_file, image_request, plain_logprobs, processor_of, vision_model
from workers import loading
from workers.kernels.gpu import TritonKernels, graphs
from workers.models.encoders.image_cache import ImageFeatures
from workers.models.encoders.vision import Tower
from workers.models.matching.decoder import match_decoder
from workers.models.runners.fused import FusedRunner
from workers.models.weights.load import WeightConfig, load_model
from workers.protocol.engine import Checkpoint, SetupError

PARTS, ANSWER = (image_file(0, 24, 16), "?"), [40, 41]
WITH_TOWER = WeightConfig(CPU, torch.float32, with_tower=True)


def assert_logits_are_the_oracles(runner, path):
    request, cache = image_request(path, 0, PARTS), cache_for(runner)
    sequence, found = opened(cache, [*request.prompt, ANSWER[0]], images=request.images), []
    for count in len(request.prompt), 1:
        found.append(runner.run(cache.storage, cache.reserve([sequence], [count]), np.array([1])).cpu())
        cache.commit([sequence], [count])
    torch.testing.assert_close(torch.cat(found).log_softmax(-1), plain_logprobs(path, PARTS, ANSWER), atol=1e-3, rtol=0)


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl", "qwen3_5"])
def test_graphs_replay_steps_with_images(zoo, monkeypatch, family):
    path = vision_model(zoo, family, max_position_embeddings=48)
    with simulated_gpu() as gpu, monkeypatch.context() as patch:
        patch.setattr(graphs, "SIZES", (48,))  # which holds the whole prompt
        runner = loading.load_runner(Checkpoint(path), replace(WITH_TOWER, device=CUDA), pytest.fail)
        gpu.forget()
        assert_logits_are_the_oracles(runner, path)
    assert gpu.num_replays == 2


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_transformers_layers_take_images(zoo, monkeypatch, family):
    monkeypatch.setattr(loading, "match_decoder", lambda model: None)
    path = vision_model(zoo, family)
    assert_logits_are_the_oracles(loading.load_runner(Checkpoint(path), WITH_TOWER, pytest.fail), path)


@pytest.mark.parametrize("family", ["gemma3", "qwen2_vl"])
@torch.inference_mode()
def test_tritons_kernels_look_ahead_and_rotate_by_axes(zoo, family):
    path, kernels = vision_model(zoo, family), TritonKernels()
    model, _ = load_model(Checkpoint(path), WeightConfig(DEVICE, torch.float32, with_tower=True))
    features = ImageFeatures(Tower(model, processor_of(path), kernels))
    assert_logits_are_the_oracles(FusedRunner(model, match_decoder(model), kernels, features), path)


@pytest.mark.simulated_gpu
def test_deep_features_and_angles_follow_the_tokens_from_device_to_device(zoo):
    path, weights = vision_model(zoo, "qwen3_vl"), replace(WITH_TOWER, device=CUDA, num_devices=3)
    with simulated_gpu(num_devices=3):
        runner = loading.load_runner(Checkpoint(path), weights, pytest.fail, kernels="torch")
        assert_logits_are_the_oracles(runner, path)
    assert (type(runner), runner.num_devices) == (FusedRunner, 3)


@pytest.mark.slow
def test_the_probe_refuses_a_model_whose_images_come_out_wrong(zoo, monkeypatch):
    monkeypatch.setattr(images, "_shift_after", lambda image: 0)
    with pytest.raises(SetupError, match=r"qwen2_vl.* its logits for an image differ"):
        loading.load_runner(Checkpoint(vision_model(zoo, "qwen2_vl")), WITH_TOWER, pytest.fail)
