// Names one instantiation of a kernel template, without building any text.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <type_traits>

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
      : source_(&source), format_(&format<Config>), values_(config.visit([](auto... field) {
          static_assert(sizeof...(field) == field_count<Config>(), "PLAIT_FIELDS misses a field");
          return Values{static_cast<int>(field)...};
        })) {}

  bool operator==(const Kernel&) const = default;
  [[nodiscard]] std::size_t hash() const;

  /// The function's name in the cubin, and so in profilers.
  [[nodiscard]] std::string symbol() const;
  /// "scope::function{.field = value, ...}"
  [[nodiscard]] std::string name() const;
  /// The translation unit that instantiates it.
  [[nodiscard]] std::string program() const;

 private:
  using Values = std::array<int, 32>;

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

  template <class Config>
  static std::string format(const Values& values) {
    std::istringstream names(Config::field_names);
    std::string text;
    const int* value = values.data();
    const auto append = [&]<class Field>(Field) {
      std::string name;
      std::getline(names >> std::ws, name, ',');
      text +=
          concat(text.empty() ? "." : ", .", name, " = ", literal(static_cast<Field>(*value++)));
    };
    Config{}.visit([&](auto... field) { (append(field), ...); });
    return concat('{', text, '}');
  }

  const KernelTemplate* source_ = nullptr;
  std::string (*format_)(const Values&) = nullptr;
  Values values_{};
};

}  // namespace plait
