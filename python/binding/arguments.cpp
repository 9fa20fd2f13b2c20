#include "arguments.h"

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <array>

#include "core/checks.h"

namespace plait::binding {
namespace {

namespace ffi = tvm::ffi;

[[noreturn]] void wrong_type(const char* name, const TVMFFIAny& value, const char* expected) {
  std::string came = ffi::AnyView::CopyFromTVMFFIAny(value).GetTypeKey();
  if (value.type_index == kTVMFFIArray) came = "a list or tuple";
  if (value.type_index == kTVMFFITensor) came = "a tensor";
  if (value.type_index == kTVMFFISmallStr || value.type_index == kTVMFFIStr) came = "str";
  if (value.type_index == kTVMFFIOpaquePyObject) came = "an object without __dlpack__";
  fail<TypeError>(name, " is ", came, "; expected ", expected);
}

DType dtype_of(const char* name, DLDataType type) {
  struct Known {
    int code;
    DType dtype;
  };
  static constexpr std::array<Known, 12> known{{{kDLBfloat, DType::bfloat16},
                                                {kDLFloat, DType::float32},
                                                {kDLInt, DType::int32},
                                                {kDLFloat, DType::float16},
                                                {kDLInt, DType::int64},
                                                {kDLBool, DType::boolean},
                                                {kDLUInt, DType::uint8},
                                                {kDLInt, DType::int8},
                                                {kDLInt, DType::int16},
                                                {kDLFloat8_e4m3fn, DType::float8_e4m3fn},
                                                {kDLFloat8_e5m2, DType::float8_e5m2},
                                                {kDLFloat, DType::float64}}};
  for (const auto& [code, dtype] : known) {
    if (type.code == code && type.bits == 8 * size_of(dtype) && type.lanes == 1) return dtype;
  }
  // tvm-ffi has no name for complex numbers.
  const std::string came = type.code == kDLComplex ? concat("complex", int{type.bits})
                                                   : std::string(ffi::DLDataTypeToString(type));
  fail<TypeError>(name, " has dtype ", came,
                  "; expected a real float, a signed integer, uint8 or bool");
}

Device device_of(const char* name, DLDevice device) {
  if (device.device_type == kDLCUDA) return Device::cuda(device.device_id);
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return Device::cpu();
  fail<ValueError>(name, " is on DLPack device type ", device.device_type, "; expected cpu or cuda");
}

}  // namespace

const TVMFFIAny& Arguments::next() {
  if (left_.empty()) fail<TypeError>("the binding got too few arguments");
  const TVMFFIAny& value = left_.front();
  left_ = left_.subspan(1);
  return value;
}

void Arguments::read(const char* name, Tensor& tensor) {
  const TVMFFIAny& value = next();
  if (value.type_index != kTVMFFITensor) wrong_type(name, value, "a tensor");
  const DLTensor& from = *TVMFFITensorGetDLTensorPtr(value.v_obj);
  require_size(name, "rank", from.ndim, 0, Tensor::max_rank);
  tensor.data = static_cast<char*>(from.data) + from.byte_offset;
  tensor.dtype = dtype_of(name, from.dtype);
  tensor.device = device_of(name, from.device);
  tensor.rank = from.ndim;
  i64 dense = 1;
  for (int axis = from.ndim - 1; axis >= 0; dense *= from.shape[axis--]) {
    tensor.shape[axis] = from.shape[axis];
    tensor.strides[axis] = from.strides != nullptr ? from.strides[axis] : dense;
  }
  if (!device_) device_ = tensor.device;
}

void Arguments::read(const char* name, bool& flag) {
  const TVMFFIAny& value = next();
  if (value.type_index != kTVMFFIBool) wrong_type(name, value, "True or False");
  flag = value.v_int64 != 0;
}

void Arguments::read(const char* name, std::int64_t& integer) {
  const TVMFFIAny& value = next();
  if (value.type_index != kTVMFFIInt) wrong_type(name, value, "an int");
  integer = value.v_int64;
}

void Arguments::read(const char* name, std::string_view& text) {
  const TVMFFIAny& value = next();
  if (value.type_index == kTVMFFISmallStr) {
    text = {value.v_bytes, value.small_str_len};
  } else if (value.type_index == kTVMFFIStr) {
    const TVMFFIByteArray* bytes = TVMFFIBytesGetByteArrayPtr(value.v_obj);
    text = {bytes->data, bytes->size};
  } else {
    wrong_type(name, value, "a str");
  }
}

void Arguments::read(const char* name, std::pair<double, double>& pair) {
  const TVMFFIAny& value = next();
  const auto numbers = ffi::AnyView::CopyFromTVMFFIAny(value).try_cast<ffi::Array<double>>();
  if (!numbers || numbers->size() != 2) wrong_type(name, value, "two numbers, (low, high)");
  pair = {(*numbers)[0], (*numbers)[1]};
}

Stream Arguments::stream() const {
  if (!device_ || device_->kind == Device::Kind::cpu) return nullptr;
  return static_cast<Stream>(TVMFFIEnvGetStream(kDLCUDA, device_->index));
}

}  // namespace plait::binding
