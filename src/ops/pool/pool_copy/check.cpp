#include <cstring>

#include "ops/pool/pool_clear/operation.h"
#include "ops/states/layout.h"

namespace plait::pool::copy {
namespace {

Op::Problem check_copy(const Pool& handle, const Tensor& slots, const Tensor* destinations,
                       bool dependent) {
  const PoolData& pool = data_of("pool", handle);
  Op::Problem problem{pool.device, {}, &pool, nullptr, 0, dependent};
  Params& p = problem.params;
  Checker checker;
  const Axis requests = check_requests(pool, slots, checker, p);
  p.clears = destinations == nullptr;
  p.destinations =
      p.clears ? p.slots : checker.indices("dst_state_batch_indices", *destinations, requests);
  p.pool_slots = pool.slots;
  p.pad_slot_id = pool.pad_slot_id;

  i64 units = 0;
  for (std::size_t list = 0; list < PoolData::lists.size(); ++list) {
    if (!pool.members[0].tensors[list]) continue;
    i64 addresses = 0;
    for (const PoolData::Member& member : pool.members)
      addresses |= reinterpret_cast<i64>(member.tensors[list]->data);
    Tensor relative = *pool.members[0].tensors[list];
    relative.data = nullptr;
    if (list == 1) relative.shape[2] = pool.layout.history;  // Further columns are the engine's.
    p.parts[list] = states::flatten(relative, relative, addresses)[0];
    units = greater(units, p.parts[list].units);
  }
  // Most requests may have nothing to copy, and their blocks only cost time.
  const i64 most =
      greater<i64>(4096 / greater<i64>(requests.size * std::ssize(pool.members), 1), 4);
  problem.blocks = p.blocks = static_cast<int>(clamped<i64>(units / 1024, 1, most));
  return problem;
}

}  // namespace

Op::Problem Op::check(const Args& a) {
  return check_copy(a.pool, a.state_batch_indices, &a.dst_state_batch_indices, a.enable_pdl);
}

void Op::run_block(const Params& p, int request, int layer, int block) {
  for_parts(p, request, layer, [&](const states::Pool& part, auto to, auto from) {
    const i64 end = part.units * (block + 1) / p.blocks;
    for (i64 unit = part.units * block / p.blocks; unit < end;) {
      const i64 run = lesser(part.run_at(unit), end - unit);
      p.clears ? std::memset(to(unit), 0, run * part.unit)
               : std::memcpy(to(unit), from(unit), run * part.unit);
      unit += run;
    }
  });
}

}  // namespace plait::pool::copy

namespace plait {

pool::copy::Op::Problem pool::clear::Op::check(const Args& a) {
  return pool::copy::check_copy(a.pool, a.state_batch_indices, nullptr, a.enable_pdl);
}

PLAIT_DEFINE_OPERATION(pool_copy, pool::copy::Op)
PLAIT_DEFINE_OPERATION(pool_clear, pool::clear::Op)

}  // namespace plait
