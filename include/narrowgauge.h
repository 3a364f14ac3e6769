/* narrowgauge: 8-bit and 4-bit matrix products and Mixture-of-Experts layers. This is the whole C ABI.
 *
 * Every struct starts with its own size, so that later releases can add fields: zero the struct, then set
 * `size = sizeof(the struct)`. Zero is the default of every field. A call that does not return NG_OK for a
 * bad argument has written nothing, and ng_last_error() says why. Every function may be called from any
 * thread.
 */
#ifndef NARROWGAUGE_H
#define NARROWGAUGE_H

#include <stddef.h>
#include <stdint.h>

/* The release of this header. The build takes every other statement of the version from here. */
#define NG_VERSION_MAJOR 0
#define NG_VERSION_MINOR 2
#define NG_VERSION_PATCH 0

#define NG_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum ng_status {
  NG_OK = 0,
  NG_INVALID_ARGUMENT = 1,   /* a shape, format, stride or option breaks a rule */
  NG_UNSUPPORTED_DEVICE = 2, /* this build, driver or GPU cannot run the call */
  NG_RUNTIME_ERROR = 3       /* CUDA or the operating system reported a failure */
} ng_status;

typedef enum ng_format {
  NG_FLOAT32 = 1,
  NG_BFLOAT16 = 2,
  NG_FLOAT16 = 3,
  NG_E4M3 = 4,
  NG_INT32 = 5,
  NG_INT64 = 6,
  NG_INT4 = 7, /* two's complement, two to a byte, the even column in the low nibble */
  NG_E2M1 = 8, /* the elements of MXFP4 and NVFP4, in the same order */
  NG_E8M0 = 9, /* only for scales: 2^(byte - 127), and 255 is NaN */
  NG_INT8 = 10 /* two's complement: weights, and int4's zero points */
} ng_format;

/* What a gate g and its up value u become. */
typedef enum ng_activation {
  NG_SILU = 0, /* act(g) * u, for the first four */
  NG_GELU = 1,
  NG_GELU_TANH = 2,
  NG_RELU2 = 3,
  NG_SWIGLU_OAI = 4, /* g sigmoid(alpha g) * (u + beta); by default alpha is 1.702 and beta 1 */
  NG_SITU = 5        /* alpha tanh(g / alpha) sigmoid(g) * beta tanh(u / beta); by default 4 and 25 */
} ng_activation;

typedef enum ng_scoring { NG_SOFTMAX = 0, NG_SIGMOID = 1, NG_SQRT_SOFTPLUS = 2 } ng_scoring;

/* What ranks a group of experts: the sum of its two best scores, or its best. */
typedef enum ng_group_scoring { NG_GROUP_TOP2 = 0, NG_GROUP_MAX = 1 } ng_group_scoring;

#define NG_CPU (-1)        /* the device number of the host; CUDA devices count from 0 */
#define NG_WHOLE_AXIS (-1) /* in ng_tensor.block */
#define NG_MAX_RANK 3

/* A strided view of memory that the caller owns. Shapes and strides count elements, which may be nibbles.
 * NG_E4M3 tensors, and all weights, also have scales: value = (data - zero) * scale * global_scale,
 * and one scale covers block[0] x block[1] elements of the last two axes. The formats of weights:
 *   FP8    NG_E4M3  1, 128 or all rows by 128 or all columns  fp32, bf16, fp16 or e8m0 scales
 *   MXFP8  NG_E4M3  1 x 32 or 32 x 32                         e8m0
 *   int4   NG_INT4  1 x 32, 1 x 64 or 1 x 128                 fp32, bf16 or fp16
 *   MXFP4  NG_E2M1  1 x 32                                    e8m0
 *   NVFP4  NG_E2M1  1 x 16                                    e4m3
 *   int8   NG_INT8  1 x 128 or 1 x all columns                fp32, bf16 or fp16
 * Quantised activations are FP8 with fp32 scales. NVFP4, int8, and int4 with zero points need weight_only. */
typedef struct ng_tensor {
  size_t size;
  void* data;
  int32_t format; /* ng_format */
  int32_t rank;
  int64_t shape[NG_MAX_RANK];
  int64_t strides[NG_MAX_RANK];
  float* scale; /* [..., ceil(rows / block[0]), ceil(columns / block[1])] */
  int64_t scale_strides[NG_MAX_RANK];
  int64_t block[2];
  int64_t scale_format;                 /* the ng_format of what `scale` points to; 0: NG_FLOAT32 */
  const struct ng_tensor* zero;         /* optional, for int4: NG_INT8 in the shape of the scales */
  const struct ng_tensor* global_scale; /* optional, for NVFP4: fp32 [..., 1, 1] or [..., rows, 1] */
} ng_tensor;

/* Where a call runs. All its tensors and its workspace live on `device`. */
typedef struct ng_context {
  size_t size;
  int32_t device;
  void* stream;    /* a cudaStream_t; unused on the CPU */
  void* workspace; /* 16-byte aligned, may hold any bytes, and belongs to one call at a time */
  size_t workspace_bytes;
  /* Optional, in place of a workspace query. A call that needs more than workspace_bytes asks this, once and
   * before it writes anything, for a workspace that overlaps none of its arguments. NULL: out of memory. */
  void* (*allocate)(void* allocator, size_t bytes);
  void* allocator;
} ng_context;

typedef struct ng_options {
  size_t size;
  int32_t batch_invariant; /* a token's bits do not depend on the rest of the batch */
  int32_t fast_accumulate; /* allow tensor-core sums over more than 128 of K, also beside zero points */
  int32_t max_sms;         /* use at most this many SMs (threads, on the CPU); 0: all */
  int32_t expected_rows;   /* live rows per expert or group, a hint to the plan; 0: unknown */
  const char* plan;        /* one line of the call's plans query; NULL: let the library choose */
} ng_options;

/* The release of the library that was loaded, as "major.minor.patch". */
NG_API const char* ng_version(void);

/* The message of this thread's latest failed call. Valid until the thread's next call. */
NG_API const char* ng_last_error(void);

/* Loads every kernel for `device` now; otherwise the first call on it does. */
NG_API ng_status ng_init(int32_t device);

/* One line that names the back end which serves `device`. Fails, with the reason, where none does.
 * `*text` is valid until this thread's next call. */
NG_API ng_status ng_describe_device(int32_t device, const char** text);

/* Queries (ng_*_workspace, ng_*_plans) read shapes, formats, strides and options, never data: data pointers
 * may be NULL. A plans query gives the plans that could serve the call, one a line, the chosen one first;
 * `*text` is valid until this thread's next call.
 *
 * Activations that are not e4m3 yet are quantised with the static scale where there is one; otherwise in
 * 1 x 128 groups beside weights in 128 x 128 blocks, and row by row beside any others. With weight_only they
 * are multiplied as they are. */

/* out = a x b^T + bias + add. At most one of offsets, counts and band_groups is set:
 *   none         a [M, K], b [N, K], out [M, N]
 *   offsets      a [M, K], b [G, N, K], out [M, N]: rows offsets[g] up to offsets[g + 1] use b[g]
 *   band_groups  the same shapes: the 128 rows from 128 i on use b[band_groups[i]]
 *   counts       a [G, C, K], b [G, N, K], out [G, C, N]: the first counts[g] rows of a[g] use b[g]
 * Counts and offsets are clamped to the rows that exist, and an offset below an earlier one is raised to it.
 * Rows that belong to no group are not written. */
typedef struct ng_gemm_args {
  size_t size;
  const ng_tensor* a;           /* e4m3, which is used as given, or bf16 or fp16 */
  const ng_tensor* b;           /* in any format of weights */
  const ng_tensor* bias;        /* optional [N], or [G, N] where b has groups; fp32, bf16 or fp16 */
  const ng_tensor* offsets;     /* optional [G + 1] int32 or int64 */
  const ng_tensor* counts;      /* optional [G] int32 or int64 */
  const ng_tensor* band_groups; /* optional [ceil(M / 128)] int32 or int64 */
  const ng_tensor* out;         /* fp32, bf16 or fp16 */
  const float* a_scale;         /* optional static scale of a bf16 or fp16 a, one value on the device */
  const ng_options* options;    /* optional */
  const ng_tensor* add;         /* optional [M, N] in out's format, where b has no groups; may be out */
  int64_t weight_only;          /* do not quantise a, which is bf16 or fp16 */
} ng_gemm_args;

NG_API ng_status ng_gemm_workspace(const ng_gemm_args* args, int32_t device, size_t* bytes);
NG_API ng_status ng_gemm_plans(const ng_gemm_args* args, int32_t device, const char** text);
NG_API ng_status ng_gemm(const ng_gemm_args* args, const ng_context* context);

/* What some models' experts have besides their weights. */
typedef struct ng_expert_extras {
  size_t size;
  const ng_tensor* gate_up_bias;  /* optional [E, 2I] fp32, bf16 or fp16, in the order of gate_up's rows */
  const ng_tensor* down_bias;     /* optional [E, H], inside the router's weight */
  const ng_tensor* token_scales;  /* optional [E] fp32: each expert's own token_scale */
  const ng_tensor* hidden_scales; /* the same for hidden_scale */
  const float* alpha;             /* optional parameters of the activation, on the host */
  const float* beta;
  int32_t limit_after;     /* min(act(gate), limit) takes the place of act(min(gate, limit)) */
  int32_t interleaved;     /* gate_up's even rows are the gate, and its odd rows up */
  int32_t ungated;         /* gate_up is [E, I, H], and an expert is down(act(gate_up(x))) */
  int32_t weight_on_input; /* ng_moe: the router's weight multiplies the token, not the expert's output */
  int64_t weight_only; /* quantise neither the tokens, which are bf16 or fp16, nor the hidden activations */
} ng_expert_extras;

/* out[t] = routed_scale * sum over j of weights[t, j] * expert[ids[t, j]](x[t]) + add[t] */
typedef struct ng_moe_args {
  size_t size;
  const ng_tensor* x;             /* [T, H] bf16 or fp16, or e4m3, which is used as given */
  const ng_tensor* gate_up;       /* [E, 2I, H] in any format of weights, gate rows first */
  const ng_tensor* down;          /* [E, H, I] in gate_up's format and block */
  const ng_tensor* weights;       /* [T, top_k] fp32, bf16 or fp16 */
  const ng_tensor* ids;           /* [T, top_k] int32 or int64; an id that names no expert adds nothing */
  const ng_tensor* expert_map;    /* optional [global experts] int32 or int64: the local id, or -1 */
  const ng_tensor* add;           /* optional [T, H] in out's format */
  const ng_tensor* out;           /* [T, H] in x's format (bf16 for e4m3); may be x or add */
  const float* token_scale;       /* optional static scale of the tokens, one value on the device */
  const float* hidden_scale;      /* the same for the hidden activations */
  const float* routed_scale;      /* optional, on the host; NULL: 1 */
  int32_t activation;             /* ng_activation */
  float limit;                    /* act(min(gate, limit)) * clamp(up, -limit, limit); 0: no limit */
  const ng_options* options;      /* optional */
  const ng_expert_extras* extras; /* optional */
} ng_moe_args;

NG_API ng_status ng_moe_workspace(const ng_moe_args* args, int32_t device, size_t* bytes);
NG_API ng_status ng_moe_plans(const ng_moe_args* args, int32_t device, const char** text);
NG_API ng_status ng_moe(const ng_moe_args* args, const ng_context* context);

/* out[e, c] = expert[e](x[e, c]) for c < counts[e]. Other rows may hold anything, and are not written. */
typedef struct ng_masked_moe_args {
  size_t size;
  const ng_tensor* x;       /* [E, C, H] bf16 or fp16, or e4m3, which is used as given */
  const ng_tensor* gate_up; /* these two, the scales, activation and limit: as in ng_moe_args */
  const ng_tensor* down;
  const ng_tensor* counts; /* [E] int32 or int64, clamped to 0..C */
  const ng_tensor* out;    /* [E, C, H] in x's format (bf16 for e4m3); may be x */
  const float* token_scale;
  const float* hidden_scale;
  int32_t activation;
  float limit;
  const ng_options* options;      /* optional */
  const ng_expert_extras* extras; /* optional */
} ng_masked_moe_args;

NG_API ng_status ng_masked_moe_workspace(const ng_masked_moe_args* args, int32_t device, size_t* bytes);
NG_API ng_status ng_masked_moe_plans(const ng_masked_moe_args* args, int32_t device, const char** text);
NG_API ng_status ng_masked_moe(const ng_masked_moe_args* args, const ng_context* context);

/* s = max(amax / 448, 2^-126) for each block of `out`, and out = e4m3(x * (1 / s)).
 * For int4, s = max(amax / 7, 2^-126), and x * (1 / s) is rounded to the nearest even of -8..7.
 * For MXFP4, s is the least power of two from 2^-127 up with amax <= 6 s, and x / s is rounded to nearest
 * even. */
typedef struct ng_quantize_args {
  size_t size;
  const ng_tensor* x;      /* [R, C] or [G, R, C] fp32, bf16 or fp16 */
  const ng_tensor* out;    /* FP8 or int4 with fp32 scales, or MXFP4; of x's shape */
  const ng_tensor* counts; /* optional [G] int32 or int64: rows past a count are neither read nor written */
  int32_t static_scale;    /* read out's scales instead of writing them */
  int32_t pow2;            /* round each scale up to a power of two */
  float amax_limit;        /* cap on amax; 0: none */
  float amax_floor;        /* a smaller amax is raised to this, before the cap */
} ng_quantize_args;

NG_API ng_status ng_quantize_workspace(const ng_quantize_args* args, int32_t device, size_t* bytes);
NG_API ng_status ng_quantize(const ng_quantize_args* args, const ng_context* context);

/* out = act(min(gate, limit)) * clamp(up, -limit, limit), in FP32. An e4m3 result is quantised from that, as
 * by ng_quantize with dynamic scales. */
typedef struct ng_act_and_mul_args {
  size_t size;
  const ng_tensor* gate_up; /* [R, 2I] or [G, R, 2I] fp32, bf16 or fp16, the gate first */
  const ng_tensor* out;     /* [R, I] or [G, R, I] in gate_up's format, or e4m3 */
  const ng_tensor* counts;  /* optional, as in ng_quantize_args */
  int32_t activation;       /* ng_activation */
  float limit;              /* 0: none */
  int32_t pow2;             /* round each scale of an e4m3 result up to a power of two */
  const float* alpha;       /* these three: as in ng_expert_extras */
  const float* beta;
  int64_t limit_after;
} ng_act_and_mul_args;

NG_API ng_status ng_act_and_mul_workspace(const ng_act_and_mul_args* args, int32_t device, size_t* bytes);
NG_API ng_status ng_act_and_mul(const ng_act_and_mul_args* args, const ng_context* context);

/* Picks each token's top_k experts, best first, the lowest id on ties. Needs no workspace. */
typedef struct ng_route_args {
  size_t size;
  const ng_tensor* logits;  /* [T, E] fp32, bf16 or fp16 */
  const ng_tensor* bias;    /* optional [E] fp32, bf16 or fp16: steers the choice but not the weight */
  const ng_tensor* weights; /* out: [T, top_k] fp32 */
  const ng_tensor* ids;     /* out: [T, top_k] int32 */
  const float* scale;       /* optional factor on the weights, on the host; NULL: 1 */
  int32_t scoring;          /* ng_scoring */
  int32_t renormalize;      /* divide the chosen weights by their sum */
  int32_t groups;           /* consecutive groups of experts; 0: one */
  int32_t top_groups;       /* how many groups a token may choose from; 0: one */
  int64_t group_scoring;    /* ng_group_scoring */
} ng_route_args;

NG_API ng_status ng_route(const ng_route_args* args, const ng_context* context);

/* A layer's experts. The fields are those of ng_moe_args. */
typedef struct ng_experts {
  size_t size;
  const ng_tensor* gate_up;
  const ng_tensor* down;
  const float* token_scale;
  const float* hidden_scale;
  int32_t activation;
  float limit;
  const ng_expert_extras* extras;
} ng_experts;

/* A whole MoE block, with the logits in FP32:
 *   weights, ids = route(x router^T + logit_bias)
 *   out = moe(x, experts, weights, ids) + sigmoid(x . shared_gate) * shared(x) + add */
typedef struct ng_moe_block_args {
  size_t size;
  const ng_tensor* x;          /* [T, H] bf16 or fp16 */
  const ng_tensor* router;     /* [global experts, H] fp32, bf16 or fp16; optional where there are logits */
  const ng_tensor* logits;     /* optional [T, global experts], in place of x router^T */
  const ng_tensor* logit_bias; /* optional [global experts] fp32, bf16 or fp16 */
  const ng_tensor* bias;       /* this and the next six: as in ng_route_args */
  const float* scale;
  int32_t scoring;
  int32_t renormalize;
  int32_t groups;
  int32_t top_groups;
  int32_t group_scoring;
  int32_t top_k;
  const ng_experts* experts;
  const ng_tensor* expert_map;  /* optional [global experts], as in ng_moe_args */
  const ng_experts* shared;     /* optional: one expert, with its own I and format */
  const ng_tensor* shared_gate; /* optional [H] fp32, bf16 or fp16; NULL: a factor of 1 */
  const ng_tensor* add;         /* optional [T, H] in x's format */
  const ng_tensor* out;         /* [T, H] in x's format; may be x or add */
  const ng_tensor* weights;     /* optional out: [T, top_k] fp32 */
  const ng_tensor* ids;         /* optional out: [T, top_k] int32, global */
  const ng_options* options;    /* optional; a plan is that of the routed experts */
  const ng_tensor* padding;     /* optional [T] int8: a token whose value is not 0 goes to no expert */
} ng_moe_block_args;

NG_API ng_status ng_moe_block_workspace(const ng_moe_block_args* args, int32_t device, size_t* bytes);
NG_API ng_status ng_moe_block_plans(const ng_moe_block_args* args, int32_t device, const char** text);
NG_API ng_status ng_moe_block(const ng_moe_block_args* args, const ng_context* context);

/* The next three calls move rows between the order of tokens and the order of buckets, which are experts or
 * ranks. A pair is one entry (token, slot) of a [T, k] tensor. Their tensors may have any strides, and are
 * fastest in contiguous rows on 16-byte boundaries. Index tensors are int32 or int64. */

/* What a token's later slots get in a bucket that an earlier one chose. */
typedef enum ng_repeats { NG_SEPARATE_ROW = 0, NG_SHARED_ROW = 1, NG_NO_ROW = 2 } ng_repeats;

/* Gives each pair a row: bucket after bucket, and inside a bucket in order of token, then slot. */
typedef struct ng_sort_pairs_args {
  size_t size;
  const ng_tensor* ids;         /* [T, k]; an id that names no bucket gets no row */
  const ng_tensor* bucket_map;  /* optional, the bucket of each id or -1; NULL: an id is its bucket */
  const ng_tensor* capacities;  /* optional [buckets]: the rows set aside for each; other pairs get none */
  const ng_tensor* rows;        /* out: [T, k], each pair's row or -1 */
  const ng_tensor* counts;      /* optional out: [buckets], the rows in use */
  const ng_tensor* offsets;     /* optional out: [buckets + 1], where each starts and the last ends */
  const ng_tensor* row_tokens;  /* optional out, of any length: each row's token, or -1 */
  const ng_tensor* row_buckets; /* optional out, of any length: each row's bucket, or -1 */
  int32_t buckets;
  int32_t repeats; /* ng_repeats */
  /* Optional outs, [buckets, 3]: the M, N and K of each expert's two products, as grouped GEMMs take them. */
  const ng_tensor* gate_up_sizes; /* count, 2 x intermediate, hidden */
  const ng_tensor* down_sizes;    /* count, hidden, intermediate */
  int32_t hidden;
  int32_t intermediate;
} ng_sort_pairs_args;

NG_API ng_status ng_sort_pairs_workspace(const ng_sort_pairs_args* args, int32_t device, size_t* bytes);
NG_API ng_status ng_sort_pairs(const ng_sort_pairs_args* args, const ng_context* context);

/* out[rows[t, j]] = x[t], and the same for the scales. Bits are copied, and other rows are not written. The
 * fields scale, scale_strides and block of an e4m3 tensor are not read. Needs no workspace. */
typedef struct ng_scatter_rows_args {
  size_t size;
  const ng_tensor* x;          /* [T, H] fp32, bf16, fp16 or e4m3 */
  const ng_tensor* rows;       /* [T, k]; a row that out lacks is skipped; no two tokens may name one row */
  const ng_tensor* scales;     /* optional [T, S] fp32 or int32: x's scales, or any words that go with it */
  const ng_tensor* out;        /* [N, H] in x's format; or [G, C, H], whose row r is out[r / C, r % C] */
  const ng_tensor* out_scales; /* given with scales: [N, S] or [G, C, S] in their format */
} ng_scatter_rows_args;

NG_API ng_status ng_scatter_rows(const ng_scatter_rows_args* args, const ng_context* context);

/* out[t] = sum over j of weights[t, j] * x[rows[t, j]], in FP32 and in order of j. Needs no workspace. */
typedef struct ng_gather_rows_args {
  size_t size;
  const ng_tensor* x;       /* [N, H] fp32, bf16 or fp16 */
  const ng_tensor* rows;    /* [T, k]; a row that x lacks adds nothing, whatever its weight */
  const ng_tensor* weights; /* optional [T, k] fp32, bf16 or fp16; NULL: ones */
  const ng_tensor* ids;     /* optional [T, k]: a slot whose id is negative adds nothing */
  const ng_tensor* out;     /* [T, H] fp32, bf16 or fp16 */
} ng_gather_rows_args;

NG_API ng_status ng_gather_rows(const ng_gather_rows_args* args, const ng_context* context);

#ifdef __cplusplus
}
#endif

#endif /* NARROWGAUGE_H */
