// The C ABI sees only the stand-ins of staged tensors, so it cannot tell how the caller's own overlap.
#pragma once

#include "narrowgauge.h"

namespace ng::binding {

bool same_view(const ng_tensor& a, const ng_tensor& b);

// A tensor that a call writes, with the name that a refusal gives it.
struct Output {
  const char* name;
  const ng_tensor& view;

  void require_distinct_elements() const;
  // Covers the input's scales too. An absent input passes.
  void require_apart(const char* input_name, const ng_tensor& input, bool may_be_same = false) const;
};

}  // namespace ng::binding
