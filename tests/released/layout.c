/* Where release 0.1.0 has each field, and what its constants are. */
#include <narrowgauge.h>
#include <stdio.h>

#define HAS_TYPE(value, type) __builtin_types_compatible_p(__typeof__(value), type)
#define FIELD(owner, field, type, offset)                                       \
  {                                                                             \
    (offsetof(owner, field) == (offset)) && HAS_TYPE(((owner*)0)->field, type), \
        #owner "." #field " must be " #type " at offset " #offset               \
  }
#define VALUE(name, value) \
  { name == value, #name " must be " #value }

static const struct {
  int holds;
  const char* rule;
} kRules[] = {
    VALUE(NG_OK, 0),
    VALUE(NG_INVALID_ARGUMENT, 1),
    VALUE(NG_UNSUPPORTED_DEVICE, 2),
    VALUE(NG_RUNTIME_ERROR, 3),
    VALUE(NG_FLOAT32, 1),
    VALUE(NG_BFLOAT16, 2),
    VALUE(NG_FLOAT16, 3),
    VALUE(NG_E4M3, 4),
    VALUE(NG_INT32, 5),
    VALUE(NG_INT64, 6),
    VALUE(NG_INT4, 7),
    VALUE(NG_SILU, 0),
    VALUE(NG_GELU, 1),
    VALUE(NG_GELU_TANH, 2),
    VALUE(NG_SOFTMAX, 0),
    VALUE(NG_SIGMOID, 1),
    VALUE(NG_SEPARATE_ROW, 0),
    VALUE(NG_SHARED_ROW, 1),
    VALUE(NG_NO_ROW, 2),
    VALUE(NG_CPU, -1),
    VALUE(NG_WHOLE_AXIS, -1),
    VALUE(NG_MAX_RANK, 3),

    FIELD(ng_tensor, size, size_t, 0),
    FIELD(ng_tensor, data, void*, 8),
    FIELD(ng_tensor, format, int32_t, 16),
    FIELD(ng_tensor, rank, int32_t, 20),
    FIELD(ng_tensor, shape, int64_t[3], 24),
    FIELD(ng_tensor, strides, int64_t[3], 48),
    FIELD(ng_tensor, scale, float*, 72),
    FIELD(ng_tensor, scale_strides, int64_t[3], 80),
    FIELD(ng_tensor, block, int64_t[2], 104),

    FIELD(ng_context, size, size_t, 0),
    FIELD(ng_context, device, int32_t, 8),
    FIELD(ng_context, stream, void*, 16),
    FIELD(ng_context, workspace, void*, 24),
    FIELD(ng_context, workspace_bytes, size_t, 32),

    FIELD(ng_options, size, size_t, 0),
    FIELD(ng_options, batch_invariant, int32_t, 8),
    FIELD(ng_options, fast_accumulate, int32_t, 12),
    FIELD(ng_options, max_sms, int32_t, 16),
    FIELD(ng_options, expected_rows, int32_t, 20),
    FIELD(ng_options, plan, const char*, 24),

    FIELD(ng_gemm_args, size, size_t, 0),
    FIELD(ng_gemm_args, a, const ng_tensor*, 8),
    FIELD(ng_gemm_args, b, const ng_tensor*, 16),
    FIELD(ng_gemm_args, bias, const ng_tensor*, 24),
    FIELD(ng_gemm_args, offsets, const ng_tensor*, 32),
    FIELD(ng_gemm_args, counts, const ng_tensor*, 40),
    FIELD(ng_gemm_args, band_groups, const ng_tensor*, 48),
    FIELD(ng_gemm_args, out, const ng_tensor*, 56),
    FIELD(ng_gemm_args, a_scale, const float*, 64),
    FIELD(ng_gemm_args, options, const ng_options*, 72),

    FIELD(ng_moe_args, size, size_t, 0),
    FIELD(ng_moe_args, x, const ng_tensor*, 8),
    FIELD(ng_moe_args, gate_up, const ng_tensor*, 16),
    FIELD(ng_moe_args, down, const ng_tensor*, 24),
    FIELD(ng_moe_args, weights, const ng_tensor*, 32),
    FIELD(ng_moe_args, ids, const ng_tensor*, 40),
    FIELD(ng_moe_args, expert_map, const ng_tensor*, 48),
    FIELD(ng_moe_args, add, const ng_tensor*, 56),
    FIELD(ng_moe_args, out, const ng_tensor*, 64),
    FIELD(ng_moe_args, token_scale, const float*, 72),
    FIELD(ng_moe_args, hidden_scale, const float*, 80),
    FIELD(ng_moe_args, routed_scale, const float*, 88),
    FIELD(ng_moe_args, activation, int32_t, 96),
    FIELD(ng_moe_args, limit, float, 100),
    FIELD(ng_moe_args, options, const ng_options*, 104),

    FIELD(ng_masked_moe_args, size, size_t, 0),
    FIELD(ng_masked_moe_args, x, const ng_tensor*, 8),
    FIELD(ng_masked_moe_args, gate_up, const ng_tensor*, 16),
    FIELD(ng_masked_moe_args, down, const ng_tensor*, 24),
    FIELD(ng_masked_moe_args, counts, const ng_tensor*, 32),
    FIELD(ng_masked_moe_args, out, const ng_tensor*, 40),
    FIELD(ng_masked_moe_args, token_scale, const float*, 48),
    FIELD(ng_masked_moe_args, hidden_scale, const float*, 56),
    FIELD(ng_masked_moe_args, activation, int32_t, 64),
    FIELD(ng_masked_moe_args, limit, float, 68),
    FIELD(ng_masked_moe_args, options, const ng_options*, 72),

    FIELD(ng_quantize_args, size, size_t, 0),
    FIELD(ng_quantize_args, x, const ng_tensor*, 8),
    FIELD(ng_quantize_args, out, const ng_tensor*, 16),
    FIELD(ng_quantize_args, counts, const ng_tensor*, 24),
    FIELD(ng_quantize_args, static_scale, int32_t, 32),
    FIELD(ng_quantize_args, pow2, int32_t, 36),
    FIELD(ng_quantize_args, amax_limit, float, 40),
    FIELD(ng_quantize_args, amax_floor, float, 44),

    FIELD(ng_act_and_mul_args, size, size_t, 0),
    FIELD(ng_act_and_mul_args, gate_up, const ng_tensor*, 8),
    FIELD(ng_act_and_mul_args, out, const ng_tensor*, 16),
    FIELD(ng_act_and_mul_args, counts, const ng_tensor*, 24),
    FIELD(ng_act_and_mul_args, activation, int32_t, 32),
    FIELD(ng_act_and_mul_args, limit, float, 36),
    FIELD(ng_act_and_mul_args, pow2, int32_t, 40),

    FIELD(ng_route_args, size, size_t, 0),
    FIELD(ng_route_args, logits, const ng_tensor*, 8),
    FIELD(ng_route_args, bias, const ng_tensor*, 16),
    FIELD(ng_route_args, weights, const ng_tensor*, 24),
    FIELD(ng_route_args, ids, const ng_tensor*, 32),
    FIELD(ng_route_args, scale, const float*, 40),
    FIELD(ng_route_args, scoring, int32_t, 48),
    FIELD(ng_route_args, renormalize, int32_t, 52),
    FIELD(ng_route_args, groups, int32_t, 56),
    FIELD(ng_route_args, top_groups, int32_t, 60),

    FIELD(ng_sort_pairs_args, size, size_t, 0),
    FIELD(ng_sort_pairs_args, ids, const ng_tensor*, 8),
    FIELD(ng_sort_pairs_args, bucket_map, const ng_tensor*, 16),
    FIELD(ng_sort_pairs_args, capacities, const ng_tensor*, 24),
    FIELD(ng_sort_pairs_args, rows, const ng_tensor*, 32),
    FIELD(ng_sort_pairs_args, counts, const ng_tensor*, 40),
    FIELD(ng_sort_pairs_args, offsets, const ng_tensor*, 48),
    FIELD(ng_sort_pairs_args, row_tokens, const ng_tensor*, 56),
    FIELD(ng_sort_pairs_args, row_buckets, const ng_tensor*, 64),
    FIELD(ng_sort_pairs_args, buckets, int32_t, 72),
    FIELD(ng_sort_pairs_args, repeats, int32_t, 76),
    FIELD(ng_sort_pairs_args, gate_up_sizes, const ng_tensor*, 80),
    FIELD(ng_sort_pairs_args, down_sizes, const ng_tensor*, 88),
    FIELD(ng_sort_pairs_args, hidden, int32_t, 96),
    FIELD(ng_sort_pairs_args, intermediate, int32_t, 100),

    FIELD(ng_scatter_rows_args, size, size_t, 0),
    FIELD(ng_scatter_rows_args, x, const ng_tensor*, 8),
    FIELD(ng_scatter_rows_args, rows, const ng_tensor*, 16),
    FIELD(ng_scatter_rows_args, scales, const ng_tensor*, 24),
    FIELD(ng_scatter_rows_args, out, const ng_tensor*, 32),
    FIELD(ng_scatter_rows_args, out_scales, const ng_tensor*, 40),

    FIELD(ng_gather_rows_args, size, size_t, 0),
    FIELD(ng_gather_rows_args, x, const ng_tensor*, 8),
    FIELD(ng_gather_rows_args, rows, const ng_tensor*, 16),
    FIELD(ng_gather_rows_args, weights, const ng_tensor*, 24),
    FIELD(ng_gather_rows_args, ids, const ng_tensor*, 32),
    FIELD(ng_gather_rows_args, out, const ng_tensor*, 40),
};

int main(void) {
  int broken = 0;
  for (size_t i = 0; i < sizeof(kRules) / sizeof(kRules[0]); ++i) {
    if (kRules[i].holds) continue;
    fprintf(stderr, "%s\n", kRules[i].rule);
    broken = 1;
  }
  return broken;
}
