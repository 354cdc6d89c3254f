"""Models whose answers are known, and tokenizers with real chat templates."""

from importlib.metadata import distribution

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from tests.support.models import SIZES, byte_tokenizer


def template(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def tokenizer_with(name, special=(), ordinary=()):
    tokenizer = byte_tokenizer(name and template(name))
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.add_tokens(list(ordinary))
    return tokenizer


def scripted(folder, tokenizer, chain):
    """Its next token depends only on the last: that which follows it in the chain, or else the chain's first."""
    ids = tokenizer.convert_tokens_to_ids(chain)
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "eos_token_id": tokenizer.eos_token_id}
    model = AutoModelForCausalLM.from_config(LlamaConfig(**SIZES | sizes, intermediate_size=32))
    with torch.no_grad():
        model.model.layers[0].self_attn.o_proj.weight.zero_()
        model.model.layers[0].mlp.down_proj.weight.zero_()
        read, write = model.model.embed_tokens.weight.zero_(), model.lm_head.weight.zero_()
        read[:, 0] = 1
        for step, token in enumerate(ids):
            write[token, step] = 2
            read[token] = torch.eye(read.shape[1])[step + 1]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
