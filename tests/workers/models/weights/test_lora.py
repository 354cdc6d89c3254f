"""An adapter gives the tokens of peft's unmerged model, or is refused."""

import json

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from jobs.commands.verify import describe
from pipeline.errors import JobError
from pipeline.models import resolve_models
from pipeline.spec.resources import ModelSpec
from tests.support.engines import family_requests, generate
from tests.support.families import FAMILIES
from tests.support.models import SIZES, VOCABULARY, byte_tokenizer
from tests.workers.models.weights.test_checkpoints import PROMPTS, build, continued
from workers.engine.hardware import Hardware
from workers.protocol.engine import Checkpoint, EngineSettings, SetupError
from workers.verification import verify


def trained(model, folder, save_embedding_layers="auto", **keys):
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, **{"target_modules": ["q_proj", "v_proj"]} | keys))
    for weight in adapted.parameters():
        weight.data += torch.randn_like(weight) * 0.2 * weight.requires_grad
    adapted.eval().save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return adapted


def assert_same_tokens(adapted, path, folder, prompts=PROMPTS[:2]):
    engine, info = build(name=path, adapter=folder)
    assert generate(engine, prompts, max_new_tokens=6) == [continued(adapted, prompt, 6) for prompt in prompts]
    assert info.warnings == ()


def agrees(path, folder):
    model = Checkpoint(str(path), adapter=Checkpoint(str(folder)))
    settings = EngineSettings(model, Checkpoint(str(path)), dtype="float32", cache_bytes=4 << 20)
    found = verify(settings, Hardware(torch.device("cpu")), family_requests("llama", max_new_tokens=6)[:2])
    return describe(found, "")[1]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"target_modules": ["q_proj", "lm_head"]}),
        ("llama", {"target_modules": ["q_proj", "embed_tokens"]}),
        ("llama", {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
        ("llama", {"trainable_token_indices": list(range(3, 200))}),
        ("llama", {"use_dora": True, "use_rslora": True, "rank_pattern": {"v_proj": 2}}),
        ("gemma3_text", {"target_modules": ["embed_tokens", "lm_head", "up_proj"]}),
        ("qwen3_moe", {"target_parameters": ["mlp.experts.gate_up_proj"]}),
        ("deepseek_v3", {"target_modules": ["q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]}),
    ],
    ids=str,
)
def test_any_layer_of_a_model_with_tied_embeddings(zoo, tmp_path, family, keys):
    path = zoo.path(family, tie_word_embeddings=True)
    assert_same_tokens(trained(AutoModelForCausalLM.from_pretrained(path), tmp_path, **keys), path, tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_added_tokens_come_with_the_adapters_tokenizer(zoo, tmp_path):
    tokenizer, model = byte_tokenizer(), AutoModelForCausalLM.from_pretrained(zoo.path())
    tokenizer.add_tokens([f"<new{number}>" for number in range(20)])
    tokenizer.save_pretrained(tmp_path)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = trained(model, tmp_path, modules_to_save=["embed_tokens", "lm_head"])
    assert len(resolve_models(ModelSpec(name=zoo.path(), adapter=tmp_path)).tokenizer) == len(tokenizer) > VOCABULARY
    assert_same_tokens(adapted, zoo.path(), tmp_path, [[5, len(tokenizer) - 1, 9]])
    assert agrees(zoo.path(), tmp_path)


def test_added_tokens_whose_rows_were_not_saved_are_refused(zoo, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(zoo.path())
    model.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    trained(model, tmp_path, save_embedding_layers=False, modules_to_save=["embed_tokens"])
    with pytest.raises(SetupError, match="did not save their rows of lm_head"):
        build(name=zoo.path(), adapter=tmp_path)


@pytest.mark.parametrize(
    ("loader", "keys"),
    [
        (AutoModelForImageTextToText, {"target_modules": ["q_proj", "up_proj", "linear_fc1"]}),
        (
            AutoModelForImageTextToText,
            {"target_modules": r"model\.language_model\..*up_proj", "alpha_pattern": {"language_model.layers.1.*": 32}},
        ),
        (AutoModelForCausalLM, {"target_modules": r"model\.layers\..*(up|q)_proj"}),
    ],
)
def test_either_class_of_a_multimodal_checkpoint(tmp_path, loader, keys):
    torch.manual_seed(0)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model("qwen3_5", text_config=SIZES | FAMILIES["qwen3_5_text"], vision_config=vision)
    path, folder = tmp_path / "model", tmp_path / "adapter"
    AutoModelForImageTextToText.from_config(config).save_pretrained(path)
    byte_tokenizer().save_pretrained(path)
    assert_same_tokens(trained(loader.from_pretrained(path), folder, **keys), path, folder)
    assert agrees(path, folder)


def test_an_adapter_of_another_model_is_refused(zoo, tmp_path):
    trained(AutoModelForCausalLM.from_pretrained(zoo.path()), tmp_path)
    sizes = [{"hidden_size": 32}, {"num_hidden_layers": 3}, {"num_hidden_layers": 1}]
    for other in (zoo.path("gpt2"), *(zoo.path(**size) for size in sizes)):
        with pytest.raises(SetupError, match="cannot merge"):
            build(name=other, adapter=tmp_path)


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("alora_invocation_tokens", [5], "alora"),
        ("layer_replication", [[0, 2]], "replic"),
        ("task_type", "SEQ_CLS", "SEQ"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(zoo, tmp_path, key, value, named):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", key: value}))
    with pytest.raises(JobError, match=named):
        resolve_models(ModelSpec(name=zoo.path(), adapter=tmp_path))


def test_a_merge_that_changes_the_logits_is_refused(zoo, tmp_path, monkeypatch):
    path = zoo.path(tie_word_embeddings=True)
    with pytest.warns(UserWarning, match="."):
        trained(AutoModelForCausalLM.from_pretrained(path), tmp_path, target_modules=["lm_head"])
    monkeypatch.setattr("workers.models.weights.lora._untie", lambda model: None)
    with pytest.raises(SetupError, match="merging it moves the logits"):
        build(name=path, adapter=tmp_path)


def test_verify_sees_an_adapter_that_the_engine_ignores(zoo, tmp_path, monkeypatch):
    trained(AutoModelForCausalLM.from_pretrained(zoo.path()), tmp_path)
    monkeypatch.setattr("workers.models.weights.lora.merge_adapter", lambda *arguments: None)
    assert not agrees(zoo.path(), tmp_path)
