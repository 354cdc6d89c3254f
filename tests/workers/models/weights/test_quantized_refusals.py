"""What cannot be read is refused by name: by the driver if the config shows it, and otherwise at load."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from pipeline.errors import JobError
from pipeline.models import resolve_models
from pipeline.spec.resources import ModelSpec
from tests.support.quantized import FORMATS, copy_with, quantized, scheme
from tests.support.running import load
from workers.checkpoints.quantization import stored_format
from workers.protocol.engine import SetupError

GPTQ, AWQ, COMPRESSED = (FORMATS[name].config for name in ("gptq", "awq", "compressed w4a16"))
FP6 = scheme("mxfp6-pack", 6, "group", "float", group_size=32)
LAYER = "model.layers.1.mlp.down_proj."


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "quantized as bitsandbytes"),
        ({"load_in_8bit": True}, "quantized as bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, r"modelopt \(NVFP4_AWQ\)"),
        ({"quantization": {"quant_algo": "W4A8_AWQ"}}, r"modelopt \(W4A8_AWQ\)"),  # in hf_quant_config.json
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "IQ1_S"}}}, "IQ1_S"),
        ({"group_size": 64, "bits": 4}, "MLX"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "FP8 e5m2"),
        (COMPRESSED | {"config_groups": {"a": FP6}}, "compressed-tensors mxfp6"),
        (COMPRESSED | {"config_groups": {"a": scheme("pack", 3, "channel")}}, "compressed-tensors int3"),
        (COMPRESSED | {"transform_config": {"config_groups": {}}}, "with transforms"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (GPTQ | {"bits": 3}, "3-bit GPTQ"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 2}}}, "2-bit GPTQ"),
        (GPTQ | {"checkpoint_format": "marlin"}, "GPTQ in the marlin layout"),
        (AWQ | {"version": "GEMV"}, "AWQ in the gemv layout"),
        ({"quant_method": "gptq"}, "malformed"),
    ],
)
def test_the_driver_names_a_format_that_it_cannot_read(zoo, tmp_path, config, named):
    path = copy_with(zoo.path(), tmp_path / "model", quantization_config=config)
    for keys in ({"name": path}, {"name": zoo.path(), "assistant": path}):
        with pytest.raises(JobError, match=f"{named}.*Use an unquantized checkpoint"):
            resolve_models(ModelSpec(**keys))


def test_fp8_may_be_named_as_torch_names_it(zoo, tmp_path):
    settings = {"quant_method": "fp8", "fmt": "float8_e4m3fn"}
    config = resolve_models(
        ModelSpec(name=copy_with(zoo.path(), tmp_path / "model", quantization_config=settings))
    ).config
    assert stored_format("model", config).name == "fp8-w8a8"


def test_the_driver_names_gguf(tmp_path):
    (tmp_path / "model-q4.gguf").write_bytes(b"GGUF")
    for name in (tmp_path, tmp_path / "model-q4.gguf", "owner/model-GGUF"):
        with pytest.raises(JobError, match="its weights are in GGUF"):
            resolve_models(ModelSpec(name=str(name)))


@pytest.mark.parametrize(
    ("format_name", "keys", "message"),
    [
        ("gptq", {"dtype": "int8"}, "already quantized as gptq-w4a16, which model.dtype int8"),
        ("compressed w8a8", {"dtype": "fp8"}, "already quantized as compressed-tensors-w8a8, which model.dtype fp8"),
        ("awq", {"adapter": "any"}, "quantized as awq-w4a16, and an adapter cannot be merged"),
    ],
)
def test_the_driver_refuses_keys_that_do_not_apply(zoo, format_name, keys, message):
    with pytest.raises(JobError, match=message):
        resolve_models(ModelSpec(name=quantized(zoo.path("qwen2"), format_name)[0], **keys))


def test_actors_are_sized_by_the_quantized_weights(zoo):
    path, twin = quantized(zoo.path("qwen2"), "gptq")
    estimate, unquantized = (resolve_models(ModelSpec(name=name)).weight_bytes for name in (path, twin))
    assert estimate == pytest.approx(Path(path, "model.safetensors").stat().st_size, rel=0.1)
    assert estimate < unquantized / 2


@pytest.mark.parametrize(
    ("format_name", "changes", "message"),
    [
        ("gptq", {"qzeros": None}, "down_proj of .* as gptq-w4a16: it lacks its tensor qzeros"),
        ("gptq", {"g_idx": torch.full([88], 3)}, "its g_idx does not put 88 inputs into 3 groups"),
        ("gptq", {"scales": torch.ones(7, 64)}, "it has 7 scales for 88 weights"),
        ("gptq", {"qweight": torch.zeros(5, 64, dtype=torch.int32)}, "too few words"),
        (
            "awq",
            {"qweight": torch.zeros(96, 8, dtype=torch.int32)},
            r"shape \[64, 96\], and the model's are \[64, 88\]",
        ),
        ("awq", {"act.scales": torch.ones(88)}, r"does not describe \(.*act.scales\)"),
        ("fp8 by block", {"weight_scale_inv": None}, "down_proj.weight is in 8 bits, and has no scale"),
        ("fp8 by block", {"weight": torch.ones(64, 88)}, "it has scales, but its weights are torch.float32"),
        ("compressed w4a16", {"weight_global_scale": torch.ones(1)}, "has a second scale, but is not in NVFP4"),
        ("modelopt nvfp4", {"weight_scale_2": None}, "float8_e4m3fn, without a second scale"),
        ("modelopt nvfp4", {"pre_quant_scale": torch.ones(96)}, r"does not describe \(.*pre_quant_scale\)"),
        ("compressed w4a16 with zeros", {"weight_zero_point": None}, "it lacks its tensor zero_point"),
    ],
)
def test_tensors_that_are_not_what_the_config_says_are_refused(zoo, tmp_path, format_name, changes, message):
    path, _ = quantized(zoo.path("qwen2", **{"intermediate_size": 96} if "fp4" in format_name else {}), format_name)
    tensors = load_file(Path(path, "model.safetensors")) | {LAYER + name: value for name, value in changes.items()}
    kept = {key: tensor for key, tensor in tensors.items() if tensor is not None}
    with pytest.raises(SetupError, match=message):
        load(copy_with(path, tmp_path / "changed", kept))


@pytest.mark.parametrize("format_name", ["fp8 by tensor", "gptq"])
def test_quantized_weights_are_refused_if_the_config_does_not_say_so(zoo, tmp_path, format_name):
    tensors = load_file(Path(quantized(zoo.path("qwen2"), format_name)[0], "model.safetensors"))
    with pytest.raises(SetupError, match=r"quantized weights that config\.json does not describe"):
        load(copy_with(zoo.path("qwen2"), tmp_path / "unmarked", tensors))
