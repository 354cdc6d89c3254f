"""A checkpoint's own code, as it was written for transformers 4. It swallows `cache=` and `position_ids=`."""

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput


class OldConfig(PreTrainedConfig):
    model_type = "old_style"

    def __init__(self, vocab_size=272, hidden_size=16, max_position_embeddings=256, **kwargs):
        self.vocab_size, self.hidden_size, self.max_position_embeddings = (
            vocab_size,
            hidden_size,
            max_position_embeddings,
        )
        super().__init__(**kwargs)


class OldModel(PreTrainedModel):
    config_class = OldConfig

    def __init__(self, config):
        super().__init__(config)
        self.words = torch.nn.Embedding(config.vocab_size, config.hidden_size)
        self.places = torch.nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.qkv = torch.nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def forward(self, input_ids, past_key_values=None, cache_position=None, **kwargs):
        if cache_position is None:
            cache_position = torch.arange(input_ids.shape[1])
        query, key, value = self.qkv(self.words(input_ids) + self.places(cache_position))[:, None].chunk(3, dim=-1)
        if past_key_values is not None:
            key, value = past_key_values.update(key, value, 0, {"cache_position": cache_position})
        visible = torch.arange(key.shape[2]) <= cache_position[:, None]
        attended = torch.nn.functional.scaled_dot_product_attention(query, key, value, visible)
        return CausalLMOutput(logits=self.lm_head(attended[:, 0]))
