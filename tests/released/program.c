/* A user's program of release 0.1.0: it calls every entry point on the CPU, and checks what comes back. */
#include <math.h>
#include <narrowgauge.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { kWidth = 128, kExperts = 2, kTokens = 3 };

static int failures;

static void check(int holds, const char* what, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s does not hold (last error: \"%s\")\n", line, what, ng_last_error());
  ++failures;
}
#define CHECK(condition) check(condition, #condition, __LINE__)
#define OK(call) CHECK((call) == NG_OK)

/* A copy that ends where readable memory does: a library whose struct has grown must not read past `size`. */
static void* at_edge(const void* bytes, size_t size) {
  const size_t page = (size_t)sysconf(_SC_PAGESIZE);
  char* start = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED || mprotect(start + page, page, PROT_NONE) != 0) abort();
  return memcpy(start + page - size, bytes, size);
}
#define MAKE(type, ...) ((type*)at_edge(&(type){.size = sizeof(type), __VA_ARGS__}, sizeof(type)))

static _Alignas(16) char workspace[1 << 20];

static ng_context* cpu(size_t workspace_bytes) {
  if (workspace_bytes > sizeof(workspace)) abort();
  return MAKE(ng_context, .device = NG_CPU, .workspace = workspace, .workspace_bytes = workspace_bytes);
}

#define RUN(call, args)                         \
  do {                                          \
    size_t bytes = 0;                           \
    OK(call##_workspace(args, NG_CPU, &bytes)); \
    OK(call(args, cpu(bytes)));                 \
  } while (0)

/* A contiguous tensor. Leading lengths of 0 are axes that it lacks. */
static ng_tensor* tensor(void* data, ng_format format, int64_t groups, int64_t rows, int64_t columns) {
  const int64_t shape[] = {groups, rows, columns}, strides[] = {rows * columns, columns, 1};
  ng_tensor* made = MAKE(ng_tensor, .data = data, .format = format, .rank = groups ? 3 : rows ? 2 : 1);
  memcpy(made->shape, shape + 3 - made->rank, made->rank * sizeof(int64_t));
  memcpy(made->strides, strides + 3 - made->rank, made->rank * sizeof(int64_t));
  return made;
}

/* Gives a tensor of kWidth columns a scale for each row. */
static ng_tensor* with_scales(ng_tensor* codes, float* scales) {
  codes->scale = scales;
  codes->block[0] = 1;
  codes->block[1] = codes->format == NG_INT4 ? kWidth : NG_WHOLE_AXIS;
  codes->scale_strides[0] = codes->rank == 3 ? codes->shape[1] : 1;
  for (int axis = 1; axis < codes->rank; ++axis) codes->scale_strides[axis] = 1;
  return codes;
}

static uint16_t to_bf16(float exact) {
  uint32_t bits;
  memcpy(&bits, &exact, sizeof(bits));
  return (uint16_t)(bits >> 16);
}

static float from_bf16(uint16_t half) {
  const uint32_t bits = (uint32_t)half << 16;
  float value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

static int near(float value, float expected, float share) {
  return fabsf(value - expected) <= share * fabsf(expected) + 1e-6f;
}

static float swiglu(float gate, float up, float limit) {
  gate = fminf(gate, limit);
  return gate / (1 + expf(-gate)) * fmaxf(fminf(up, limit), -limit);
}

/* Every row holds all the integers from -7 to 7, which both formats store exactly at a scale of 1 or 1 / 64.
 */
static float integer(int row, int column) { return (float)((row * 4 + column * 7 + column / 15) % 15 - 7); }

static _Alignas(16) uint16_t tokens[kTokens][kWidth];
static float token(int row, int column) { return integer(row + 1, column); }

static void check_library(void) {
  const char* text = "";
  int major, minor;
  CHECK(sscanf(ng_version(), "%d.%d", &major, &minor) == 2);
  OK(ng_init(NG_CPU));
  OK(ng_describe_device(NG_CPU, &text));
  CHECK(*text != '\0');
  CHECK(ng_init(-2) == NG_INVALID_ARGUMENT && strstr(ng_last_error(), "-2") != NULL);
  CHECK(ng_init(9999) != NG_OK);
}

static void check_gemm(ng_format format) {
  enum { kN = 16 };
  static float values[kExperts][kN][kWidth], scales[kExperts][kN], bias[kN], out[kTokens][kN];
  static _Alignas(16) uint8_t codes[kExperts * kN * kWidth];
  for (int row = 0; row < kExperts * kN; ++row) {
    for (int k = 0; k < kWidth; ++k) values[row / kN][row % kN][k] = integer(row, k);
    bias[row % kN] = (float)(row % kN);
  }
  ng_tensor* b = with_scales(tensor(codes, format, kExperts, kN, kWidth), scales[0]);
  RUN(ng_quantize, MAKE(ng_quantize_args, .x = tensor(values, NG_FLOAT32, kExperts, kN, kWidth), .out = b));
  CHECK(near(scales[1][kN - 1], format == NG_INT4 ? 1 : 1.0f / 64, 1e-6f));
  CHECK(codes[0] == (format == NG_INT4 ? 0x09 : 0xfe)); /* -7 then 0, or -448 */

  int32_t offsets[] = {0, 1, kTokens}, counts[] = {1, 0};
  int64_t band_groups[] = {1};
  const float a_scale = 0.25f;
  const ng_gemm_args common = {.size = sizeof(common),
                               .a = tensor(tokens, NG_BFLOAT16, 0, kTokens, kWidth),
                               .b = b,
                               .bias = tensor(bias, NG_FLOAT32, 0, 0, kN),
                               .out = tensor(out, NG_FLOAT32, 0, kTokens, kN),
                               .a_scale = &a_scale,
                               .options = MAKE(ng_options, .max_sms = 1, .plan = "cpu portable")};
  ng_gemm_args forms[] = {common, common, common, common};
  forms[0].b = with_scales(tensor(codes, format, 0, kN, kWidth), scales[0]);
  forms[1].offsets = tensor(offsets, NG_INT32, 0, 0, kExperts + 1);
  forms[2].band_groups = tensor(band_groups, NG_INT64, 0, 0, 1);
  forms[3].counts = tensor(counts, NG_INT32, 0, 0, kExperts);
  forms[3].a = tensor(tokens, NG_BFLOAT16, kExperts, 1, kWidth);
  forms[3].out = tensor(out, NG_FLOAT32, kExperts, 1, kN);
  const int groups[][kTokens] = {{0, 0, 0}, {0, 1, 1}, {1, 1, 1}, {0, -1, -1}};

  for (int form = 0; form < 4; ++form) {
    const ng_gemm_args* args = at_edge(&forms[form], sizeof(common));
    const char* plans = "";
    OK(ng_gemm_plans(args, NG_CPU, &plans));
    CHECK(strchr(plans, '\n') != NULL);
    memset(out, 0, sizeof(out));
    RUN(ng_gemm, args);
    for (int m = 0; m < kTokens; ++m) {
      for (int n = 0; n < kN; ++n) {
        const int group = groups[form][m];
        float expected = group < 0 ? 0 : bias[n];
        for (int k = 0; k < kWidth && group >= 0; ++k) expected += token(m, k) * values[group][n][k];
        CHECK(fabsf(out[m][n] - expected) < 0.01f);
      }
    }
  }
}

/* Expert e has gate = x / 2, up = (e + 1) x, and the identity for down. */
static void check_layers(void) {
  static _Alignas(16) uint8_t gate_up_codes[kExperts][2 * kWidth][kWidth],
      down_codes[kExperts][kWidth][kWidth];
  static _Alignas(16) uint16_t out[kTokens][kWidth];
  static float gate_up_scales[kExperts][2 * kWidth], down_scales[kExperts][kWidth];
  for (int e = 0; e < kExperts; ++e) {
    for (int i = 0; i < kWidth; ++i) {
      gate_up_codes[e][i][i] = gate_up_codes[e][kWidth + i][i] = down_codes[e][i][i] = 0x38; /* 1 */
      gate_up_scales[e][i] = 0.5f;
      gate_up_scales[e][kWidth + i] = (float)(e + 1);
      down_scales[e][i] = 1;
    }
  }
  const ng_tensor* gate_up =
      with_scales(tensor(gate_up_codes, NG_E4M3, kExperts, 2 * kWidth, kWidth), gate_up_scales[0]);
  const ng_tensor* down = with_scales(tensor(down_codes, NG_E4M3, kExperts, kWidth, kWidth), down_scales[0]);
  const float limit = 3, routed_scale = 2, token_scale = 0.25f, hidden_scale = 0.125f;
  const float rounding = 0.07f; /* of the hidden values, to e4m3 */
  float weights[kTokens] = {1, 0.5f, 4};
  int32_t ids[kTokens] = {0, 2, 1}, expert_map[] = {1, -1, 0}, counts[] = {1, 1};
  const char* plans = "";

  const ng_moe_args* moe =
      MAKE(ng_moe_args, .x = tensor(tokens, NG_BFLOAT16, 0, kTokens, kWidth), .gate_up = gate_up,
           .down = down, .weights = tensor(weights, NG_FLOAT32, 0, kTokens, 1),
           .ids = tensor(ids, NG_INT32, 0, kTokens, 1), .expert_map = tensor(expert_map, NG_INT32, 0, 0, 3),
           .add = tensor(tokens, NG_BFLOAT16, 0, kTokens, kWidth),
           .out = tensor(out, NG_BFLOAT16, 0, kTokens, kWidth), .token_scale = &token_scale,
           .hidden_scale = &hidden_scale, .routed_scale = &routed_scale, .activation = NG_SILU,
           .limit = limit, .options = MAKE(ng_options, .batch_invariant = 1));
  OK(ng_moe_plans(moe, NG_CPU, &plans));
  CHECK(strchr(plans, '\n') != NULL);
  RUN(ng_moe, moe);
  for (int t = 0; t < kTokens; ++t) {
    for (int i = 0; i < kWidth; ++i) {
      const float x = token(t, i), e = (float)expert_map[ids[t]];
      const float routed = e < 0 ? 0 : routed_scale * weights[t] * swiglu(x / 2, (e + 1) * x, limit);
      CHECK(fabsf(from_bf16(out[t][i]) - x - routed) <= rounding * fabsf(routed) + fabsf(x) / 256);
    }
  }

  const ng_masked_moe_args* masked =
      MAKE(ng_masked_moe_args, .x = tensor(tokens, NG_BFLOAT16, kExperts, 1, kWidth), .gate_up = gate_up,
           .down = down, .counts = tensor(counts, NG_INT32, 0, 0, kExperts),
           .out = tensor(out, NG_BFLOAT16, kExperts, 1, kWidth), .limit = limit,
           .options = MAKE(ng_options, .expected_rows = 1));
  plans = "";
  OK(ng_masked_moe_plans(masked, NG_CPU, &plans));
  CHECK(strchr(plans, '\n') != NULL);
  RUN(ng_masked_moe, masked);
  for (int e = 0; e < kExperts; ++e) {
    for (int i = 0; i < kWidth; ++i) {
      const float x = token(e, i);
      CHECK(near(from_bf16(out[e][i]), swiglu(x / 2, (float)(e + 1) * x, limit), rounding));
    }
  }
}

static void check_act_and_mul(void) {
  float gate_up[] = {1, 5, 2, -9}, out[2];
  const float at_one[] = {[NG_SILU] = 0.7310586f, [NG_GELU] = 0.8413447f, [NG_GELU_TANH] = 0.8411920f};
  for (int activation = NG_SILU; activation <= NG_GELU_TANH; ++activation) {
    RUN(ng_act_and_mul, MAKE(ng_act_and_mul_args, .gate_up = tensor(gate_up, NG_FLOAT32, 0, 1, 4),
                             .out = tensor(out, NG_FLOAT32, 0, 1, 2), .activation = activation, .limit = 3));
    CHECK(near(out[0], 2 * at_one[activation], 2e-5f));
    CHECK(activation != NG_SILU || near(out[1], swiglu(5, -9, 3), 1e-4f));
  }
}

static void check_route(void) {
  float logits[] = {0, logf(3), logf(4), -1}, bias[] = {0, 1, 0, 0}, weights[2];
  int32_t ids[2];
  const float scale = 7;
  ng_route_args* args = MAKE(ng_route_args, .logits = tensor(logits, NG_FLOAT32, 0, 1, 4),
                             .weights = tensor(weights, NG_FLOAT32, 0, 1, 2),
                             .ids = tensor(ids, NG_INT32, 0, 1, 2), .scale = &scale, .renormalize = 1);
  OK(ng_route(args, cpu(0)));
  CHECK(ids[0] == 2 && ids[1] == 1 && near(weights[0], 4, 1e-5f) && near(weights[1], 3, 1e-5f));

  args->bias = tensor(bias, NG_FLOAT32, 0, 0, 4);
  args->scoring = NG_SIGMOID;
  args->renormalize = 0;
  args->groups = 2;
  args->top_groups = 1;
  OK(ng_route(args, cpu(0)));
  CHECK(ids[0] == 1 && ids[1] == 0 && near(weights[0], 5.25f, 1e-5f) && near(weights[1], 3.5f, 1e-5f));
}

#define HOLDS(array, type, ...) CHECK(memcmp(array, (type[]){__VA_ARGS__}, sizeof(array)) == 0)

static void check_rows(void) {
  int32_t ids[] = {1, 0, 1, 1}, rows[4], counts[2], offsets[3], row_tokens[3], down_sizes[6];
  float x[] = {10, 20}, sorted[3], weights[] = {1, 2, 3, 4}, sums[2];
  const ng_tensor* pair_rows = tensor(rows, NG_INT32, 0, 2, 2);
  RUN(ng_sort_pairs,
      MAKE(ng_sort_pairs_args, .ids = tensor(ids, NG_INT32, 0, 2, 2), .rows = pair_rows,
           .counts = tensor(counts, NG_INT32, 0, 0, 2), .offsets = tensor(offsets, NG_INT32, 0, 0, 3),
           .row_tokens = tensor(row_tokens, NG_INT32, 0, 0, 3), .buckets = 2, .repeats = NG_SHARED_ROW,
           .down_sizes = tensor(down_sizes, NG_INT32, 0, 2, 3), .hidden = 64, .intermediate = 32));
  HOLDS(rows, int32_t, 1, 0, 2, 2);
  HOLDS(counts, int32_t, 1, 2);
  HOLDS(offsets, int32_t, 0, 1, 3);
  HOLDS(row_tokens, int32_t, 0, 0, 1);
  HOLDS(down_sizes, int32_t, 1, 64, 32, 2, 64, 32);

  OK(ng_scatter_rows(MAKE(ng_scatter_rows_args, .x = tensor(x, NG_FLOAT32, 0, 2, 1), .rows = pair_rows,
                          .out = tensor(sorted, NG_FLOAT32, 0, 3, 1)),
                     cpu(0)));
  HOLDS(sorted, float, 10, 10, 20);
  OK(ng_gather_rows(
      MAKE(ng_gather_rows_args, .x = tensor(sorted, NG_FLOAT32, 0, 3, 1), .rows = pair_rows,
           .weights = tensor(weights, NG_FLOAT32, 0, 2, 2), .out = tensor(sums, NG_FLOAT32, 0, 2, 1)),
      cpu(0)));
  HOLDS(sums, float, 30, 140);
}

int main(void) {
  for (int t = 0; t < kTokens; ++t) {
    for (int i = 0; i < kWidth; ++i) tokens[t][i] = to_bf16(token(t, i));
  }
  check_library();
  check_gemm(NG_E4M3);
  check_gemm(NG_INT4);
  check_layers();
  check_act_and_mul();
  check_route();
  check_rows();
  return failures != 0;
}
