"""Loads models of real sizes, without their numbers, under a model of torch's CUDA allocator."""

import gc
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, modeling_utils

from cachelib.layout import LayerShape
from tests.support.allocator import GPU, modelled_memory
from workers import loading
from workers.checks.model import Probe
from workers.engine.hardware import Hardware
from workers.kernels.interface import AttentionLayer, GatedMlp, RmsNorm, Rotary
from workers.models.matching.decoder import MatchedAttention, MatchedDecoder, MatchedLayer
from workers.models.modules import linear_weights
from workers.models.runners.fused import FusedRunner
from workers.models.weights import layouts
from workers.protocol.engine import Checkpoint

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton does not interpret")

MEMORY = 80 * 10**9
KEYS = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size"
MODELS = {"8B": ("llama", 4096, 14336, 32, 32, 128256), "32B": ("qwen3", 5120, 25600, 64, 64, 151936)}


class StoredTensor:
    def __init__(self, shape):
        self.get_shape, self.get_dtype = lambda: list(shape), lambda: "BF16"

    def __getitem__(self, _):
        return torch.empty(self.get_shape(), dtype=torch.bfloat16, device="meta")


def checkpoint_of(name, folder, monkeypatch):
    """Its file is empty, and reading it gives meta tensors."""
    family, *sizes = MODELS[name]
    keys = dict(zip(KEYS, sizes, strict=True))
    config = AutoConfig.for_model(family, **keys, num_key_value_heads=8, head_dim=128, max_position_embeddings=1 << 17)
    config.save_pretrained(folder)
    (folder / "model.safetensors").touch()
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config).state_dict()
    state = {key: StoredTensor(weight.shape) for key, weight in weights.items()}
    file = mock.MagicMock(keys=state.keys, offset_keys=state.keys, get_slice=state.get)
    file.__enter__.return_value = file
    monkeypatch.setattr(layouts, "safe_open", lambda *_, **__: file)
    monkeypatch.setattr(modeling_utils, "safe_open", lambda *_, **__: file)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # only this thread's tensors are seen
    return Checkpoint(str(folder))


def match_by_names(model):
    """Matching by behaviour needs numbers."""
    config = model.config
    norm = RmsNorm(torch.ones(config.hidden_size, device=GPU), 1e-6)
    rotary = Rotary(*(torch.empty(config.max_position_embeddings, 64, device=GPU) for _ in range(2)))
    attention = AttentionLayer(LayerShape(8, 128, 128), config.num_attention_heads, 0.1)

    def match(layer):
        *qkv, output = (linear_weights(getattr(layer.self_attn, f"{name}_proj")) for name in "qkvo")
        mlp = GatedMlp(*(linear_weights(getattr(layer.mlp, f"{name}_proj")) for name in ("gate", "up", "down")), "silu")
        return MatchedLayer(norm, MatchedAttention(attention, qkv, rotary, output), None, norm, mlp, None)

    layers = list(map(match, model.model.layers))
    return MatchedDecoder(model.model.embed_tokens, layers, norm, linear_weights(model.lm_head), None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "gigabytes"),
    [("8B", "bfloat16", 16.1), ("8B", "fp8", 9.1), ("32B", "bfloat16", 65.6), ("32B", "fp8", 34.4)],
)
def test_what_the_weights_leave_is_offered_to_the_kv_cache(tmp_path, monkeypatch, name, dtype, gigabytes):
    checkpoint, hardware = checkpoint_of(name, tmp_path, monkeypatch), Hardware(GPU)
    monkeypatch.setattr(loading, "match_decoder", match_by_names)
    # These run the engine on a small KV cache, after the last weight has its place.
    for owner, check in ((Probe, "check"), (Probe, "is_batch_invariant"), (loading, "_check_attention")):
        monkeypatch.setattr(owner, check, lambda *_: True)
    with modelled_memory(MEMORY) as allocator:
        runner = loading.load_runner(checkpoint, hardware.weight_config(dtype), pytest.fail, kernels="no-graphs")
        gc.collect()
        stranded = MEMORY - allocator.allocated() - hardware.free_bytes()
    assert (type(runner), runner.attention) == (FusedRunner, "triton")
    assert allocator.allocated() == pytest.approx(gigabytes * 1e9, rel=0.02)
    assert stranded <= 0.03 * MEMORY
    assert allocator.peak <= gigabytes * 1e9 + 0.05 * MEMORY  # so a model need not fit in 16 bits to run in 8
