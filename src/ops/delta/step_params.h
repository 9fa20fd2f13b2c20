// What a delta-rule decode step adds to every step's Config and Params. There, B is k, C is q and
// x is v.
#pragma once

#include "ops/common/step/params.h"
#include "ops/delta/recurrence.h"

namespace plait::delta_step {

struct Config : step::Config {
  delta::GateForm gates;

  PLAIT_FIELDS(step::Config(*this), gates)

  constexpr step::LogKind log_kind() const {
    return gates.per_channel ? step::LogKind::kda : step::LogKind::delta_rule;
  }
  /// The most heads that a block's tiles can touch.
  constexpr int block_heads() const {
    if (head_tiles() % block_tiles() == 0) return 1;
    return lesser(ceil_div(block_tiles() - 1, head_tiles()) + 1, heads_per_group);
  }
  constexpr int shared_bytes() const {
    return step::Config::shared_bytes() +
           (gates.per_channel ? 4 * tokens * block_heads() * padded_dstate() : 0);
  }
};

struct Params : step::Params {
  delta::Gates gates;
};

}  // namespace plait::delta_step
