// Element types. Kernels compile this header too, so it includes nothing.
#pragma once

namespace plait {

enum class DType : int {
  none,  // Marks an absent tensor inside a kernel's configuration.
  boolean,
  uint8,
  int8,
  int16,
  int32,
  int64,
  float8_e4m3fn,
  float8_e5m2,
  float16,
  bfloat16,
  float32,
  float64,
};

/// Bytes per element.
constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::none:
      return 0;
    case DType::int16:
    case DType::float16:
    case DType::bfloat16:
      return 2;
    case DType::int32:
    case DType::float32:
      return 4;
    case DType::int64:
    case DType::float64:
      return 8;
    default:
      return 1;
  }
}

}  // namespace plait
