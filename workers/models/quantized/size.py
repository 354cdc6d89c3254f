"""How much memory a checkpoint's weights will take, from its config alone."""

from transformers import PreTrainedConfig

from workers.models.quantized.formats import stored_format
from workers.models.support import count_parameters

SCALE_BITS = 1  # for each weight, at most: a float32 for each group of 32


def weight_bytes(config: PreTrainedConfig, value_bytes: int) -> int:
    """An estimate, for any checkpoint that is supported. `value_bytes` is the size of a weight that is not packed."""
    num_parameters, stored = count_parameters(config), stored_format(str(config.name_or_path), config)
    if stored is None:
        return num_parameters * value_bytes
    text = config.get_text_config()
    num_unpacked: int = 2 * text.vocab_size * getattr(text, "hidden_size", 0)  # the embedding and the head
    return (num_parameters - num_unpacked) * (stored.bits + SCALE_BITS) // 8 + num_unpacked * value_bytes
