// The C ABI sees only the stand-ins of staged tensors, so it cannot tell how the caller's own overlap.
#pragma once

#include "narrowgauge.h"

namespace ng::binding {

bool same_view(const ng_tensor& a, const ng_tensor& b);

void require_distinct_elements(const ng_tensor& out);

// Covers the input's scales too. An absent input passes.
void require_apart(const ng_tensor& out, const char* name, const ng_tensor& input, bool may_be_same);

}  // namespace ng::binding
