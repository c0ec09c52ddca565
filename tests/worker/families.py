"""What each model type needs, beyond the common settings, to be tiny and still use what sets it apart."""

_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SPARSE = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 8,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "index_topk": 8,
    "index_head_dim": 8,
    "index_n_heads": 32,  # with few heads, many scores tie at 0
}

FAMILIES = {
    "llama": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {**_EXPERTS, "mlp_only_layers": [1]},
    "granitemoe": {"num_local_experts": 8},
    "gemma": {"head_dim": 8},
    "mistral": {"sliding_window": 8},
    "gemma2": {"head_dim": 8, "sliding_window": 8, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "gpt_oss": {"head_dim": 8, "sliding_window": 8, "num_local_experts": 8, "num_experts_per_tok": 2},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},
    "qwen3_next": {
        **_EXPERTS,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "head_dim": 8,
        "shared_expert_intermediate_size": 16,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "mamba": {},
    "deepseek_v32": _SPARSE,
    "glm_moe_dsa": {**_SPARSE, "indexer_types": ["full", "shared", "full"]},
    "bloom": {},
}
