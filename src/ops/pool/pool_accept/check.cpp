#include "ops/pool/pool_accept/operation.h"

namespace plait::pool::accept {

Op::Problem Op::check(const Args& a) {
  const PoolData& pool = data_of("pool", a.pool);
  if (pool.layout.length == 0) {
    fail<ValueError>(
        "pool has log_length 0, so its steps keep every token; expected one with a log");
  }
  const int blocks = a.accepted_token_indices ? pool.groups : 1;
  Problem problem{pool.device, {}, &pool, nullptr, blocks, a.enable_pdl};
  Params& p = problem.params;
  Checker checker;
  const Axis requests = check_requests(pool, a.state_batch_indices, checker, p);
  p.counts = checker.indices("num_accepted_tokens", a.num_accepted_tokens, requests);
  p.path = checker.path(a.accepted_token_indices, true, requests);
  p.format = format_of(pool);
  p.group_bytes = pool.layout.group_bytes();
  p.block_groups = pool.groups / blocks;
  return problem;
}

void Op::run_block(const Params& p, int request, int layer, int block) {
  accept_in_groups(p, request, layer, block);
}

}  // namespace plait::pool::accept

namespace plait {
PLAIT_DEFINE_OPERATION(pool_accept, pool::accept::Op)
}
