// The CPU back end. Each slot is cut into one share per thread, so that a lone request uses all.
#include <cstring>

#include "ops/states/reset_states/operation.h"
#include "runtime/threads.h"

namespace plait::reset {

void Op::run_on_cpu(const Problem& problem, const Launch& /*plan*/) {
  const Params& p = problem.params;
  for (const Pool& pool : p.pools) {
    parallel_for(pool.units, grain_for_bytes(pool.unit), [&](i64 begin, i64 end) {
      for (int request = 0; request < p.requests; ++request) {
        const i64 slot = slot_to_zero(p, pool, request);
        for (i64 unit = begin; slot != no_slot && unit < end;) {
          const i64 run = lesser(pool.run_at(unit), end - unit);
          std::memset(pool.at(slot, unit), 0, run * pool.unit);
          unit += run;
        }
      }
    });
  }
}

}  // namespace plait::reset
