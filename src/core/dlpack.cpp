#include "core/dlpack.h"

#include "core/checks.h"

namespace plait::dlpack {
namespace {

constexpr std::array<std::pair<TypeCode, DType>, 12> type_codes{{
    {brain_float, DType::bfloat16},
    {ieee_float, DType::float32},
    {signed_integer, DType::int32},
    {ieee_float, DType::float16},
    {signed_integer, DType::int64},
    {boolean, DType::boolean},
    {unsigned_integer, DType::uint8},
    {signed_integer, DType::int8},
    {signed_integer, DType::int16},
    {float8_e4m3fn, DType::float8_e4m3fn},
    {float8_e5m2, DType::float8_e5m2},
    {ieee_float, DType::float64},
}};

DType element_type(const char* name, const Tensor& from) {
  for (const auto& [code, dtype] : type_codes) {
    if (from.type_code == code && from.type_bits == 8 * size_of(dtype) && from.type_lanes == 1) {
      return dtype;
    }
  }
  const char* kind = from.type_code == unsigned_integer ? "uint" : "of bit width ";
  fail<TypeError>(name, " has dtype ", from.type_code == complex ? "complex" : kind,
                  int{from.type_bits},
                  "; expected a common float, a signed integer, uint8 or bool");
}

Device device_of(const char* name, const Tensor& from) {
  if (from.device_type == cuda) return Device::cuda(from.device_index);
  if (from.device_type == cpu || from.device_type == cuda_pinned_host) return {};
  fail<ValueError>(name, " is on DLPack device type ", from.device_type, "; expected cpu or cuda");
}

}  // namespace

void convert(const char* name, const Tensor& from, plait::Tensor& to) {
  require_size(name, "rank", from.rank, 0, plait::Tensor::max_rank);
  if (from.rank > 0 && from.shape == nullptr)
    fail<ValueError>(name, " has a null shape; expected ", from.rank, " sizes");
  // An offset from null would pass for an address.
  to.data = from.data == nullptr ? nullptr : static_cast<char*>(from.data) + from.byte_offset;
  to.dtype = element_type(name, from);
  to.device = device_of(name, from);
  to.rank = from.rank;
  i64 dense = 1;
  for (int axis = from.rank - 1; axis >= 0; dense *= from.shape[axis--]) {
    to.shape[axis] = from.shape[axis];
    to.strides[axis] = from.strides != nullptr ? from.strides[axis] : dense;
  }
}

Tensor describe(const plait::Tensor& from, std::int64_t* axes) {
  const auto* type = std::find_if(type_codes.begin(), type_codes.end(),
                                  [&](const auto& each) { return each.second == from.dtype; });
  std::copy_n(from.strides.begin(), from.rank, std::copy_n(from.shape.begin(), from.rank, axes));
  return {from.data,
          from.device.kind == Device::Kind::cpu ? cpu : cuda,
          from.device.index,
          from.rank,
          type->first,
          static_cast<std::uint8_t>(8 * size_of(from.dtype)),
          1,
          axes,
          axes + from.rank,
          0};
}

}  // namespace plait::dlpack
