"""The settings that the hooks have taken into account: each is honoured, declined, or no matter for a result."""

from narrowgauge.plugins._layers import NVFP4_TENSORS, of_both_projections
from narrowgauge.plugins._settings import names

QUANT_KEY = names("dtype scale")
SCALE = names("dtype group_shape static")

# Of the quantisation configs. The formats that these select come as keys, and vLLM applies any transform itself.
QUANT_CONFIG = names("""
    activation_scheme args config exclude_modules fp8_config group_size ignore ignored_layers
    is_checkpoint_fp8_serialized is_checkpoint_mxfp8_serialized is_checkpoint_nvfp4_serialized kv_cache_quant_algo
    kv_cache_quant_method kv_cache_scheme moe_quant_algo mxfp8_config nvfp4_config quant_format quant_method
    quantization_args quantized_layers store_dtype target_scheme_map total_num_heads total_num_kv_heads transform_config
    w4a16_nvfp4_config weight_block_size
""")

LINEAR_TENSORS = ("weight", "input", "zero")  # how a format's names start; models attach others
LINEAR_PARAMETERS = names("input_scale weight weight_scale weight_scale_inv")
FP8_LINEAR_CONFIG = names("activation_quant_key input_dtype out_dtype weight_quant_key weight_shape")
INT4_LINEAR_CONFIG = names("""
    act_type full_weight_shape group_size out_type partition_weight_shape weight_type zero_points
""")
KERNEL_CHOICE = names("activation_key activation_quant_key compute_capability quantization weight_key")

MOE_LAYER = names("""
    apply_router_weight_on_input ckpt_down_proj_name ckpt_gate_proj_name ckpt_up_proj_name custom_routing_function
    e_score_correction_bias expert_map_manager hash_indices_table is_fused_checkpoint_transposed layer_name moe_config
    num_expert_group params_dtype quant_config renormalize routed_scaling_factor scoring_func swiglu_alpha swiglu_beta
    swiglu_limit topk_group use_grouped_topk
""")
# qat_activation_key says how to quantise the activations of NVFP4 experts, which stay in 16 bits.
MOE_CONFIG = names("""
    activation activation_situ_beta activation_situ_linear_beta defer_moe_finalize_max_num_tokens device
    elastic_ep_max_dp_size experts_per_token has_bias has_hash_routing hidden_dim hidden_dim_unpadded in_dtype
    intermediate_pad intermediate_size intermediate_size_per_partition intermediate_size_per_partition_unpadded
    is_lora_enabled max_capture_size max_num_tokens moe_backend moe_parallel_config num_experts
    num_local_experts num_logical_experts qat_activation_key require_decomposed_backend router_logits_dtype
    routing_method shared_expert_prefix skip_final_all_reduce swiglu_alpha swiglu_beta swiglu_limit
    tp_shard_with_padding
""")
PARALLEL_CONFIG = names("""
    all2all_backend dp_rank dp_size enable_eplb ep_rank ep_size mori_ep_v2 pcp_rank pcp_size sp_size tp_rank
    tp_size use_ep
""")

# The alpha and beta here are copies of the layer's, and the scales of tokens are read with any strides.
MOE_QUANT_CONFIG = names("_a1 _a2 _w1 _w2 gemm1_alpha gemm1_beta gemm1_clamp_limit is_scale_transposed")
MOE_OPERAND = names("bias dtype scale shape")
NVFP4_OPERAND = MOE_OPERAND | {"alpha_or_gscale"}

EXPERTS_CALL = names("""
    apply_router_weight_on_input expert_map expert_tokens_meta global_num_experts topk_ids topk_weights
    workspace13 workspace2
""")
TOKEN_COUNTS = names("expert_num_tokens expert_num_tokens_cpu")

MOE_PARAMETERS = of_both_projections(
    names(
        "expert_input_scale input_scale weight weight_chan_scale weight_packed weight_scale weight_scale_inv weight_shape"
    )
)

GROUP_METHOD = names("activation_key input_quant layer_name moe moe_config quant_config use_a16 weight_quant")
GROUP_PARAMETERS = of_both_projections(names("bias weight weight_packed weight_scale weight_shape"))
NVFP4_PARAMETERS = GROUP_PARAMETERS | of_both_projections(NVFP4_TENSORS)

RUNNER = names("""
    enable_dbo gate layer_name moe_config routed_experts routed_scale_mode routed_scaling_factor router
    shared_experts
""")
# image_sentinel_lo matters only beside bias_vl, and skip_padding only on ROCm.
ROUTER = names("""
    e_score_correction_bias global_num_experts image_sentinel_lo num_expert_group renormalize
    routed_scaling_factor scoring_func skip_padding top_k topk_group
""")
SHARED_EXPERT = names("expert_gate")
