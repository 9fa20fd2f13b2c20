// Encoding tensor maps.
#pragma once

#include "core/tensor_map.h"
#include "core/view.h"
#include "runtime/driver.h"

namespace plait {

/// Whether `panel_map` takes the view: 16-byte aligned, with positive strides in range.
bool fits_tensor_map(const View<3>& view, const std::array<i64, 3>& shape);

/// For copying panels (device/panel.cuh) of a 16-bit [tokens, heads, channels] tensor: 64 tokens by
/// 64 channels of one head. A GPU must be current.
TensorMap panel_map(const Driver& driver, const View<3>& view, const std::array<i64, 3>& shape);

}  // namespace plait
