"""A tiny config for each model family, and the path that it must take."""

GROUPED = {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 88}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20}
GEMMA = GROUPED | {"tie_word_embeddings": False}  # tied, a tiny one only repeats its last token
DELTA_NET = GROUPED | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
MAMBA_HYBRID = GROUPED | {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
LATENT = {
    "num_key_value_heads": 4,
    "intermediate_size": 88,
    "kv_lora_rank": 32,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 2,
    "topk_group": 1,
}
BART = {
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 88,
    "decoder_ffn_dim": 88,
    "init_std": 0.2,
    "pad_token_id": 2,
    "decoder_start_token_id": 0,
    "forced_eos_token_id": None,
}

ATTENTION = {
    "llama": GROUPED,
    "qwen2": GROUPED | {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": GROUPED,
    "mistral": GROUPED | {"sliding_window": 24},
    "gpt2": {},
    "mixtral": GROUPED | {"num_local_experts": 4},
    "qwen2_moe": GROUPED
    | EXPERTS
    | {"shared_expert_intermediate_size": 32, "use_sliding_window": True, "sliding_window": 20},
    "qwen3_moe": GROUPED | EXPERTS,
}
SPECIAL_ATTENTION = {
    "smollm3": GROUPED | {"no_rope_layers": [1, 0]},
    "phi3": {
        "num_key_value_heads": 2,
        "intermediate_size": 88,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.75},
    },
    "gemma": GEMMA,
    "gemma2": GEMMA | MIXED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "gemma3_text": GEMMA | MIXED | {"query_pre_attn_scalar": 12},
    "gemma3n_text": GROUPED
    | {
        "num_hidden_layers": 4,
        "layer_types": MIXED["layer_types"] * 2,
        "sliding_window": 20,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 272,
        "hidden_size_per_layer_input": 8,
        "laurel_rank": 4,
        "activation_sparsity_pattern": [0.0] * 4,
    },
    "gemma4_text": GROUPED
    | MIXED
    | {"global_head_dim": 32, "vocab_size_per_layer_input": 272, "hidden_size_per_layer_input": 8},
    "gpt_oss": GROUPED
    | MIXED
    | {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    },
    "deepseek_v2": LATENT | {"q_lora_rank": None},
    "deepseek_v3": LATENT,
    "glm4_moe_lite": LATENT,
    "minimax_m2": GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": GROUPED
    | {
        "intermediate_size_mlp": 88,
        "num_local_experts": 3,
        "attention_chunk_size": 20,
        "no_rope_layers": [1, 0],
        "floor_scale": 16,
    },
}
RECURRENT = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_next": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 32},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8, "head_dim": 16, "state_size": 8, "n_groups": 2, "chunk_size": 8},
    "falcon_h1": MAMBA_HYBRID | {"mamba_d_ssm": 128},
    "granitemoehybrid": MAMBA_HYBRID
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 88},
    "mamba": {"state_size": 8, "tie_word_embeddings": False},
    "falcon_mamba": {"state_size": 8, "tie_word_embeddings": False},
    "nemotron_h": GROUPED
    | {
        "num_hidden_layers": 3,
        "hybrid_override_pattern": "M*E",
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 8,
        "n_routed_experts": 4,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
    },
    "jamba": GROUPED
    | {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 2,
        "mamba_d_state": 8,
        "use_mamba_kernels": False,
    },
}
ENCODER_DECODER = {
    "t5": {
        "d_kv": 16,
        "d_ff": 88,
        "num_decoder_layers": 2,
        "decoder_start_token_id": 0,
        "pad_token_id": 2,
        "feed_forward_proj": "gated-gelu",
        "relative_attention_max_distance": 40,
    },
    "bart": BART,
    "mbart": BART,
    "marian": BART | {"decoder_vocab_size": 272},
    "m2m_100": BART,
    "whisper": BART
    | {"max_source_positions": 50, "max_target_positions": 448, "suppress_tokens": None, "begin_suppress_tokens": None},
}
OWN_ATTENTION = {
    "bloom": {},
    "mpt": {"max_seq_len": 256},
    "falcon": {"alibi": True, "multi_query": False},
}
FAMILIES = ATTENTION | SPECIAL_ATTENTION | RECURRENT | ENCODER_DECODER | OWN_ATTENTION
PATHS = dict.fromkeys(FAMILIES, "flat") | dict.fromkeys(OWN_ATTENTION, "padded")
FUSED_DENSE = ["llama", "qwen2", "qwen3", "mistral", "smollm3", "phi3", "gemma", "gemma2", "gemma3_text"]
FUSED_WITH_EXPERTS = ["mixtral", "qwen2_moe", "qwen3_moe"]
WITHOUT_ATTENTION = {"mamba2", "mamba", "falcon_mamba"}
