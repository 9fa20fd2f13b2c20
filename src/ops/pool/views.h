// Views of part of a tensor, for passing a layer's tensors on to other operations.
#pragma once

#include <bit>

#include "core/base.h"
#include "plait/tensor.h"

namespace plait::pool {

/// `count` elements of the last axis, from `first` on.
inline Tensor columns_of(Tensor tensor, i64 first, i64 count) {
  const int last = tensor.rank - 1;
  tensor.data =
      static_cast<char*>(tensor.data) + first * tensor.strides[last] * size_of(tensor.dtype);
  tensor.shape[last] = count;
  return tensor;
}

/// With the last axis cut into runs of `size`.
inline Tensor unflattened(Tensor tensor, i64 size) {
  const int last = tensor.rank++ - 1;
  tensor.shape[last + 1] = size;
  tensor.strides[last + 1] = tensor.strides[last];
  tensor.shape[last] /= size;
  tensor.strides[last] *= size;
  return tensor;
}

/// Hands out dense tensors from one run of bytes.
class Arena {
 public:
  Arena(void* first, Device device) : first_(static_cast<char*>(first)), device_(device) {}

  Tensor take(DType dtype, std::span<const i64> shape) {
    const Tensor tensor(first_ + used_, dtype, device_, shape);
    used_ += round_up<i64>(tensor.strides[0] * shape[0] * size_of(dtype), 256);
    return tensor;
  }
  Tensor take(DType dtype, std::initializer_list<i64> shape) {
    return take(dtype, std::span(shape));
  }

  i64 used() const { return used_; }

  /// For tensors that are only planned with. No memory lies there, so they overlap none.
  static Arena nowhere(Device device, int which = 1) {
    return {std::bit_cast<void*>(i64{which} << 58), device};
  }

 private:
  char* first_;
  Device device_;
  i64 used_ = 0;
};

}  // namespace plait::pool
