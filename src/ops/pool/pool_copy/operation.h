// pool_copy, as runtime/operation.h drives it.
#pragma once

#include "ops/pool/pool_copy/copy.h"
#include "ops/pool/verb.h"

namespace plait::pool::copy {

struct Op : VerbOp<Op, Params> {
  using Args = PoolCopyArgs;

  static constexpr KernelTemplate kernel{"ops/pool/pool_copy/simple.cuh", "pool::copy", "simple"};
  static constexpr int warps = 8, shared_bytes = 0, grain = 1;

  static Problem check(const Args& args);
  static void run_block(const Params& p, int request, int layer, int block);
};

}  // namespace plait::pool::copy
