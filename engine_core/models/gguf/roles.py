"""The role in the decoder of each GGUF tensor, by its name without its layer's prefix.

GGUF names a tensor by what it does, so one table serves all architectures but for a few names.
"""

# The roles of modules, which have a `.weight` and perhaps a `.bias`. {} is a number.
MODULES = {
    "token_embd": "embedding",
    "output_norm": "final_norm",
    "token_embd_norm": "final_norm",  # LFM2's name for it
    "output": "head",
    "per_layer_token_embd": "table",
    "per_layer_model_proj": "table_projection",
    "per_layer_proj_norm": "table_norm",
    "attn_norm": "mixer_norm",
    "attn_qkv": "query",  # where the family has one matrix too
    "attn_q": "query",
    "attn_k": "key",
    "attn_v": "value",
    "attn_q_norm": "query_norm",
    "attn_k_norm": "key_norm",
    "attn_output": "output",
    "attn_q_a": "query_down",
    "attn_q_a_norm": "query_latent_norm",
    "attn_q_b": "query_up",
    "attn_kv_a_mqa": "kv_down",
    "attn_kv_a_norm": "latent_norm",
    "attn_kv_b": "kv_up",
    "indexer.qk_proj": "index",
    "indexer.q_norm": "index_query_norm",
    "indexer.k_norm": "index_key_norm",
    "ple_table.{}": "ngram_table",
    "ple_key": "ngram_key",
    "ple_value": "ngram_value",
    "ple_norm_query": "ngram_query_norm",
    "ple_norm_key": "ngram_key_norm",
    "ple_norm_conv": "ngram_convolution_norm",
    "ple_conv1d": "ngram_convolution",
    "ssm_in": "state_input",
    "ssm_conv1d": "convolution",
    "ssm_norm": "state_norm",
    "ssm_out": "state_output",
    "shortconv.in_proj": "state_input",
    "shortconv.conv": "convolution",
    "shortconv.out_proj": "state_output",
    "ffn_norm": "mlp_norm",
    "post_attention_norm": "mlp_norm",
    "ffn_gate": "gate",
    "ffn_up": "up",
    "ffn_down": "down",
    "ffn_gate_inp": "router",
    "ffn_gate.{}": "expert_gate",
    "ffn_up.{}": "expert_up",
    "ffn_down.{}": "expert_down",
    "ffn_gate_shexp": "shared_gate",
    "ffn_up_shexp": "shared_up",
    "ffn_down_shexp": "shared_down",
    "ffn_gate_inp_shexp": "shared_scale",
    "ffn_latent_down": "latent_down",
    "ffn_latent_up": "latent_up",
}
GATED_DELTA_MODULES = {
    "attn_qkv": "delta_qkv",
    "ssm_in": "delta_qkv",
    "attn_gate": "delta_gate",
    "ssm_ba": "delta_strength",
    "ssm_beta": "delta_strength",
    "ssm_alpha": "delta_step",
}
GEMMA_MODULES = {
    "post_attention_norm": "mixer_output_norm",
    "post_ffw_norm": "mlp_output_norm",
    "post_ffw_norm_1": "dense_output_norm",
    "pre_ffw_norm_2": "experts_norm",
    "post_ffw_norm_2": "experts_output_norm",
    "inp_gate": "embedding_gate",
    "proj": "embedding_output",
    "post_norm": "embedding_output_norm",
}
# After the prefix of one mixer of streams, such as `hc_attn_`.
STREAM_MODULES = {
    "norm": "stream_norm",
    "down": "stream_down",
    "up": "stream_up",
    "inject": "stream_weights",
}
# After `nextn.`
MTP_MODULES = {
    "enorm": "embedding_norm",
    "hnorm": "hidden_norm",
    "eh_proj": "projection",
    "e_proj": "embedding_projection",
    "shared_head_norm": "final_norm",
}
# The roles of tensors that belong to no module.
PARAMETERS = {
    "attn_sinks.weight": "sinks",
    "ssm_a": "log_rate",
    "ssm_d": "skip",
    "ssm_dt.bias": "step_bias",
    "exp_probs_b.bias": "choice_bias",
    "ffn_up_exps.bias": "expert_up_bias",
    "ffn_down_exps.bias": "expert_down_bias",
    "ffn_gate_inp.scale": "router_gain",
    "ffn_down_exps.scale": "expert_scales",
    "layer_output_scale.weight": "layer_scale",
}
