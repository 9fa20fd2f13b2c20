// pool_accept, as runtime/operation.h drives it.
#pragma once

#include "ops/pool/pool_accept/accept.h"
#include "ops/pool/verb.h"

namespace plait::pool::accept {

struct Op : VerbOp<Op, Params> {
  using Args = PoolAcceptArgs;

  static constexpr KernelTemplate kernel{"ops/pool/pool_accept/simple.cuh", "pool::accept",
                                         "simple"};
  static constexpr int warps = 4, shared_bytes = 0, grain = 256;

  static Problem check(const Args& args);
  static void run_block(const Params& p, int request, int layer, int block);
};

}  // namespace plait::pool::accept
