// The part of DLPack 1's ABI that plait reads.
#pragma once

#include <cstdint>

#include "plait/tensor.h"

namespace plait::dlpack {

inline constexpr std::uint32_t major_version = 1;
inline constexpr std::uint64_t read_only_flag = 1;
inline constexpr std::uint64_t copied_flag = 2;

enum DeviceType : std::int32_t { cpu = 1, cuda = 2, cuda_pinned_host = 3 };

enum TypeCode : std::uint8_t {
  signed_integer = 0,
  unsigned_integer = 1,
  ieee_float = 2,
  brain_float = 4,
  complex = 5,
  boolean = 6,
  float8_e4m3fn = 10,
  float8_e5m2 = 12,
};

struct Version {
  std::uint32_t major, minor;
};

/// DLTensor
struct Tensor {
  void* data;
  DeviceType device_type;
  std::int32_t device_index;
  std::int32_t rank;
  TypeCode type_code;
  std::uint8_t type_bits;
  std::uint16_t type_lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;  ///< Null for a dense tensor, before version 1.2.
  std::uint64_t byte_offset;
};

/// DLManagedTensorVersioned, the content of a "dltensor_versioned" capsule.
struct ManagedTensor {
  Version version;
  void* owner;
  void* deleter;
  std::uint64_t flags;
  Tensor tensor;
};

/// DLPackExchangeAPI, the content of a type's `__dlpack_c_exchange_api__`. Its functions return 0,
/// or -1 with a Python exception set.
struct ExchangeApi {
  Version version;
  const ExchangeApi* older;
  void* allocate;
  void* export_managed;
  void* import_managed;
  int (*view)(void* object, Tensor* tensor);  ///< May be null.
  int (*current_stream)(DeviceType type, std::int32_t index, void** stream);
};

/// Throws, naming the argument, for a rank, dtype or device that plait does not have.
void convert(const char* name, const Tensor& from, plait::Tensor& to);

/// The other way. `axes` receives the shape and then the strides.
Tensor describe(const plait::Tensor& from, std::int64_t* axes);

}  // namespace plait::dlpack
