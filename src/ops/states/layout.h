// From tensors to pools, and from pools to launches.
#pragma once

#include "ops/states/pool.h"
#include "runtime/launch.h"

namespace plait::states {

/// Two tensors whose slots have one shape, as pools whose n-th units are the same elements. Their
/// unit also divides `step`.
std::array<Pool, 2> flatten(const Tensor& first, const Tensor& second, i64 step = 0);

/// A log's cursors and its entries (ops/common/step/log.h).
std::array<Tensor, 2> split_log(const char* name, const Tensor& log);

/// For a kernel whose longest slot has `units`.
Launch launch_over_slots(const KernelTemplate& kernel, i64 units, int requests, bool dependent,
                         const Target& target);

void note_narrow_units(const char* name, const Pool& pool, const Target& target,
                       std::vector<std::string>& notes);

}  // namespace plait::states
