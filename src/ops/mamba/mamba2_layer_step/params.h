// What host and device share: a kernel's compile-time Config and its run-time Params.
#pragma once

#include "ops/common/layer/params.h"
#include "ops/mamba/step_params.h"

namespace plait::mamba2_layer {

using Config = layer::Fused<ssu::Config>;
using Params = layer::FusedParams<ssu::Params>;

}  // namespace plait::mamba2_layer
