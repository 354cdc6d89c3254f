"""Tiny random-weight checkpoints, and real ones from the Hub."""

import os
import subprocess
import sys

import torch
from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    PreTrainedTokenizerFast,
    WhisperFeatureExtractor,
)

from tests.support import fetch_model
from tests.support.families import FAMILIES

SPECIAL_TOKENS = ["<s>", "</s>", "<|turn|>"]
VOCABULARY = 272  # the special tokens, 256 bytes, and some padding
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n"
    "{% if enable_thinking is false %}(no thought){% endif %}{% endif %}"
)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,  # large, so that attention and positions decide the tokens
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}


def byte_tokenizer(chat_template=CHAT_TEMPLATE, **options):
    """One token for each byte, so that a multi-byte character spans several."""
    vocabulary = {token: i for i, token in enumerate(SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=chat_template, **options
    )


def model_class(config):
    if config.model_type == "whisper":
        return AutoModelForSpeechSeq2Seq
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


class ModelZoo:
    def __init__(self, root):
        self.root, self._paths = root, {}

    def path(self, family="llama", blur=0.0, same_encoder=False, **overrides):
        """`blur` adds noise to the same weights, which makes an assistant that is sometimes right."""
        key = repr((family, blur, same_encoder, overrides))
        if key not in self._paths:
            self._paths[key] = path = str(self.root / f"{family}-{len(self._paths)}")
            torch.manual_seed(0)
            config = AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | overrides)
            model = model_class(config).from_config(config)
            for parameter in model.parameters():
                # Norms start at one and biases at zero, which would hide a kernel that ignores them.
                parameter.data += torch.randn_like(parameter) * 0.1 * (parameter.ndim == 1)
            for name, parameter in model.named_parameters():
                # A distilled assistant keeps its teacher's encoder, and so the embeddings that it reads.
                is_kept = same_encoder and ("encoder." in name or "shared" in name)
                parameter.data += torch.randn_like(parameter) * blur * (not is_kept)
            if family == "whisper":
                WhisperFeatureExtractor(chunk_length=1).save_pretrained(path)
            model.save_pretrained(path)
            byte_tokenizer().save_pretrained(path)
        return self._paths[key]


def downloaded(name, *head):
    """Fetches a model once, in a process of its own, so that the tests themselves stay offline."""
    if not isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
        command = [sys.executable, "-P", fetch_model.__file__, name, *head]
        subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=True)
    return name
