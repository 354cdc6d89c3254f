"""Images on each way of running a model."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from cachelib import images
from tests.support.caches import opened
from tests.support.running import CPU, cache_for
from tests.support.triton_runs import DEVICE
from tests.support.vision import image_file, image_request, plain_logprobs, processor_of, vision_model
from tests.workers.models import devices
from tests.workers.models.runners.test_graphs import Recorder, with_graphs  # noqa: F401
from workers import loading
from workers.kernels.gpu import TritonKernels
from workers.kernels.reference import ReferenceKernels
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


@pytest.mark.usefixtures("with_graphs")
@pytest.mark.parametrize(("family", "num_replays"), [("gemma3", 2), ("qwen3_vl", 2), ("qwen3_5", 1)])
def test_graphs_replay_steps_with_images(zoo, family, num_replays):
    """Without its kernel, a delta net has graphs only for decoding."""
    path = vision_model(zoo, family)
    runner = loading.load_runner(Checkpoint(path), WITH_TOWER, pytest.fail)
    Recorder.num_replays = 0
    assert_logits_are_the_oracles(runner, path)
    assert Recorder.num_replays == num_replays


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_stock_layers_take_images(zoo, monkeypatch, family):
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


def test_deep_features_and_angles_follow_the_tokens_from_device_to_device(zoo, monkeypatch):
    path, text, first, last = (
        vision_model(zoo, "qwen3_vl"),
        "model.language_model",
        *(torch.device("cpu", n) for n in (0, 1)),
    )
    places = dict.fromkeys(["model.visual", f"{text}.embed_tokens", f"{text}.rotary_emb", f"{text}.layers.0"], first)
    places |= dict.fromkeys([f"{text}.layers.1", f"{text}.layers.2", f"{text}.norm", "lm_head"], last)
    devices.split_models(monkeypatch)
    monkeypatch.setattr(devices, "_device_map", lambda *_: places)
    monkeypatch.setattr(loading, "CpuKernels", ReferenceKernels)
    with devices.StandInDevices():
        weights = replace(WITH_TOWER, device=first, num_devices=2)
        runner = loading.load_runner(Checkpoint(path), weights, pytest.fail)  # its probe is the comparison
    assert (type(runner), runner.num_devices) == (FusedRunner, 2)


def test_the_probe_refuses_a_model_whose_images_come_out_wrong(zoo, monkeypatch):
    monkeypatch.setattr(images, "_shift_after", lambda image: 0)
    with pytest.raises(SetupError, match=r"qwen2_vl.* its logits for an image differ"):
        loading.load_runner(Checkpoint(vision_model(zoo, "qwen2_vl")), WITH_TOWER, pytest.fail)
