// Reads the arguments of a call from Python, in order, naming any of the wrong type.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "plait/tensor.h"

namespace plait::binding {

class Arguments {
 public:
  Arguments(const TVMFFIAny* values, int count) : left_(values, count) {}

  void read(const char* name, Tensor& tensor);
  void read(const char* name, bool& flag);
  void read(const char* name, std::int64_t& integer);
  void read(const char* name, std::string_view& text);
  void read(const char* name, std::pair<double, double>& pair);

  /// None leaves the option empty.
  template <class T>
  void read(const char* name, std::optional<T>& option) {
    if (left_.empty() || left_.front().type_index != kTVMFFINone) return read(name, option.emplace());
    next();
  }

  template <class T>
  T get(const char* name) {
    T value{};
    read(name, value);
    return value;
  }

  /// The framework's current stream on the first tensor's device.
  [[nodiscard]] Stream stream() const;

 private:
  const TVMFFIAny& next();

  std::span<const TVMFFIAny> left_;
  std::optional<Device> device_;
};

}  // namespace plait::binding
