// What host and device share: a kernel's compile-time Config and its run-time Params.
#pragma once

#include "ops/common/step/params.h"
#include "ops/conv/params.h"

namespace plait::conv_update {

struct Config : step::Protocol {
  conv::Config conv;

  PLAIT_FIELDS(step::Protocol(*this), conv)

  static constexpr int threads() { return 128; }
  static constexpr int blocks_per_sm() { return 1; }
};

struct Params : step::Routing {
  conv::Pool pool;
  conv::Filter filter;
  View<3> x, out;  ///< [sequence, token, channel]
};

}  // namespace plait::conv_update
