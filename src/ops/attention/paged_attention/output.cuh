// Writing finished rows.
#pragma once

#include "device/memory.cuh"
#include "ops/attention/paged_attention/partial.h"

namespace plait::attention {

/// In one access if they are `aligned` to their joint size.
template <DType dtype>
PLAIT_INLINE void store_channels(char* to, const Channels& channels, bool aligned) {
  store_elements<dtype, Channels::count>(to, narrow<dtype>(channels.values), aligned);
}

template <Config c>
PLAIT_INLINE void write_output(const Params& p, const Place& place, int channel,
                               const Partial& partial) {
  const auto [sequence, token, head] = place;
  store_channels<c.output>(p.out.at(sequence, token, head) + channel * size_of(c.output),
                           partial.output(), p.aligned);
  if (channel == 0 && p.lse.data != nullptr) {
    store_float<DType::float32>(p.lse.at(sequence, token, head), partial.weight.log_sum_exp());
  }
}

}  // namespace plait::attention
