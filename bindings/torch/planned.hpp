// What the calls that have plans share: their options, and four ops over one list of arguments.
//
// Each argument that Python passes costs about 0.3 us, so the rarer ones come later and have defaults.
#pragma once

#include <torch/csrc/stable/library.h>

#include <memory>
#include <string>

#include "staging.hpp"
#include "tensors.hpp"

namespace ng::binding {

// Takes an op's arguments off its stack, first to last, and with them their ownership.
class Stack {
 public:
  explicit Stack(const StableIValue* values) : next_(values) {}

  template <class T>
  T take() {
    return torch::stable::detail::to<T>(*next_++);
  }

  Block take_block() { return {take<int64_t>(), take<int64_t>()}; }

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

// Structs of arguments list their members in the order of their schema.
struct OptionArguments {
  static std::string schema() {
    return "bool batch_invariant=False, bool fast_accumulate=False, int max_sms=0, int expected_rows=0, "
           "str? plan=None";
  }

  Stack& stack;
  bool batch_invariant = stack.take<bool>();
  bool fast_accumulate = stack.take<bool>();
  int64_t max_sms = stack.take<int64_t>();
  int64_t expected_rows = stack.take<int64_t>();
  std::optional<std::string> plan = stack.take_optional_text();
};

// One call in the C ABI's terms. Constructing it allocates and copies nothing.
template <class Args, auto query_workspace, auto query_plans, auto launch>
class PlannedCall {
 public:
  static constexpr bool kTakesOut = true;

  PlannedCall(const PlannedCall&) = delete;
  PlannedCall& operator=(const PlannedCall&) = delete;

  [[nodiscard]] size_t workspace_bytes() const {
    size_t bytes = 0;
    check(query_workspace(&args_, operands_.device(), &bytes));
    return bytes;
  }

  [[nodiscard]] std::string plans() const {
    const char* text = nullptr;
    check(query_plans(&args_, operands_.device(), &text));
    return text;
  }

  Tensor run() {
    const Context context(operands_.device(), workspace_bytes());
    staging_.start(operands_.device());
    check(launch(&args_, context.get()));
    return staging_.finish();
  }

 protected:
  PlannedCall(const char* leader_name, const Tensor& leader, const OptionArguments& options)
      : operands_(leader_name, leader) {
    options_.size = sizeof options_;
    options_.batch_invariant = options.batch_invariant ? 1 : 0;
    options_.fast_accumulate = options.fast_accumulate ? 1 : 0;
    options_.max_sms = to_int32("max_sms", options.max_sms);
    options_.expected_rows = to_int32("expected_rows", options.expected_rows);
    options_.plan = options.plan ? options.plan->c_str() : nullptr;
    args_.size = sizeof args_;
    args_.options = &options_;
  }

  Operands operands_;
  Staging staging_;
  Args args_{};

 private:
  ng_options options_{};
};

// `Call` has kName, kTakesOut, a struct of Arguments, and a constructor that takes those and the output.
template <class Call>
class PlannedOps {
 public:
  template <class Library>
  static void define(Library& ops) {
    const std::string name = Call::kName;
    const std::string arguments = Call::Arguments::schema();
    ops.def((name + "(" + arguments + ") -> Tensor").c_str());
    if (Call::kTakesOut) ops.def((name + "_out(Tensor(a!) out, " + arguments + ") -> ()").c_str());
    ops.def((name + "_plans(Tensor? out, " + arguments + ") -> str").c_str());
    ops.def((name + "_workspace(Tensor? out, " + arguments + ") -> int").c_str());
  }

  template <class Library>
  static void implement(Library& ops) {
    const std::string name = Call::kName;
    ops.impl(name.c_str(), run);
    if (Call::kTakesOut) ops.impl((name + "_out").c_str(), run_into);
    ops.impl((name + "_plans").c_str(), plans);
    ops.impl((name + "_workspace").c_str(), workspace);
  }

 private:
  template <class Use>
  static auto with_call(const StableIValue* values, const OptionalTensor& out, Use use) {
    Stack stack(values);
    const typename Call::Arguments arguments{stack};
    Call call(arguments, out);
    return use(call);
  }

  static void run(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
    stack[0] =
        torch::stable::detail::from(with_call(stack, std::nullopt, [](Call& call) { return call.run(); }));
  }

  static void run_into(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
    with_call(stack + 1, Stack(stack).take<Tensor>(), [](Call& call) { call.run(); });
  }

  static void plans(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
    const auto query = [](const Call& call) { return call.plans(); };
    stack[0] = torch::stable::detail::from(with_call(stack + 1, Stack(stack).take<OptionalTensor>(), query));
  }

  static void workspace(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
    const auto query = [](const Call& call) { return static_cast<int64_t>(call.workspace_bytes()); };
    stack[0] = torch::stable::detail::from(with_call(stack + 1, Stack(stack).take<OptionalTensor>(), query));
  }
};

}  // namespace ng::binding
