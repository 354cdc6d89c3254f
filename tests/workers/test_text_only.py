"""Text jobs on multimodal checkpoints whose images we do not take."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from pipeline.errors import JobError
from pipeline.models import resolve_models
from pipeline.spec.resources import ModelSpec
from tests.support.engines import outcomes
from tests.support.families import FAMILIES, MIXED
from tests.support.models import SIZES, byte_tokenizer
from workers.engine.build import build_engine
from workers.engine.hardware import Hardware
from workers.protocol.engine import EngineSettings
from workers.protocol.requests import Decoding, Request

TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
STEP = MIXED | {
    "head_dim": 16,
    "num_sliding_attention_heads": 6,
    "mlp_layer_types": ["dense", "sparse"],
    "n_routed_experts": 8,
    "num_local_experts": 8,
    "moe_intermediate_size": 32,
    "share_expert_dim": 32,
    "pad_token_id": 2,
}
GLM_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}


def text(family, **keys):
    return (
        {"model_type": family, "intermediate_size": 96, "num_key_value_heads": 2}
        | SIZES
        | FAMILIES.get(family, {})
        | keys
    )


CONFIGS = {
    "llava": {"text_config": text("llama"), "vision_config": TOWER},
    "llava_next": {"text_config": text("mistral"), "vision_config": TOWER},
    "internvl": {"text_config": text("qwen2"), "vision_config": TOWER},
    "aya_vision": {"text_config": text("cohere2"), "vision_config": TOWER},
    "lfm2_vl": {"text_config": text("lfm2"), "vision_config": TOWER},
    "glm4v": {
        "text_config": text("glm4v_text", rope_parameters=GLM_ROPE),
        "vision_config": {
            "depth": 1,
            "hidden_size": 32,
            "num_heads": 2,
            "out_hidden_size": 64,
            "intermediate_size": 32,
        },
    },
    "kimi_k25": {"text_config": text("deepseek_v3"), "vision_config": TOWER},
    "mistral3": {"text_config": text("deepseek_v3", model_type="mistral4"), "vision_config": TOWER},
    "llama4": {"text_config": text("llama4_text"), "vision_config": TOWER},
    "step3p7": {
        "text_config": text("step3p5", **STEP),
        "vision_config": TOWER,
    },
    "gemma4_unified": {
        "text_config": text(
            "gemma4_text", model_type="gemma4_unified_text", use_bidirectional_attention="vision", pad_token_id=2
        ),
    },
}


@pytest.mark.parametrize("family", CONFIGS)
def test_its_language_model_runs_flat_and_agrees_with_transformers(tmp_path, family):
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **CONFIGS[family])).eval()
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    checkpoint = resolve_models(ModelSpec(name=str(tmp_path))).target
    settings = EngineSettings(checkpoint, checkpoint, dtype="float32", cache_bytes=8 << 20, speculation="never")
    engine, info = build_engine(settings, Hardware(torch.device("cpu")))
    assert (info.model_path, info.warnings) == ("flat", ())
    prompt = list(range(10, 60))
    ((sample,),) = outcomes(engine, [Request(0, prompt, Decoding(max_new_tokens=4, logprobs=True))])
    logits = model(input_ids=torch.tensor([[*prompt, *sample.tokens[:-1]]])).logits[0, -4:]
    torch.testing.assert_close(torch.tensor(sample.logprobs), logits.log_softmax(-1).max(-1).values, atol=1e-4, rtol=0)


def test_code_of_a_checkpoints_own_counts_only_if_it_is_trusted(tmp_path):
    config = {"model_type": "vit", "auto_map": {"AutoModelForCausalLM": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(JobError, match=r"only its own code runs it; set model\.trust_remote_code"):
        resolve_models(ModelSpec(name=str(tmp_path)))
