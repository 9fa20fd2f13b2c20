// What a Mamba decode step adds to every step's Config and Params.
#pragma once

#include "ops/common/step/params.h"
#include "ops/mamba/recurrence.h"

namespace plait::ssu {

struct Config : step::Config {
  DType dt, A, D, z, dt_bias;  ///< An absent tensor has DType::none.
  bool tied;                   ///< A is constant along dstate, so a row has one decay.

  PLAIT_FIELDS(step::Config(*this), dt, A, D, z, dt_bias, tied)

  constexpr int gated_rows() const { return z == DType::none ? 1 : block_rows(); }
  constexpr int shared_bytes() const {
    return step::Config::shared_bytes() + 4 * tokens * gated_rows();
  }
};

struct Params : step::Params {
  mamba::StepRule step_size;
  View<4> dt;
  View<3> A;
  View<2> D, dt_bias;
  View<4> z;
};

}  // namespace plait::ssu
