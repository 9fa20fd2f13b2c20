// Names one instantiation of a kernel template, without building any text.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/base.h"
#include "core/text.h"
#include "plait/tensor.h"

namespace plait {

/// `template <Config c> void function(const Params&)`, in namespace `plait::scope` of `header`.
/// Its Config has PLAIT_FIELDS, `threads()` and `blocks_per_sm()`.
struct KernelTemplate {
  const char* header;
  const char* scope;
  const char* function;
};

class Kernel {
 public:
  Kernel() = default;

  template <class Config>
  Kernel(const KernelTemplate& source, const Config& config)
      : source_(&source), settings_(&settings<Config>) {
    int* next = values_.data();
    flatten(config, next);
  }

  bool operator==(const Kernel&) const = default;
  [[nodiscard]] std::size_t hash() const;

  /// The function's name in the cubin, and so in profilers.
  [[nodiscard]] std::string symbol() const;
  /// "scope::function{.field = value, ...}"
  [[nodiscard]] std::string name() const;
  /// The translation unit that instantiates it.
  [[nodiscard]] std::string program() const;

 private:
  using Values = std::array<int, 64>;
  using Settings = std::vector<std::string>;

  struct AnyField {
    template <class T>
    operator T() const;
  };

  template <class Config, class... Fields>
  static constexpr std::size_t field_count() {
    if constexpr (requires { Config{Fields{}..., AnyField{}}; }) {
      return field_count<Config, Fields..., AnyField>();
    } else {
      return sizeof...(Fields);
    }
  }

  static std::string literal(int value) { return std::to_string(value); }
  static std::string literal(bool value) { return value ? "true" : "false"; }
  static std::string literal(DType value) {
    return concat("DType::", value == DType::boolean ? "boolean" : to_string(value));
  }

  template <class Field>
  static constexpr std::size_t leaf_count() {
    if constexpr (std::is_class_v<Field>) {
      return Field{}.visit([](auto... field) {
        static_assert(sizeof...(field) == field_count<Field>(), "PLAIT_FIELDS misses a field");
        return (leaf_count<decltype(field)>() + ...);
      });
    } else {
      return 1;
    }
  }

  template <class Field>
  static void flatten(const Field& value, int*& next) {
    static_assert(leaf_count<Field>() <= Values{}.size());
    if constexpr (std::is_class_v<Field>) {
      value.visit([&](const auto&... field) { (flatten(field, next), ...); });
    } else {
      *next++ = static_cast<int>(value);
    }
  }

  // Appends "path = value" for each leaf of the field at `path`.
  template <class Field>
  static void settings(const std::string& path, const int*& next, Settings& to) {
    if constexpr (std::is_class_v<Field>) {
      std::string_view names = Field::field_names;
      Field{}.visit([&](auto... field) {
        (settings<decltype(field)>(path + take_name(names), next, to), ...);
      });
    } else {
      to.push_back(path + " = " + literal(static_cast<Field>(*next++)));
    }
  }

  // The first of `names` with a dot before it, or nothing if it is a base.
  static std::string take_name(std::string_view& names);
  [[nodiscard]] Settings settings() const;

  const KernelTemplate* source_ = nullptr;
  void (*settings_)(const std::string&, const int*&, Settings&) = nullptr;
  Values values_{};
};

}  // namespace plait
