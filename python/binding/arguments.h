// Reads the arguments of a call from Python, in order, naming any of the wrong type.
//
// A tensor whose type has DLPack's C exchange API (PyTorch 2.10 and later) is viewed in place, with
// no allocation and no Python call. Any other goes through `__dlpack__`.
#pragma once

#include "objects.h"

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "core/dlpack.h"
#include "handles.h"
#include "plait/tensor.h"

namespace plait::binding {

class Arguments {
 public:
  explicit Arguments(std::span<PyObject* const> values) : left_(values) {}

  void read(const char* name, Tensor& tensor);
  void read(const char* name, std::span<const Tensor>& tensors);
  void read(const char* name, Layer& layer);
  void read(const char* name, std::span<const Layer>& layers);
  void read(const char* name, Pool& pool);
  void read(const char* name, bool& flag);
  void read(const char* name, std::int64_t& integer);
  void read(const char* name, double& number);
  void read(const char* name, Scale& scale);
  void read(const char* name, std::string_view& text);
  void read(const char* name, std::pair<double, double>& pair);

  /// None empties the option, whatever its default in C++.
  template <class T>
  void read(const char* name, std::optional<T>& option) {
    if (left_.empty() || left_.front() != Py_None) return read(name, option.emplace());
    option.reset();
    next();
  }

  /// For a tensor that the call writes.
  template <class T>
  void read_writable(const char* name, T& tensor) {
    writing_ = true;
    read(name, tensor);
    writing_ = false;
  }

  template <class T>
  T get(const char* name) {
    T value{};
    read(name, value);
    return value;
  }

  /// As it came.
  PyObject* next() {
    if (left_.empty()) wrong_count();
    PyObject* value = left_.front();
    left_ = left_.subspan(1);
    return value;
  }

  void require_all_read() const {
    if (!left_.empty()) wrong_count();
  }

  /// The framework's current stream on the first GPU tensor's device.
  [[nodiscard]] Stream stream() const;

 private:
  void read_tensor(const char* name, PyObject* value, Tensor& tensor);
  dlpack::Tensor export_tensor(const char* name, PyObject* value);
  [[noreturn]] void wrong_count() const;

  std::span<PyObject* const> left_;
  std::vector<Object>
      owners_;  // They keep tensors alive. A capsule frees its own, as it is never taken.
  std::vector<std::vector<Tensor>> lists_;
  std::vector<Layer> layers_;
  bool writing_ = false;
  const dlpack::ExchangeApi* gpu_framework_ = nullptr;
  int gpu_ = 0;
};

}  // namespace plait::binding
