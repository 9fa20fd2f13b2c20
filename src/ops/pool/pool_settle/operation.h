// pool_settle, as runtime/operation.h drives it.
#pragma once

#include "ops/pool/pool_settle/settle.h"
#include "ops/pool/verb.h"

namespace plait::pool::settle {

struct Op : VerbOp<Op, Params> {
  using Args = PoolSettleArgs;

  static constexpr KernelTemplate kernel{"ops/pool/pool_settle/simple.cuh", "pool::settle",
                                         "simple"};
  static constexpr int warps = Upkeep::most_warps, shared_bytes = Scratch::gpu_bytes, grain = 1;

  static Problem check(const Args& args);
  static void run_block(const Params& p, int request, int layer, int block);
};

}  // namespace plait::pool::settle
