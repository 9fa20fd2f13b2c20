#include "runtime/tensor_map.h"

#include "core/checks.h"

namespace plait {

bool fits_tensor_map(const View<3>& view, const std::array<i64, 3>& shape) {
  const auto fits = [&](int axis) {
    return shape[axis] == 1 || (view.stride[axis] > 0 && view.stride[axis] < i64{1} << 40);
  };
  return row_alignment(view) == 16 && shape[0] > 0 && fits(0) && fits(1);
}

TensorMap panel_map(const Driver& driver, const View<3>& view, const std::array<i64, 3>& shape) {
  // The driver counts axes from the innermost, and wants a stride even for an axis of size 1.
  const auto stride = [&](int axis) {
    return static_cast<u64>(greater<i64>(view.stride[axis], 16));
  };
  const auto size = [&](int axis) { return static_cast<u64>(shape[axis]); };
  const std::array sizes{size(2), size(1), size(0)};
  const std::array strides{stride(1), stride(0)};
  constexpr std::array box{64U, 1U, 64U};
  constexpr std::array steps{1U, 1U, 1U};
  TensorMap map{};
  driver.check(driver.cuTensorMapEncodeTiled(&map, cuda::tensor_map_uint16, 3, view.data,
                                             sizes.data(), strides.data(), box.data(), steps.data(),
                                             0, cuda::tensor_map_swizzle_128,
                                             cuda::tensor_map_l2_promotion_128, 0),
               "describing a tensor to the copy engine");
  return map;
}

}  // namespace plait
