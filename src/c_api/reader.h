// Turns the members of a C struct into those of the C++ one, naming any that is wrong.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "core/checks.h"
#include "plait/c_api.h"
#include "plait/handles.h"

struct plait_layer : plait::Layer {};
struct plait_pool : plait::Pool {};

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

  static void read(const char* name, const plait_layer* from, Layer& to) {
    to = required(name, from);
  }
  static void read(const char* name, const plait_pool* from, Pool& to) {
    to = required(name, from);
  }
  void read(const char* name, const plait_layers& from, std::span<const Layer>& to);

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
    if (from == nullptr) return to.reset();
    if constexpr (std::is_same_v<From, plait_tensor> || std::is_same_v<From, char> ||
                  std::is_same_v<From, plait_pool>) {
      read(name, from, to.emplace());
    } else {
      read(name, *from, to.emplace());
    }
  }

 private:
  std::vector<std::vector<Tensor>> lists_;
  std::vector<Layer> layers_;
};

}  // namespace plait::c_api
