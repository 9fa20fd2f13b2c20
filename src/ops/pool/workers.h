// Lets a pool's upkeep be written once. On a GPU a block's warps and lanes share the work, and on
// the CPU one thread is the only lane of the only warp. Dtypes are run-time values here.
#pragma once

#if defined(__CUDACC_RTC__)
#include "device/grid.cuh"
#include "device/memory.cuh"
#else
#include "cpu/numbers.h"
#endif

namespace plait::pool {

/// The Config of every kernel of upkeep.
struct Upkeep {
  static constexpr int most_warps = 16;
  int warps;
  PLAIT_FIELDS(warps)

  constexpr int threads() const { return 32 * warps; }
  static constexpr int blocks_per_sm() { return 2; }
};

#if defined(__CUDACC_RTC__)

struct Workers {
  static constexpr int lanes = warp_size, most_warps = Upkeep::most_warps;

  static PLAIT_INLINE int lane() { return lane_id(); }
  static PLAIT_INLINE int warp() { return warp_id(); }
  static PLAIT_INLINE int warps() { return static_cast<int>(blockDim.x) / warp_size; }
  static PLAIT_INLINE void sync_warp() { __syncwarp(); }
  static PLAIT_INLINE void sync_block() { __syncthreads(); }
  static PLAIT_INLINE u32 warp_max(u32 value) { return __reduce_max_sync(whole_warp, value); }
};

template <class Visit>
PLAIT_INLINE void with_dtype(DType dtype, Visit visit) {
  if (dtype == DType::float32) visit.template operator()<DType::float32>();
  if (dtype == DType::bfloat16) visit.template operator()<DType::bfloat16>();
  if (dtype == DType::float16) visit.template operator()<DType::float16>();
  if (dtype == DType::int16) visit.template operator()<DType::int16>();
  if (dtype == DType::int8) visit.template operator()<DType::int8>();
}

PLAIT_INLINE float read_element(DType dtype, const char* from) {
  float value = 0;
  with_dtype(dtype, [&]<DType known>() { value = load_float<known>(from); });
  return value;
}

PLAIT_INLINE void write_element(DType dtype, char* to, float value) {
  with_dtype(dtype, [&]<DType known>() { store_float<known>(to, value); });
}

/// Each lane of a warp moves the elements that are its own.
PLAIT_INLINE void read_row(DType dtype, const char* from, i64 stride, int count, float* to) {
  with_dtype(dtype, [&]<DType known>() {
    for (int first = lane_id(); first < count; first += 4 * warp_size) {
      u32 bits[4] = {};
#pragma unroll
      for (int i = 0, n = first; i < 4; ++i, n += warp_size) {
        if (n < count) bits[i] = load_bits<known>(from + n * stride);
      }
#pragma unroll
      for (int i = 0, n = first; i < 4; ++i, n += warp_size) {
        if (n < count) to[n] = widen<known>(bits[i]);
      }
    }
  });
}

PLAIT_INLINE void write_row(DType dtype, const float* from, int count, char* to, i64 stride) {
  with_dtype(dtype, [&]<DType known>() {
    for (int n = lane_id(); n < count; n += warp_size) store_float<known>(to + n * stride, from[n]);
  });
}

#else

struct Workers {
  static constexpr int lanes = 1, most_warps = 1;

  static int lane() { return 0; }
  static int warp() { return 0; }
  static int warps() { return 1; }
  static void sync_warp() {}
  static void sync_block() {}
  static u32 warp_max(u32 value) { return value; }
};

inline float read_element(DType dtype, const char* from) { return cpu::read(dtype, from); }
inline void write_element(DType dtype, char* to, float value) {
  cpu::narrow(dtype, &value, 1, to, 0);
}
inline void read_row(DType dtype, const char* from, i64 stride, int count, float* to) {
  cpu::widen(dtype, from, stride, count, to);
}
inline void write_row(DType dtype, const float* from, int count, char* to, i64 stride) {
  cpu::narrow(dtype, from, count, to, stride);
}

#endif

/// Calls `visit(i)` for this lane's share of its warp's `count` items.
template <class Visit>
PLAIT_INLINE void for_lane(int count, Visit visit) {
  for (int i = Workers::lane(); i < count; i += Workers::lanes) visit(i);
}

/// Likewise of its block's.
template <class Visit>
PLAIT_INLINE void for_thread(int count, Visit visit) {
  const int threads = Workers::warps() * Workers::lanes;
  for (int i = Workers::warp() * Workers::lanes + Workers::lane(); i < count; i += threads)
    visit(i);
}

}  // namespace plait::pool
