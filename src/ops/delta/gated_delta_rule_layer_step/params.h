// What host and device share: a kernel's compile-time Config and its run-time Params.
#pragma once

#include "ops/common/layer/params.h"
#include "ops/delta/step_params.h"

namespace plait::delta_layer {

using Config = layer::Fused<delta_step::Config>;
using Params = layer::FusedParams<delta_step::Params>;

}  // namespace plait::delta_layer
