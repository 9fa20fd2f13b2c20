// pool_clear, as runtime/operation.h drives it. All but its arguments are pool_copy's.
#pragma once

#include "ops/pool/pool_copy/operation.h"

namespace plait::pool::clear {

struct Op : copy::Op {
  using Args = PoolClearArgs;

  static Problem check(const Args& args);
};

}  // namespace plait::pool::clear
