// Views of memory that the caller owns.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <variant>

#include "plait/dtype.h"

struct CUstream_st;

namespace plait {

/// A `cudaStream_t` or `CUstream`. Null is the legacy default stream. CPU calls ignore it.
using Stream = CUstream_st*;

struct Device {
  enum class Kind { cpu, cuda };

  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }
  bool operator==(const Device&) const = default;
};

/// A strided view. Strides count elements, and a stride of 0 broadcasts.
struct Tensor {
  static constexpr int max_rank = 6;

  void* data = nullptr;
  DType dtype = DType::none;
  Device device;
  int rank = 0;
  std::array<std::int64_t, max_rank> shape{};
  std::array<std::int64_t, max_rank> strides{};

  Tensor() = default;
  /// Without `strides`, the tensor is dense and row-major.
  Tensor(void* data, DType dtype, Device device, std::initializer_list<std::int64_t> shape,
         std::initializer_list<std::int64_t> strides = {});
  /// The same, for a shape that is known only at run time.
  Tensor(void* data, DType dtype, Device device, std::span<const std::int64_t> shape,
         std::span<const std::int64_t> strides = {});
};

/// What a stored value is multiplied by to give the real one: a number, or a float32 tensor.
using Scale = std::variant<double, Tensor>;

std::string to_string(DType dtype);
std::string to_string(Device device);

}  // namespace plait
