#include "planned.hpp"

#include <algorithm>
#include <memory>
#include <sstream>

namespace ng::binding {

Schema::Schema(std::string op_name, std::string op_arguments)
    : name(std::move(op_name)), arguments(std::move(op_arguments)) {
  std::istringstream words(arguments);
  for (std::string type, rest; words >> type >> rest;) {
    types.push_back(type);
    names.push_back(rest.substr(0, rest.find_first_of("=,")));
  }
}

Stack::~Stack() {  // NOLINT(bugprone-exception-escape): these conversions only move handles
  while (taken_ < schema_.types.size()) {
    const std::string& type = schema_.types[taken_];
    if (type == "Tensor?") {
      take<OptionalTensor>();
    } else if (type.starts_with("Tensor")) {
      take<Tensor>();
    } else if (type == "float?") {
      take<std::optional<double>>();
    } else if (type == "str?") {
      take_text();
    } else {
      ++taken_;
    }
  }
}

// torch 2.11's own conversion leaks a copy of the string.
std::optional<std::string> Stack::take_text() {
  const auto handle = take<std::optional<StringHandle>>();
  if (!handle) return std::nullopt;
  const std::unique_ptr<StringOpaque, decltype(&torch_delete_string)> owner(*handle, torch_delete_string);
  const char* text = nullptr;
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(*handle, &text));
  return text;
}

const ng_options* PlannedCall::take_options() {
  options_ = {sizeof options_,           take<bool>(), take<bool>(), take_int("max_sms"),
              take_int("expected_rows"), nullptr};
  plan_ = take_text();
  if (plan_) options_.plan = plan_->c_str();
  return &options_;
}

Tensor PlannedCall::shaped_result(const ng_tensor* output) {
  const auto sizes = leader.sizes();
  if (std::ssize(sizes) == output->rank) return result(output);
  std::vector<int64_t> shape(sizes.begin(), sizes.end());
  shape.back() = output->shape[output->rank - 1];
  return reinterpret(result(output), shape);
}

Tensor as_bytes(std::string_view text) {
  ng_tensor layout = contiguous(NG_E4M3, {std::ssize(text)});
  Tensor bytes = allocate(layout, NG_CPU);
  std::ranges::copy(text, static_cast<char*>(layout.data));
  return bytes;
}

}  // namespace ng::binding
