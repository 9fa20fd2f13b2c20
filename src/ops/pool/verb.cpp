#include "ops/pool/verb.h"

namespace plait::pool {

Format format_of(const PoolData& pool) {
  return {pool.layout, pool.strides,       pool.slots, pool.pad_slot_id,
          pool.groups, pool.philox_rounds, pool.seed()};
}

Axis check_requests(const PoolData& pool, const Tensor& slots, Checker& checker, Requests& p) {
  require_rank("state_batch_indices", slots, 1, 1, "[requests]");
  const Axis requests{"requests", slots.shape[0]};
  require_size("state_batch_indices", "length", requests.size, 0, max_batch);
  checker = pool.members[0].checker;
  p.slots = checker.indices("state_batch_indices", slots, requests);
  p.requests = static_cast<int>(requests.size);
  return requests;
}

}  // namespace plait::pool
