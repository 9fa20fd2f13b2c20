// Turns the members of a C struct into those of the C++ one, naming any that is wrong.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "core/checks.h"
#include "plait/c_api.h"

namespace plait::c_api {

template <class T>
T& required(const char* name, T* pointer) {
  if (pointer == nullptr) fail<ValueError>(name, " is null; expected a pointer");
  return *pointer;
}

/// It owns the lists that it makes, so it must outlive the call.
class Reader {
 public:
  static void read(const char* name, const plait_tensor* from, Tensor& to);
  static void read(const char* name, const plait_scale& from, Scale& to);
  void read(const char* name, const plait_tensors& from, std::span<const Tensor>& to);

  static void read(const char* /*name*/, plait_flag from, bool& to) { to = from != 0; }
  static void read(const char* /*name*/, plait_flag from, std::optional<bool>& to) {
    to = from != 0;
  }
  static void read(const char* /*name*/, std::int64_t from, std::int64_t& to) { to = from; }
  static void read(const char* /*name*/, double from, double& to) { to = from; }
  static void read(const char* /*name*/, const char* from, std::string_view& to) {
    if (from != nullptr) to = from;
  }
  static void read(const char* /*name*/, const plait_interval& from,
                   std::pair<double, double>& to) {
    to = {from.low, from.high};
  }

  template <class From, class To>
  static void read(const char* name, const From* from, std::optional<To>& to) {
    if (from == nullptr) return;
    if constexpr (std::is_same_v<From, plait_tensor> || std::is_same_v<From, char>) {
      read(name, from, to.emplace());
    } else {
      read(name, *from, to.emplace());
    }
  }

 private:
  std::vector<std::vector<Tensor>> lists_;
};

}  // namespace plait::c_api
