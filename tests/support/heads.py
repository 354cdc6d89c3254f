"""Tiny random-weight checkpoints that embed or classify."""

from functools import cache

import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from tests.support.families import FAMILIES
from tests.support.models import SIZES, byte_tokenizer

PAD = 2
ENCODERS = {
    "bert": {},
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"type_vocab_size": 1},
    "distilbert": {"hidden_dim": 128},
    "modernbert": {"local_attention": 16, "global_attn_every_n_layers": 2, "cls_token_id": 0, "sep_token_id": 1},
    "mpnet": {},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 64},
}


def _tokenizer(family):
    names = ["input_ids", *["token_type_ids"] * (family == "bert"), "attention_mask"]
    tokenizer = byte_tokenizer(model_input_names=names, model_max_length=200)
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(PAD)
    if family in ENCODERS:
        tokenizer.chat_template = None
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A </s>", "<s> $A </s> </s>:1 $B:1 </s>:1", [("<s>", 0), ("</s>", 1)]
        )
    return tokenizer


@cache
def _saved(root, family, labels, overrides):
    path = str(root / f"{family}-head-{_saved.cache_info().currsize}")
    sizes = {"intermediate_size": 128, **ENCODERS[family]} if family in ENCODERS else FAMILIES.get(family, {})
    config = AutoConfig.for_model(family, **SIZES | {"pad_token_id": PAD} | sizes | dict(overrides))
    if labels:
        config.id2label, config.label2id = dict(enumerate(labels)), {name: n for n, name in enumerate(labels)}
    torch.manual_seed(0)
    model = (AutoModelForSequenceClassification if labels else AutoModel).from_config(config)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1 * (parameter.ndim == 1)
    model.save_pretrained(path)
    _tokenizer(family).save_pretrained(path)
    return path


def headed(zoo, family, labels=(), **overrides):
    """A sequence classifier if it has `labels`, and otherwise a bare model."""
    return _saved(zoo.root, family, tuple(labels), tuple(overrides.items()))
