"""Saves a Llama-type checkpoint for llama.cpp. The file has no tokenizer: the benchmark feeds ids."""

from pathlib import Path

import gguf
import torch
from transformers import AutoModelForCausalLM


def export(name: str, path: Path, *, is_q8: bool) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise SystemExit("the llama.cpp peer takes plain Llama-type models only; leave it out with --peer")

    file = gguf.GGUFWriter(path, "llama")
    file.add_tokenizer_model("none")
    for key, value in {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "rope.dimension_count": config.head_dim,
    }.items():
        file.add_uint32(f"llama.{key}", value)
    file.add_float32("llama.attention.layer_norm_rms_epsilon", config.rms_norm_eps)
    file.add_float32("llama.rope.freq_base", config.rope_parameters["rope_theta"])

    # transformers rotates feature i with i + half; llama.cpp rotates neighbours.
    neighbours = torch.arange(config.head_dim).view(2, -1).T.flatten()
    renamed = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.requires_grad_(False).named_parameters():  # a tied head appears once
        module = key.removesuffix(".weight")
        if module.endswith(("q_proj", "k_proj")):
            weight = weight.unflatten(0, (-1, config.head_dim))[:, neighbours].flatten(0, 1)
        kinds = gguf.GGMLQuantizationType
        kind = kinds.F32 if weight.ndim == 1 else kinds.Q8_0 if is_q8 else kinds.F16
        file.add_tensor(f"{renamed[module]}.weight", gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    for write in (file.write_header_to_file, file.write_kv_data_to_file, file.write_tensors_to_file, file.close):
        write()
