// Overrides of a plan's tile parameters, for sweeps and tests. Not public.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace plait {

class Tuning {
 public:
  void set(std::string name, int value) { values_.emplace_back(std::move(name), value); }

  /// The override of `name`, or else the planner's own choice.
  int operator()(std::string_view name, int chosen) const {
    for (const auto& [key, value] : values_) {
      if (key == name) return value;
    }
    return chosen;
  }

 private:
  std::vector<std::pair<std::string, int>> values_;
};

}  // namespace plait
