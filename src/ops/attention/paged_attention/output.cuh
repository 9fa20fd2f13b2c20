// Writing finished rows.
#pragma once

#include "device/grid.cuh"
#include "device/memory.cuh"
#include "ops/attention/paged_attention/partial.h"

namespace plait::attention {

/// In one access if they are `aligned` to their joint size.
template <DType dtype>
PLAIT_INLINE void store_channels(char* to, const Channels& channels, bool aligned) {
  store_elements<dtype, Channels::count>(to, narrow<dtype>(channels.values), aligned);
}

/// Of four channels of a row. Only its first four have an `lse`, and only if the call has.
struct Destination {
  char *out, *lse;
};

template <Config c>
PLAIT_INLINE Destination destination_of(const Params& p, const Place& place, i64 channel) {
  const auto [sequence, token, head] = place;
  return {p.out.at(sequence, token, head) + channel * size_of(c.output),
          channel == 0 ? p.lse.at(sequence, token, head) : nullptr};
}

template <Config c>
PLAIT_INLINE void write_output(const Params& p, const Destination& to, const Partial& partial) {
  store_channels<c.output>(to.out, partial.output(), p.aligned);
  if (to.lse != nullptr) store_float<DType::float32>(to.lse, partial.stats.log_sum_exp());
}

/// For some `threads` of every block.
template <Config c, int threads>
PLAIT_INLINE void zero_unowned_rows(const Params& p, int thread) {
  constexpr int across = c.head_dim / Channels::count;
  p.batch.packing.for_unowned(static_cast<int>(grid_across()), p.partition.blocks, [&](i64 token) {
#pragma unroll 1
    for (int i = thread; i < p.cache.heads * c.group * across; i += threads) {
      const Place place{0, static_cast<int>(token), i / across};
      write_output<c>(p, destination_of<c>(p, place, i % across * Channels::count), {});
    }
  });
}

}  // namespace plait::attention
