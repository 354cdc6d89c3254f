"""Remote code and multimodal checkpoints."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from pipeline.errors import JobError
from pipeline.models import resolve_models
from pipeline.spec.resources import ModelSpec
from tests.support.engines import generate, mixed_prompts
from tests.support.families import FAMILIES
from tests.support.models import SIZES, byte_tokenizer
from tests.support.remote_model import OldConfig, OldModel
from workers.engine.build import build_engine
from workers.engine.hardware import Hardware
from workers.protocol.engine import EngineSettings

PROMPTS = mixed_prompts()[2:8]


def build(**keys):
    models = resolve_models(ModelSpec(**keys))
    settings = EngineSettings(
        models.target,
        models.tokenizer_source,
        models.assistant,
        dtype="float32",
        chunk_tokens=13,
        cache_bytes=1 << 22,
        speculation="always",
    )
    return build_engine(settings, Hardware(torch.device("cpu")))


@torch.no_grad()
def continued(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def test_remote_code_gets_cache_position_and_past_key_values(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    torch.manual_seed(0)
    OldConfig.register_for_auto_class()
    OldModel.register_for_auto_class("AutoModelForCausalLM")
    model, path = OldModel(OldConfig()), tmp_path / "old"
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.5)
    model.save_pretrained(path)
    byte_tokenizer().save_pretrained(path)

    with pytest.raises(JobError, match="trust_remote_code"):
        build(name=path)
    engine, info = build(name=path, assistant=path, trust_remote_code=True)
    assert (info.model_path, info.warnings) == ("single", ())
    assert generate(engine, PROMPTS, max_new_tokens=10) == [continued(model, prompt, 10) for prompt in PROMPTS]
    assert engine.counters.draft_tokens_accepted > 0


def test_the_text_side_of_a_multimodal_checkpoint(tmp_path):
    torch.manual_seed(0)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model("qwen3_5", text_config=SIZES | FAMILIES["qwen3_5_text"], vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    engine, info = build(name=tmp_path)
    assert (info.model_path, info.warnings) == ("flat", ())
    assert generate(engine, PROMPTS, max_new_tokens=6) == [continued(model, prompt, 6) for prompt in PROMPTS]
