"""An adapter is prompted as it was trained."""

import json

import pytest
from transformers import AutoTokenizer

from pipeline.models import resolve_models
from pipeline.spec.resources import ModelSpec
from tests.support.prompts import built

OWN = "Q: {{ messages[0].content }} A:"


@pytest.mark.parametrize("template", [OWN, None])
def test_an_adapters_chat_template_is_used_unless_the_job_names_a_tokenizer(zoo, tmp_path, template):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    (tmp_path / "adapter_model.safetensors").touch()
    tokenizer = AutoTokenizer.from_pretrained(zoo.path())
    base = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, tokenize=False
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(tmp_path)

    def shown(**keys):
        models = resolve_models(ModelSpec(name=zoo.path(), adapter=str(tmp_path), **keys))
        return tokenizer.decode(list(built(models, [{"prompt": "Hi"}])[0].tokens))

    assert shown() == ("Q: Hi A:" if template else base)
    assert shown(tokenizer=zoo.path()) == base
