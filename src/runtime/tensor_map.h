// Encoding tensor maps. A GPU must be current for that.
#pragma once

#include "core/checks.h"
#include "core/tensor_map.h"
#include "runtime/driver.h"

namespace plait {

/// Whether a map can describe the view: 16-byte aligned, with positive strides in range.
template <int Rank, class Shape>
bool fits_tensor_map(const View<Rank>& view, const Shape& shape) {
  bool fits = row_alignment(view) == 16 && shape[0] > 0;
  for (int axis = 0; axis + 1 < Rank; ++axis) {
    fits =
        fits && (shape[axis] == 1 || (view.stride[axis] > 0 && view.stride[axis] < i64{1} << 40));
  }
  return fits;
}

/// For copying panels (device/panel.cuh) of a 16-bit [tokens, heads, channels] tensor: that many
/// `tokens` by 64 channels of one head.
TensorMap panel_map(const Driver& driver, const View<3>& view, const std::array<i64, 3>& shape,
                    int tokens);

/// Some lines of the rows of some tokens and heads of a page. In shared memory they lie as
/// [head, line of the row, token, `line_bytes`], swizzled by that many bytes: 64 or 128.
struct PageBox {
  int tokens, heads, lines, line_bytes;
};

/// For a tensor of `shape` [pages, tokens, heads, bytes].
TensorMap page_map(const Driver& driver, const View<4>& view, const std::array<i64, 4>& shape,
                   const PageBox& box);

}  // namespace plait
