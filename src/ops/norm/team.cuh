// A team of lanes that normalises one group, and takes its 16-byte chunks in turn.
#pragma once

#include "device/memory.cuh"
#include "device/reduce.cuh"
#include "ops/norm/config.h"

namespace plait::norm {

/// One lane's share. A team that is not `live` touches no global memory.
template <Config c>
class Team {
 public:
  explicit PLAIT_INLINE Team(bool live) : live_(live) {}

  PLAIT_INLINE void fetch_x(const char* x) {
    for_chunks([&](int i, i64 first, int elements) {
      x_[i] = load_chunk<alignment, true>(x + first * size, elements * size);
    });
  }

  PLAIT_INLINE void fetch_factors(const char* z, const char* weight) {
    for_chunks([&](int i, i64 first, int elements) {
      z_[i] = load_chunk<alignment, true>(z + first * size, c.gated ? elements * size : 0);
#pragma unroll
      for (int j = 0; j < c.chunk() / per_chunk; ++j) {
        weights_[i][j] = load_chunk<(c.aligned ? 16 : weight_size)>(
            weight + (first + i64{j} * per_chunk) * weight_size,
            c.weight == DType::none ? 0 : (elements - j * per_chunk) * weight_size);
      }
    });
  }

  /// An element as it enters the mean, and as it is to be scaled.
  struct alignas(8) Term {
    float value, weighted;

    static PLAIT_INLINE Term of(float x, float gate, float weight) {
      const auto [value, factor] = c.rule().split(x, gate);
      return {value, value * factor * (c.weight == DType::none ? 1 : weight)};
    }
  };

  /// Takes the group that was fetched.
  PLAIT_INLINE void take() {
    for_chunks([&](int i, i64 /*first*/, int /*elements*/) {
      float x[c.chunk()];
      float z[c.chunk()];
      widen<c.input>(x_[i], x);
      widen<c.input>(z_[i], z);
#pragma unroll
      for (int j = 0; j < c.chunk(); ++j) {
        const u32 word = weights_[i][j / per_chunk].word[j % per_chunk * weight_size / 4];
        take(i, j, Term::of(x[j], c.rule().gate(z[j]), widen<c.weight>(word, j % 2)));
      }
    });
  }

  /// Takes a group from shared memory.
  PLAIT_INLINE void take(const Term* terms) {
    for_chunks([&](int i, i64 first, int elements) {
#pragma unroll
      for (int j = 0; j < c.chunk(); ++j) {
        const bool exists = (c.size % c.chunk() == 0 ? 0 : j) < elements;
        take(i, j, exists ? terms[first + j] : Term{});
      }
    });
  }

  /// If a team is more than a warp, the whole block must call this. `sums` is shared memory, with a
  /// float for each of its warps.
  PLAIT_INLINE void finish(char* out, float eps, float* sums) {
    const float scale = c.normed ? inverse_rms(total_squares(sums), c.size, eps) : 1;
    for_chunks([&](int i, i64 first, int elements) {
#pragma unroll
      for (float& value : y_[i]) value *= scale;
      store_chunk<alignment, true>(out + first * size, narrow<c.input>(y_[i]), elements * size);
    });
  }

 private:
  static constexpr int count = c.chunks_per_lane();
  static constexpr int size = size_of(c.input);
  static constexpr int alignment = c.aligned ? 16 : size;
  // A chunk of 16-bit inputs has two of fp32 weights.
  static constexpr int weight_size = greater(size_of(c.weight), size);
  static constexpr int per_chunk = 16 / weight_size;

  // Calls `visit(i, first, elements)`, where `elements` is how many are left from `first` on.
  template <class Visit>
  PLAIT_INLINE void for_chunks(Visit visit) const {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int first = (i * c.lanes + static_cast<int>(threadIdx.x % c.lanes)) * c.chunk();
      visit(i, first, live_ ? c.size - first : 0);
    }
  }

  PLAIT_INLINE void take(int i, int j, Term term) {
    squares_ = fmaf(term.value, term.value, squares_);
    y_[i][j] = term.weighted;
  }

  PLAIT_INLINE float total_squares(float* sums) const {
    if constexpr (c.lanes <= warp_size) {
      return team_sum<c.lanes>(squares_);
    } else {
      constexpr int warps = c.lanes / warp_size;
      const float mine = team_sum<warp_size>(squares_);
      if (lane_id() == 0) sums[warp_id()] = mine;
      __syncthreads();
      float total = 0;
#pragma unroll
      for (int i = 0; i < warps; ++i) total += live_ ? sums[warp_id() / warps * warps + i] : 0;
      return total;
    }
  }

  bool live_;
  Chunk x_[count], z_[count], weights_[count][c.chunk() / per_chunk];
  float y_[count][c.chunk()];
  float squares_ = 0;
};

}  // namespace plait::norm
