// Moving partial results, and writing finished rows.
#pragma once

#include "device/memory.cuh"
#include "ops/attention/paged_attention/partial.h"

namespace plait::attention {

struct alignas(16) Channels {
  float values[Partial::channels];
};

/// From shared or global memory. `values` is aligned to 16 bytes.
PLAIT_INLINE Partial load_partial(const Weight* weight, const float* values) {
  const Channels channels = *reinterpret_cast<const Channels*>(values);
  Partial partial{*weight};
#pragma unroll
  for (int i = 0; i < Partial::channels; ++i) partial.values[i] = channels.values[i];
  return partial;
}

PLAIT_INLINE void store_partial(const PartRow& row, int channel, const Partial& partial) {
  Channels channels;
#pragma unroll
  for (int i = 0; i < Partial::channels; ++i) channels.values[i] = partial.values[i];
  *reinterpret_cast<Channels*>(row.values + channel) = channels;
  if (channel == 0) *row.weight = partial.weight;
}

template <Config c>
PLAIT_INLINE void write_output(const Params& p, const Place& place, int channel, Partial partial) {
  const auto [sequence, token, head] = place;
  partial.normalise();
  store_eight<c.output>(p.out.at(sequence, token, head) + channel * size_of(c.output),
                        narrow_eight<c.output>(partial.values), p.aligned);
  if (channel == 0 && p.lse.data != nullptr) {
    store_float<DType::float32>(p.lse.at(sequence, token, head), partial.log_sum_exp());
  }
}

}  // namespace plait::attention
