#include "plait/tensor.h"

#include <algorithm>

#include "core/text.h"
#include "plait/error.h"

namespace plait {

Tensor::Tensor(void* data, DType dtype, Device device, std::initializer_list<std::int64_t> shape,
               std::initializer_list<std::int64_t> strides)
    : Tensor(data, dtype, device, std::span(shape), std::span(strides)) {}

Tensor::Tensor(void* data, DType dtype, Device device, std::span<const std::int64_t> shape,
               std::span<const std::int64_t> strides)
    : data(data), dtype(dtype), device(device), rank(static_cast<int>(shape.size())) {
  if (rank > max_rank) fail<ValueError>("shape has ", rank, " axes; at most ", max_rank, " fit");
  if (!strides.empty() && strides.size() != shape.size()) {
    fail<ValueError>("strides has ", strides.size(), " entries; expected none or ", rank);
  }
  std::copy(shape.begin(), shape.end(), this->shape.begin());
  std::int64_t dense = 1;
  for (int axis = rank - 1; axis >= 0; dense *= this->shape[axis--]) this->strides[axis] = dense;
  std::copy(strides.begin(), strides.end(), this->strides.begin());
}

std::string to_string(DType dtype) {
  static constexpr std::array names{
      "none",          "bool",        "uint8",   "int8",     "int16",   "int32",  "int64",
      "float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"};
  static_assert(names.size() == static_cast<std::size_t>(DType::float64) + 1);
  return names.at(static_cast<std::size_t>(dtype));
}

std::string to_string(Device device) {
  return device.kind == Device::Kind::cpu ? "cpu" : concat("cuda:", device.index);
}

}  // namespace plait
