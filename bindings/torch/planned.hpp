// The calls that have plans. Each has four ops over one list of arguments, which it reads off their stack.
//
// Each argument that Python passes costs about 0.3 us. So the rarer ones come later and have defaults, and a
// quantised tensor's dtype and block come as one int, its layout: dtype'rows'cols in decimal, as in
// 7'001'064, with 0 for a whole axis.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string>
#include <vector>

#include "activation.hpp"
#include "call.hpp"

namespace ng::binding {

inline const std::string kOptionsSchema =
    "bool batch_invariant=False, bool fast_accumulate=False, SymInt max_sms=0, SymInt expected_rows=0, str? "
    "plan=None";

struct Schema {
  // The first argument is the leading tensor.
  Schema(std::string op_name, std::string op_arguments);

  void define(auto& ops) const {
    ops.def((name + "(" + arguments + ") -> Tensor").c_str());
    ops.def((name + "_out(Tensor(a!) out, " + arguments + ") -> ()").c_str());
    // The text comes as bytes, as torch 2.11 leaks each string that an op returns.
    ops.def((name + "_plans(Tensor? out, " + arguments + ") -> Tensor").c_str());
    ops.def((name + "_workspace(Tensor? out, " + arguments + ") -> int").c_str());
  }

  std::string name, arguments;
  std::vector<std::string> types, names;  // of each argument
};

// Takes an op's arguments off its stack, first to last, and with them their ownership.
class Stack {
 public:
  Stack(const Schema& schema, const StableIValue* values) : schema_(schema), values_(values) {}
  Stack(const Stack&) = delete;
  Stack& operator=(const Stack&) = delete;
  ~Stack();  // NOLINT(bugprone-exception-escape): frees those that a refusal left there

  template <class T>
  T take() {
    return torch::stable::detail::to<T>(values_[taken_++]);
  }
  int32_t take_int(const char* name) { return to_int32(name, take<int64_t>()); }
  float take_float() { return static_cast<float>(take<double>()); }
  std::optional<std::string> take_text();

 private:
  const Schema& schema_;
  const StableIValue* values_;
  size_t taken_ = 0;

 public:
  const Tensor leader = take<Tensor>();
};

class PlannedCall : public Stack, public Call {
 public:
  PlannedCall(const Schema& schema, const StableIValue* values, OptionalTensor given_out)
      : Stack(schema, values), Call(schema.names[0].c_str(), leader), out(std::move(given_out)) {}

  const ng_tensor* take_optional(const char* name, Use use = {}) {
    return add(name, take<OptionalTensor>(), use);
  }
  // Takes the scales and the layout of `data`. Scales of type OptionalTensor may be absent.
  template <class Scale = Tensor>
  ng_tensor* take_quantized(const char* name, const char* scale_name, OptionalTensor data, Use use = {}) {
    OptionalTensor scale = take<Scale>();  // NOLINT(modernize-use-auto): Scale may be Tensor
    const auto layout = take<int64_t>();
    if (!scale) return add(name, std::move(data), use);
    const auto side = [](int64_t digits) { return digits % 1000 == 0 ? NG_WHOLE_AXIS : digits % 1000; };
    ng_tensor* added = add(name, std::move(data), use, static_cast<ng_format>(layout / 1'000'000));
    add_scale(added, scale_name, std::move(*scale), {side(layout / 1000), side(layout)});
    return added;
  }
  const ng_options* take_options();

  // A new output has the leading axes of the leader.
  Tensor shaped_result(const ng_tensor* output);

  const OptionalTensor out;
  // For what a call's arguments point to.
  struct HeldExperts {
    ng_experts args{};
    ng_expert_extras extras{};
    ng_tensor *gate_up = nullptr, *down = nullptr;
    HostFloat alpha, beta;
  };
  HeldExperts experts, shared;
  HostFloat scale;
  ng_tensor* weights = nullptr;

 private:
  ng_options options_{};
  std::optional<std::string> plan_;
};

Tensor as_bytes(std::string_view text);

// fill(args, call) takes the arguments after the leader, in the schema's order.
template <const Schema& schema, auto fill, auto launch, auto query_workspace, auto query_plans>
class PlannedOps {
 public:
  static void implement(auto& ops) {
    ops.impl(schema.name.c_str(), run);
    ops.impl((schema.name + "_out").c_str(), run_into);
    ops.impl((schema.name + "_plans").c_str(), plans);
    ops.impl((schema.name + "_workspace").c_str(), workspace);
  }

 private:
  template <class Args>
  static Args filled(void (*fill_in)(Args&, PlannedCall&), PlannedCall& call) {
    Args args{};
    args.size = sizeof args;
    fill_in(args, call);
    return args;
  }

  static void run(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
    PlannedCall call(schema, stack, std::nullopt);
    const auto args = filled(fill, call);
    call.run(args, launch, query_workspace);
    stack[0] = torch::stable::detail::from(call.shaped_result(args.out));
  }

  static void run_into(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
    PlannedCall call(schema, stack + 1, torch::stable::detail::to<Tensor>(stack[0]));
    call.run(filled(fill, call), launch, query_workspace);
  }

  template <class Answer>
  static Answer ask(const StableIValue* stack, auto query) {
    PlannedCall call(schema, stack + 1, torch::stable::detail::to<OptionalTensor>(stack[0]));
    const auto args = filled(fill, call);
    call.stage();
    Answer answer{};
    check(query(&args, call.device(), &answer), call.note);
    return answer;
  }

  static void plans(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
    stack[0] = torch::stable::detail::from(as_bytes(ask<const char*>(stack, query_plans)));
  }

  static void workspace(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
    stack[0] = torch::stable::detail::from(static_cast<int64_t>(ask<size_t>(stack, query_workspace)));
  }
};

}  // namespace ng::binding
