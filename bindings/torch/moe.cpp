// The MoE layer and its two queries. All four ops end in the same arguments.
#include <torch/csrc/stable/library.h>

#include <memory>
#include <string>
#include <utility>

#include "staging.hpp"
#include "tensors.hpp"

namespace ng::binding {
namespace {

constexpr Block kWeightBlock{128, 128};

// Each argument that Python passes costs about 0.3 us, so the rarer ones come later and have defaults.
constexpr const char* kSchema =
    "Tensor x, Tensor weights, Tensor ids, "
    "Tensor gate_up, Tensor gate_up_scale, Tensor down, Tensor down_scale, "
    "float routed_scale=1.0, Tensor? add=None, Tensor? expert_map=None, "
    "int activation=0, float limit=0.0, Tensor? token_scale=None, Tensor? hidden_scale=None, "
    "bool batch_invariant=False, bool fast_accumulate=False, int max_sms=0, int expected_rows=0, "
    "str? plan=None, "
    "Tensor? x_scale=None, int x_block_rows=0, int x_block_cols=0";

// Takes an op's arguments off its stack, first to last, and with them their ownership.
class Stack {
 public:
  explicit Stack(const StableIValue* values) : next_(values) {}

  template <class T>
  T take() {
    return torch::stable::detail::to<T>(*next_++);
  }

  // torch 2.11's own conversion leaks a copy of the string.
  std::optional<std::string> take_optional_text() {
    const auto handle = take<std::optional<StringHandle>>();
    if (!handle) return std::nullopt;
    const std::unique_ptr<StringOpaque, decltype(&torch_delete_string)> owner(*handle, torch_delete_string);
    const char* text = nullptr;
    TORCH_ERROR_CODE_CHECK(torch_string_c_str(*handle, &text));
    return text;
  }

 private:
  const StableIValue* next_;
};

// In the order of kSchema.
struct Arguments {
  Stack stack;
  Tensor x = stack.take<Tensor>();
  Tensor weights = stack.take<Tensor>();
  Tensor ids = stack.take<Tensor>();
  Tensor gate_up = stack.take<Tensor>();
  Tensor gate_up_scale = stack.take<Tensor>();
  Tensor down = stack.take<Tensor>();
  Tensor down_scale = stack.take<Tensor>();
  double routed_scale = stack.take<double>();
  OptionalTensor add = stack.take<OptionalTensor>();
  OptionalTensor expert_map = stack.take<OptionalTensor>();
  int64_t activation = stack.take<int64_t>();
  double limit = stack.take<double>();
  OptionalTensor token_scale = stack.take<OptionalTensor>();
  OptionalTensor hidden_scale = stack.take<OptionalTensor>();
  bool batch_invariant = stack.take<bool>();
  bool fast_accumulate = stack.take<bool>();
  int64_t max_sms = stack.take<int64_t>();
  int64_t expected_rows = stack.take<int64_t>();
  std::optional<std::string> plan = stack.take_optional_text();
  OptionalTensor x_scale = stack.take<OptionalTensor>();
  Block x_block{stack.take<int64_t>(), stack.take<int64_t>()};
};

// One call in the C ABI's terms. Constructing it allocates and copies nothing.
class MoeCall {
 public:
  MoeCall(const Arguments& given, const OptionalTensor& out)
      : given_(given),
        given_out_(out),
        operands_("x", given.x),
        x_(operands_.view("x", given.x)),
        gate_up_(operands_.view("gate_up", given.gate_up)),
        down_(operands_.view("down", given.down)),
        weights_(operands_.view("weights", given.weights)),
        ids_(operands_.view("ids", given.ids)),
        expert_map_(operands_.view("expert_map", given.expert_map)),
        add_(operands_.view("add", given.add)),
        out_(out ? operands_.view("out", *out) : result_layout(x_)),
        routed_scale_(static_cast<float>(given.routed_scale)) {
    operands_.add_scale(gate_up_, "gate_up.scale", given.gate_up_scale, kWeightBlock);
    operands_.add_scale(down_, "down.scale", given.down_scale, kWeightBlock);
    if (given.x_scale) operands_.add_scale(x_, "x.scale", *given.x_scale, given.x_block);
    if (x_.format == NG_E4M3 && !given.x_scale) {
      refuse("x has dtype float8_e4m3fn but no scales; it must be wrapped in a QTensor");
    }
    choose_stand_ins();

    options_.size = sizeof options_;
    options_.batch_invariant = given.batch_invariant ? 1 : 0;
    options_.fast_accumulate = given.fast_accumulate ? 1 : 0;
    options_.max_sms = to_int32("max_sms", given.max_sms);
    options_.expected_rows = to_int32("expected_rows", given.expected_rows);
    options_.plan = given.plan ? given.plan->c_str() : nullptr;

    args_.size = sizeof args_;
    args_.x = &x_;
    args_.gate_up = &gate_up_;
    args_.down = &down_;
    args_.weights = &weights_;
    args_.ids = &ids_;
    args_.expert_map = if_present(expert_map_);
    args_.add = if_present(add_);
    args_.out = &out_;
    args_.token_scale = operands_.scalar("input_scales[0]", given.token_scale);
    args_.hidden_scale = operands_.scalar("input_scales[1]", given.hidden_scale);
    args_.routed_scale = &routed_scale_;
    args_.activation = to_int32("activation", given.activation);
    args_.limit = static_cast<float>(given.limit);
    args_.options = &options_;
  }
  MoeCall(const MoeCall&) = delete;
  MoeCall& operator=(const MoeCall&) = delete;

  [[nodiscard]] size_t workspace_bytes() const {
    size_t bytes = 0;
    check(ng_moe_workspace(&args_, operands_.device(), &bytes));
    return bytes;
  }

  [[nodiscard]] std::string plans() const {
    const char* text = nullptr;
    check(ng_moe_plans(&args_, operands_.device(), &text));
    return text;
  }

  Tensor run() {
    const int32_t device = operands_.device();
    const Context context(device, workspace_bytes());
    OptionalTensor x;
    OptionalTensor add;
    if (stage_x_) copy(given_.x, x.emplace(materialize(x_, device)));
    if (stage_add_ && given_.add) copy(*given_.add, add.emplace(materialize(add_, device)));
    Tensor out = given_out_ && !stage_out_ ? *given_out_ : materialize(out_, device);
    check(ng_moe(&args_, context.get()));
    if (stage_out_ && given_out_) copy(out, *given_out_);
    return out;
  }

 private:
  static ng_tensor result_layout(const ng_tensor& x) {
    return contiguous(x.format == NG_E4M3 ? NG_BFLOAT16 : x.format, {x.shape[0], x.shape[1]});
  }

  // Anything but a matrix goes to the C ABI as it is, to be refused there.
  static bool needs_stand_in(const ng_tensor& tensor) {
    return tensor.rank == 2 && !has_aligned_rows(tensor);
  }

  void choose_stand_ins() {
    stage_x_ = needs_stand_in(x_);
    stage_add_ = needs_stand_in(add_);
    stage_out_ = given_out_ && needs_stand_in(out_);
    if (given_out_ && out_.rank == 2 && (stage_x_ || stage_add_ || stage_out_)) refuse_overlaps();
    if (stage_x_) x_ = contiguous_like(x_);
    if (stage_add_) add_ = contiguous_like(add_);
    if (stage_out_) out_ = contiguous_like(out_);
  }

  void refuse_overlaps() const {
    require_distinct_elements(out_);
    require_apart(out_, "x", x_, /*may_be_same=*/true);
    require_apart(out_, "add", add_, /*may_be_same=*/true);
    for (const auto& [name, tensor] : std::initializer_list<std::pair<const char*, OptionalTensor>>{
             {"gate_up", given_.gate_up},
             {"gate_up.scale", given_.gate_up_scale},
             {"down", given_.down},
             {"down.scale", given_.down_scale},
             {"weights", given_.weights},
             {"ids", given_.ids},
             {"expert_map", given_.expert_map},
             {"x.scale", given_.x_scale},
             {"input_scales[0]", given_.token_scale},
             {"input_scales[1]", given_.hidden_scale}}) {
      require_apart(out_, name, operands_.view(name, tensor), /*may_be_same=*/false);
    }
  }

  const Arguments& given_;
  const OptionalTensor& given_out_;
  Operands operands_;
  ng_tensor x_, gate_up_, down_, weights_, ids_, expert_map_, add_, out_;
  float routed_scale_;
  bool stage_x_ = false, stage_add_ = false, stage_out_ = false;
  ng_options options_{};
  ng_moe_args args_{};
};

using torch::stable::detail::from;

void moe(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  const Arguments arguments{Stack(stack)};
  stack[0] = from(MoeCall(arguments, std::nullopt).run());
}

void moe_out(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  const OptionalTensor out = Stack(stack).take<Tensor>();
  const Arguments arguments{Stack(stack + 1)};
  MoeCall(arguments, out).run();
}

void moe_plans(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  const auto out = Stack(stack).take<OptionalTensor>();
  const Arguments arguments{Stack(stack + 1)};
  stack[0] = from(MoeCall(arguments, out).plans());
}

void moe_workspace(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  const auto out = Stack(stack).take<OptionalTensor>();
  const Arguments arguments{Stack(stack + 1)};
  stack[0] = from(static_cast<int64_t>(MoeCall(arguments, out).workspace_bytes()));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(narrowgauge, ops) {
  const std::string arguments = kSchema;
  ops.def(("moe(" + arguments + ") -> Tensor").c_str());
  ops.def(("moe_out(Tensor(a!) out, " + arguments + ") -> ()").c_str());
  ops.def(("moe_plans(Tensor? out, " + arguments + ") -> str").c_str());
  ops.def(("moe_workspace(Tensor? out, " + arguments + ") -> int").c_str());
}

STABLE_TORCH_LIBRARY_IMPL(narrowgauge, CompositeExplicitAutograd, ops) {
  ops.impl("moe", moe);
  ops.impl("moe_out", moe_out);
  ops.impl("moe_plans", moe_plans);
  ops.impl("moe_workspace", moe_workspace);
}

}  // namespace ng::binding
