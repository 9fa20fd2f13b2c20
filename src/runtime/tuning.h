// Overrides of a plan's tile parameters, for sweeps and tests. Not public.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/text.h"
#include "plait/error.h"

namespace plait {

/// It notes which knobs are read, so each call plans with a copy of its own.
class Tuning {
 public:
  void set(std::string name, int value) { values_.emplace_back(std::move(name), value); }

  bool empty() const { return values_.empty(); }

  /// The override of the knob `name`, or else the planner's own choice.
  int operator()(std::string_view name, int chosen) const {
    if (values_.empty()) return chosen;
    if (!was_read(name)) read_.emplace_back(name);
    for (const auto& [key, value] : values_) {
      if (key == name) return value;
    }
    return chosen;
  }

  /// After planning. A knob that was not read would seem to have been tried, and to change nothing.
  void require_all_read() const {
    for (const auto& knob : values_) {
      if (was_read(knob.first)) continue;
      fail<ValueError>("tuning knob '", knob.first,
                       "' is not read by this call's plan, which reads ",
                       read_.empty() ? "none" : join(read_, std::identity{}, " and "));
    }
  }

 private:
  bool was_read(std::string_view name) const {
    return std::find(read_.begin(), read_.end(), name) != read_.end();
  }

  std::vector<std::pair<std::string, int>> values_;
  mutable std::vector<std::string> read_;
};

}  // namespace plait
