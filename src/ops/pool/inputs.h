// The checks of LayerInputs, for a step and a prefill.
#pragma once

#include "ops/common/step/checks.h"
#include "ops/pool/objects.h"

namespace plait::pool {

/// `z` is null in the result if the layer has no gate.
step::Inputs check_inputs(const LayerData& layer, const LayerInputs& given,
                          const plait::step::LeadingAxes& lead, Checker& checker);

/// Whether the projection has a place for z, which the layer may not use.
bool holds_z(const LayerData& layer, const Tensor& projection);

/// Returns it as [sequence, token].
View<2> check_output(const LayerData& layer, const Tensor& out,
                     const plait::step::LeadingAxes& lead, Checker& checker);

}  // namespace plait::pool
