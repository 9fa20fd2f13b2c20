// Sums and maxima across the lanes of a warp. A team is the lanes that share one result.
#pragma once

#include "device/grid.cuh"

namespace plait {

/// Sums each of `count` values over a team of `lanes` lanes that are `apart`, and calls
/// `consume(index, sum)` for each on exactly one lane of the team.
///
/// While a lane has several values, each exchange halves them, so four values over 16 lanes take 5
/// shuffles, not 16. The order of additions depends on `lanes` alone.
template <int lanes, int apart = 1, int count, class Consume>
PLAIT_INLINE void team_sums(const float (&values)[count], Consume consume) {
  constexpr int padded = ceil_pow2(count);
  float mine[padded] = {};
#pragma unroll
  for (int i = 0; i < count; ++i) mine[i] = values[i];

  int first = 0;
#pragma unroll
  for (int distance = lanes / 2, half = padded / 2; distance > 0; distance /= 2, half /= 2) {
    const bool upper = (lane_id() & distance * apart) != 0;
    if (half == 0) mine[0] += __shfl_xor_sync(whole_warp, mine[0], distance * apart);
#pragma unroll
    for (int i = 0; i < padded / 2; ++i) {
      if (i >= half) continue;
      const float kept = upper ? mine[i + half] : mine[i];
      mine[i] =
          kept + __shfl_xor_sync(whole_warp, upper ? mine[i] : mine[i + half], distance * apart);
    }
    first += upper ? half : 0;
  }

  if (lane_id() / apart % greater(lanes / padded, 1) != 0) return;
#pragma unroll
  for (int i = 0; i < greater(padded / lanes, 1); ++i) {
    if (padded == count || first + i < count) consume(first + i, mine[i]);
  }
}

/// Over a team of `lanes` lanes that are `apart`, on all of them.
template <int lanes, int apart = 1>
PLAIT_INLINE float team_sum(float value) {
#pragma unroll
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(whole_warp, value, distance * apart);
  }
  return value;
}

template <int lanes, int apart = 1>
PLAIT_INLINE float team_max(float value) {
#pragma unroll
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(whole_warp, value, distance * apart));
  }
  return value;
}

/// The sum of `value` over lanes 0 to this one.
template <class T>
PLAIT_INLINE T inclusive_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < warp_size; distance *= 2) {
    const T before = __shfl_up_sync(whole_warp, value, distance);
    if (lane_id() >= distance) value += before;
  }
  return value;
}

}  // namespace plait
