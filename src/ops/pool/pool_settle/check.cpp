#include "ops/pool/pool_settle/operation.h"

namespace plait::pool::settle {
namespace {

void check_destination(const PoolData& pool, const PoolData& into) {
  if (into.members.size() != pool.members.size()) {
    fail<ValueError>("into has ", into.members.size(), " layers; expected ", pool.members.size(),
                     ", as pool has");
  }
  if (&into == &pool) fail<ValueError>("into is the pool itself; expected another, or none");
  require_like("into's layer", *into.layers[0], "pool's", *pool.layers[0]);
  for (std::size_t i = 0; i < pool.members.size(); ++i)
    require_apart(into.members[i], i, pool.members[i], i);
}

}  // namespace

Op::Problem Op::check(const Args& a) {
  const PoolData& pool = data_of("pool", a.pool);
  const PoolData* into = a.into ? &data_of("into", *a.into) : nullptr;
  Problem problem{pool.device, {}, &pool, into, pool.layers[0]->heads(), a.enable_pdl};
  Params& p = problem.params;
  Checker checker;
  const Axis requests = check_requests(pool, a.state_batch_indices, checker, p);
  const auto& destinations = a.dst_state_batch_indices;
  require_companion("dst_state_batch_indices", destinations.has_value(), "into", into != nullptr);
  p.from = p.to = format_of(pool);
  p.destinations = p.slots;
  p.in_place = into == nullptr;
  if (p.in_place) return problem;

  check_destination(pool, *into);
  p.to = format_of(*into);
  p.destinations = destinations
                       ? checker.indices("dst_state_batch_indices", *destinations, requests)
                       : Indices{};
  if (!destinations) require_slot_each("into", *into, requests.size);
  return problem;
}

void Op::run_block(const Params& p, int request, int layer, int block) {
  Scratch scratch;
  settle_head(p, request, layer, block, scratch);
}

}  // namespace plait::pool::settle

namespace plait {
PLAIT_DEFINE_OPERATION(pool_settle, pool::settle::Op)
}
