#include <algorithm>

#include "core/checks.h"
#include "ops/states/reset_states/operation.h"

namespace plait::reset {
namespace {

// Zeroing has no order, so a slot's axes are sorted by stride and merged where they touch. A
// transposed conv state becomes one run.
Pool flatten(const Tensor& tensor) {
  const i64 bytes = size_of(tensor.dtype);
  Pool pool{};
  pool.data = static_cast<char*>(tensor.data);
  pool.slots = tensor.shape[0];
  pool.slot_stride = pool.slots > 1 ? tensor.strides[0] * bytes : 0;

  std::array<std::pair<i64, i64>, Tensor::max_rank> axes{};  // Stride and size.
  for (int axis = 1; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 0) return {};
    const i64 stride = tensor.strides[axis] * bytes;
    if (stride < 0) pool.data += stride * (tensor.shape[axis] - 1);
    axes[axis] = {std::abs(stride), tensor.shape[axis]};
  }
  std::sort(axes.begin(), axes.end());

  int last = 0;
  pool.size[0] = bytes;
  pool.stride[0] = 1;
  for (const auto& [stride, size] : axes) {
    if (size <= 1) continue;
    if (stride == pool.size[last] * pool.stride[last]) {
      pool.size[last] *= size;
    } else {
      pool.size[++last] = size;
      pool.stride[last] = stride;
    }
  }
  pool.axes = last + 1;

  i64 bits = reinterpret_cast<std::intptr_t>(pool.data) | pool.slot_stride | pool.size[0] | 16;
  for (int axis = 1; axis <= last; ++axis) bits |= pool.stride[axis];
  pool.unit = static_cast<int>(bits & -bits);
  pool.size[0] /= pool.unit;
  pool.stride[0] = pool.unit;
  pool.units = 1;
  for (int axis = 0; axis <= last; ++axis) pool.units *= pool.size[axis];
  return pool;
}

}  // namespace

Problem Op::check(const Args& a) {
  if (!a.ssm_states && !a.conv_states) {
    fail<ValueError>("ssm_states and conv_states are both absent; expected at least one pool");
  }
  Checker checker;
  Params p{};
  const std::array pools{&a.ssm_states, &a.conv_states};
  for (std::size_t i = 0; i < pools.size(); ++i) {
    const std::optional<Tensor>& pool = *pools[i];
    if (!pool) continue;
    require_rank(pool_names[i], *pool, 2, Tensor::max_rank, "[slots, ...] with 2 to 6 axes");
    checker.add(pool_names[i], *pool, true);
    p.pools[i] = flatten(*pool);
  }

  require_rank("state_indices", a.state_indices, 1, 1, "[requests]");
  const Axis requests{"requests", a.state_indices.shape[0]};
  require_size("state_indices", "length", requests.size, 0, max_batch);
  p.slots = checker.indices("state_indices", a.state_indices, requests);
  p.has_initial_state = checker.flags("has_initial_states", a.has_initial_states, requests);
  p.pad_slot_id = a.pad_slot_id;
  p.requests = static_cast<int>(requests.size);
  return {checker.device(), p};
}

}  // namespace plait::reset
