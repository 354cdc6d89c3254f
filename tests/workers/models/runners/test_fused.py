import gc
import weakref

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.caches import opened
from tests.support.engines import random_tokens
from tests.support.families import FAMILIES, FUSED_DENSE, FUSED_WITH_EXPERTS
from tests.support.models import SIZES, VOCABULARY
from tests.support.oracle import all_logits
from tests.support.running import assert_logits_are_the_oracles, cache_for, load, related_rows, run_in_chunks
from workers import loading
from workers.kernels.cpu import CpuKernels
from workers.models.runners.fused import FusedRunner

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        *((family, {}) for family in FUSED_DENSE + FUSED_WITH_EXPERTS),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("llama", {"rope_parameters": LLAMA_3_ROPE, "hidden_act": "relu2"}),
        ("qwen3", {"rope_parameters": YARN}),
        ("gemma2", {"final_logit_softcapping": 1.5}),
    ],
)
def test_fused_layers_give_the_oracles_logits(zoo, family, keys):
    path = zoo.path(family, **keys)
    runner, warnings = load(path)
    assert (type(runner), runner.path, runner.attention, warnings) == (FusedRunner, "flat", "cpu-kernel", [])
    assert_logits_are_the_oracles(runner, path, related_rows(), chunk=70)


def test_the_text_side_of_a_multimodal_gemma_is_fused(tmp_path):
    torch.manual_seed(0)
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=SIZES | FAMILIES["gemma3_text"], vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    runner, warnings = load(str(tmp_path))
    assert (type(runner), warnings) == (FusedRunner, [])
    assert_logits_are_the_oracles(runner, str(tmp_path), [random_tokens(40)], chunk=25)


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2", "bloom"])
@pytest.mark.parametrize("num_logits", [(0, 0), (0, 2), (5, 1)])
def test_a_run_gives_the_logits_asked_for_of_the_tokens_on_the_device(zoo, family, num_logits):
    runner, _ = load(zoo.path(family))
    cache, rows = cache_for(runner), [random_tokens(5), random_tokens(9, 1)]
    batch = cache.reserve([opened(cache, [3] * len(row), 0) for row in rows], [5, 9])
    found = runner.run(cache.storage, batch, np.array(num_logits), torch.tensor(rows[0] + rows[1]))
    expected = [all_logits(zoo.path(family), row)[len(row) - n :] for row, n in zip(rows, num_logits, strict=True)]
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-3, rtol=1e-3)


def test_the_last_layer_is_finished_only_for_tokens_whose_logits_are_read(zoo, monkeypatch):
    mlp_rows, make = [], CpuKernels.norm_mlp

    def counting(kernels, norm, mlp):
        run = make(kernels, norm, mlp)
        return lambda update, residual: (mlp_rows.append(len(residual)), run(update, residual))[1]

    monkeypatch.setattr(CpuKernels, "norm_mlp", counting)
    runner, _ = load(zoo.path())
    cache = cache_for(runner)
    mlp_rows.clear()
    logits = runner.run(cache.storage, cache.reserve([opened(cache, random_tokens(30))], [30]), np.array([2]))
    assert (mlp_rows, logits.shape) == ([30, 2], (2, VOCABULARY))


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_each_layers_originals_are_released_before_the_next_is_prepacked(zoo, monkeypatch, quantization):
    originals, alive, load_model, make = [], [], loading.load_model, CpuKernels.norm_mlp

    def watched_model(*arguments):
        model, encoder = load_model(*arguments)
        for layer in model.model.layers:
            largest = [max(part.state_dict().values(), key=torch.numel) for part in (layer.self_attn, layer.mlp)]
            originals.append([weakref.ref(weight.untyped_storage()) for weight in largest])
        return model, encoder

    def counting(*arguments):
        alive.append(sum(any(weight() is not None for weight in layer) for layer in originals))
        return make(*arguments)

    monkeypatch.setattr(loading, "load_model", watched_model)
    monkeypatch.setattr(CpuKernels, "norm_mlp", counting)
    gc.disable()
    try:
        runner, _ = load(zoo.path(num_hidden_layers=4), quantization=quantization)
    finally:
        gc.enable()
    assert alive == [4, 3, 2, 1]
    assert run_in_chunks(runner, cache_for(runner), [random_tokens(5)], 5)[0].isfinite().all()
