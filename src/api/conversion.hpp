// What ng_quantize and ng_act_and_mul have in common: each live row of a source makes one row of the output.
#pragma once

#include <array>

#include "api/footprint.hpp"
#include "api/operands.hpp"

namespace ng::api {

struct Conversion {
  Tensor source, out, counts;

  // The caller checks out's shape.
  Conversion(const Tensor& from, const ng_tensor* given_out, Formats out_formats,
             const ng_tensor* given_counts)
      : source(from),
        out(read_tensor(given_out, "out", out_formats, from.rank)),
        counts(given_counts == nullptr ? Tensor() : read_counts(given_counts, from, "[G]")) {
    require_contiguous_rows(source);
    require_contiguous_rows(out);
  }

  void check_memory(bool writes_scales, const Context& context) const {
    if (source.empty()) return;
    for (const Tensor* tensor : {&source, &out, &counts}) require_data(*tensor);
    const std::array inputs{Footprint::of_data(source), Footprint::of_data(counts)};
    const auto scales = Footprint::of_scales(out);
    const Writes writes(out, context);
    writes.require_apart_from(inputs);
    writes.require_apart_from(scales);
    if (writes_scales) {
      scales.require_distinct_elements();
      scales.require_apart_from(inputs);
    }
  }
};

}  // namespace ng::api
