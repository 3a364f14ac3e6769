"""The settings that the hooks have taken into account: each is honoured, declined, or no matter for a result."""

from narrowgauge.plugins._layers import NVFP4_TENSORS, of_both_projections
from narrowgauge.plugins._settings import names

# Of the quantisation configs. The formats that these select are told by the layer's tensors.
QUANT_CONFIG = names("""
    activation_scheme config exclude_modules group_size ignore ignored_layers is_checkpoint_fp8_serialized
    is_checkpoint_mxfp4_serialized is_checkpoint_nvfp4_serialized is_checkpoint_w4afp8_serialized is_fp4_experts
    kv_cache_quant_algo kv_cache_quant_method kv_cache_scheme linear_activation_scheme linear_fp8_config
    moe_activation_scheme packed_modules_mapping quant_format scale_fmt sparsity_ignore_list sparsity_scheme_map
    target_scheme_map use_mxfp8 use_per_token_activation weight_block_size
""")

LINEAR_PARAMETERS = names("bias input_scale weight weight_scale weight_scale_inv")

MOE_PARAMETERS = of_both_projections(
    names("input_scale weight weight_bias weight_packed weight_scale weight_scale_inv weight_shape")
)
NVFP4_PARAMETERS = MOE_PARAMETERS | of_both_projections((*NVFP4_TENSORS, "blockscale_swizzled"))

RUNNER_CONFIG = names("""
    activation apply_router_weight_on_input gate_up_interleaved gemm1_alpha gemm1_beta gemm1_clamp_limit
    hidden_size inplace intermediate_size_per_partition is_gated layer layer_id no_combine num_experts
    num_fused_shared_experts num_local_experts params_dtype routed_scaling_factor routing_method_type
    runner_backend silu_mul_keep_fp32 swiglu_limit top_k use_tp_all_gather_activation
""")

MOE_LAYER = RUNNER_CONFIG | names("""
    allow_fp8_blockwise_tail enable_qwen35_fp8_deferred_finalize intermediate_size prefix quant_config
    quant_method reduce_results serves_fused_mxfp4 use_presharded_weights use_weight_loader_fused
    uses_expert_location with_bias
""")

TOP_K_CONFIG = names("""
    allow_routed_experts_capture layer_id output_format renormalize routing_method_type runner_backend
    shared_experts top_k torch_native
""")
ANY_TOP_K = TOP_K_CONFIG | names("""
    _correction_bias_cache_key _correction_bias_dtype_cache apply_routed_scaling_factor_on_output correction_bias
    fused_shared_experts_scaling_factor num_expert_group routed_scaling_factor scoring_func sqrtsoftplus_log1p
    topk_group use_grouped_topk
""")

SHARED_LAYOUT = names("appended_by_layer fusion_disabled num_fused_shared_experts unfused_layers")
SHARED_EXPERT = names("allow_fused_down hidden_act hidden_size intermediate_size prefix quant_config")

STANDARD_DISPATCH = names("hidden_states hidden_states_pre_quant topk_output")
TOP_K_OUTPUT = names("packed_topk_ids router_logits topk_ids topk_weights")
DEEPEP_DISPATCH = names("""
    expected_m hidden_states hidden_states_scale masked_m num_recv_tokens_per_expert topk_ids topk_weights
""")
