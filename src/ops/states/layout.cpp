#include "ops/states/layout.h"

#include <algorithm>
#include <numeric>

#include "core/checks.h"
#include "ops/common/step/log.h"

namespace plait::states {

// Units may be visited in any order, so a slot's axes are sorted by the first tensor's strides, and
// merged where they touch in both. A transposed conv state becomes one run.
std::array<Pool, 2> flatten(const Tensor& first, const Tensor& second, i64 step) {
  const i64 bytes = size_of(first.dtype);
  const std::array tensors{&first, &second};
  std::array<Pool, 2> pools{};
  const auto each = [&](auto visit) {
    for (std::size_t i = 0; i < pools.size(); ++i) visit(pools[i], *tensors[i]);
  };
  each([&](Pool& pool, const Tensor& tensor) {
    const i64 slots = tensor.shape[0];
    pool = {static_cast<char*>(tensor.data),
            slots,
            slots > 1 ? tensor.strides[0] * bytes : 0,
            0,
            0,
            1,
            {bytes},
            {1}};
  });

  std::array<std::pair<i64, int>, Tensor::max_rank> order{};  // Axis 0 stands for none.
  for (int axis = 1; axis < first.rank; ++axis) {
    if (first.shape[axis] == 0) return {};
    if (first.shape[axis] > 1) order[axis] = {std::abs(first.strides[axis]), axis};
  }
  std::sort(order.begin(), order.end());

  for (const auto& entry : order) {
    const int axis = entry.second;
    if (axis == 0) continue;
    const i64 size = first.shape[axis];
    const bool backwards = first.strides[axis] < 0;
    const auto stride_in = [&](const Tensor& tensor) {
      return tensor.strides[axis] * (backwards ? -bytes : bytes);
    };
    bool touches = true;
    each([&](Pool& pool, const Tensor& tensor) {
      if (backwards) pool.data -= stride_in(tensor) * (size - 1);
      touches =
          touches && stride_in(tensor) == pool.size[pool.axes - 1] * pool.stride[pool.axes - 1];
    });
    each([&](Pool& pool, const Tensor& tensor) {
      if (touches) {
        pool.size[pool.axes - 1] *= size;
      } else {
        pool.size[pool.axes] = size;
        pool.stride[pool.axes++] = stride_in(tensor);
      }
    });
  }

  i64 bits = step | 16;
  for (const Pool& pool : pools) {
    bits |= reinterpret_cast<std::intptr_t>(pool.data) | pool.slot_stride | pool.size[0];
    for (int axis = 1; axis < pool.axes; ++axis) bits |= pool.stride[axis];
  }
  for (Pool& pool : pools) {
    pool.unit = static_cast<int>(bits & -bits);
    pool.size[0] /= pool.unit;
    pool.stride[0] = pool.unit;
    pool.units = std::accumulate(pool.size, pool.size + pool.axes, i64{1}, std::multiplies{});
  }
  return pools;
}

std::array<Tensor, 2> split_log(const char* name, const Tensor& log) {
  require_rank(name, log, 4, 4, "[slots, groups, 1 + length, width]");
  require_size(name, "1 + length", log.shape[2], 2, 1 + step::max_log);
  require_contiguous_rows(name, log);
  Tensor cursors = log;
  Tensor entries = log;
  cursors.shape[2] = 1;
  --entries.shape[2];
  entries.data = static_cast<char*>(log.data) + log.strides[2] * size_of(log.dtype);
  if (const Pool pool = flatten(cursors, cursors)[0]; pool.units > 0 && pool.unit < 16) {
    fail<ValueError>(name, " has entries aligned to ", pool.unit, " bytes; expected 16");
  }
  return {cursors, entries};
}

Launch launch_over_slots(const KernelTemplate& kernel, i64 units, int requests, bool dependent,
                         const Target& target) {
  if (target.arch == 0) return {.algorithm = "simple"};
  constexpr Config config{.warps = 8};
  // A lone request must fill the GPU. But most requests may have nothing to do, and their blocks
  // only cost time, so a large batch gets fewer blocks each.
  const i64 useful = ceil_div<i64>(units, 4L * config.threads());
  const i64 most = greater(32 * target.sm_count / greater(requests, 1), 16);
  return {.algorithm = "simple",
          .kernel = {kernel, config},
          .grid = grid_of(lesser(useful, most), requests),
          .threads = config.threads(),
          .dependent = dependent && target.arch >= 90};
}

void note_narrow_units(const char* name, const Pool& pool, const Target& target,
                       std::vector<std::string>& notes) {
  if (target.arch != 0 && pool.units > 0 && pool.unit < 16) {
    notes.push_back(concat(name, " is aligned to ", pool.unit,
                           " bytes only, so it is written in pieces of that size, not of 16"));
  }
}

}  // namespace plait::states
