// start(0) = the initial state;  start(i) = start(i - 1) * P(i) + Z(i), over a cut sequence's
// summaries (chunked.cuh). Each start takes its Z's place in the workspace.
//
// Bound by latency, link after link. A block owns 16 rows of one head's state, and a warp 16
// columns of those. Each factor is split into two bf16 parts, which keeps 16 bits of it.
#pragma once

#include "device/memory.cuh"
#include "device/warp_mma.cuh"
#include "ops/delta/gated_delta_rule_prefill/params.h"
#include "ops/prefill/segment.cuh"

namespace plait::delta_prefill {

struct Parts {
  u32 high, low;

  static PLAIT_INLINE Parts of(float first, float second) {
    constexpr DType dtype = DType::bfloat16;
    const u32 high = narrow<dtype>(first, second);
    return {high, narrow<dtype>(first - widen<dtype>(high, 0), second - widen<dtype>(high, 1))};
  }
};

template <Config c>
class Chain {
 public:
  PLAIT_INLINE Chain(const Params& p, const prefill::Segment& segment) : p_(p), segment_(segment) {}

  PLAIT_INLINE void run() {
    load_initial();
    wait_for_previous_kernel();
#pragma unroll
    for (int step = 0; step < depth; ++step) fetch(1, step);
#pragma unroll 1
    for (int link = 0;; ++link) {
      for_rows([&](int half) {
        store_chunk<16>(summary(link, half), narrow<DType::float32>(state_[half]));
      });
      if (link + 1 == segment_.count) return;
      advance(link + 1);
    }
  }

 private:
  static constexpr int width = c.panels() * tile, steps = width / 16;
  static constexpr int depth = steps % 8 == 0 ? 8 : 4;  // Steps of P in flight.
  static constexpr int head_blocks = c.head_units() * tile / chain_rows;

  struct Memory {
    alignas(16) u32 parts[2][2][chain_rows][width / 2 + 4];  ///< [link % 2][high or low], padded
  };
  static_assert(sizeof(Memory) <= c.shared_bytes());

  template <class Visit>
  static PLAIT_INLINE void for_rows(Visit visit) {
    visit(0);
    visit(1);
  }

  // The lane has four neighbouring columns of two rows.
  static PLAIT_INLINE int row(int half) { return lane_id() / 4 + 8 * half; }
  static PLAIT_INLINE int column() { return warp_id() * 16 + lane_id() % 4 * 4; }

  PLAIT_INLINE char* head_at(int link) const {
    return p_.summaries.at(segment_.first_station + link, head_ * c.covered_units());
  }

  PLAIT_INLINE char* summary(int link, int half) const {
    return head_at(link) + i64{first_row_ + row(half)} * c.summary_row_bytes() + 4L * column();
  }

  PLAIT_INLINE void load_initial() {
    const i64* stride = p_.initial.view.stride;
    for_rows([&](int half) {
      const int channel = first_row_ + row(half);
      if (segment_.sequence.initial == nullptr || channel >= c.head_dim || column() >= c.dstate)
        return;
      const char* first = segment_.sequence.initial + head_ * stride[1] + channel * stride[2];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        state_[half][i] = load_float<c.initial>(first + (column() + i) * stride[3]);
    });
  }

  // Even columns are one product and odd ones another, so that a lane loads pairs.
  PLAIT_INLINE void fetch(int link, int step) {
    if (link >= segment_.count) return;
    const int first = c.head_units() * tile + 16 * step + lane_id() % 4 * 2;
    const char* from = head_at(link) + i64{first} * c.summary_row_bytes() +
                       4L * (warp_id() * 16 + lane_id() / 4 * 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      load_pair<DType::float32, true>(from + (i % 2 + i / 2 * 8L) * c.summary_row_bytes(),
                                      ahead_[step % depth][i]);
    }
  }

  PLAIT_INLINE void advance(int link) {
    auto& parts = shared<Memory>().parts[link % 2];
    Chunk added[2];
    for_rows([&](int half) {
      added[half] = load_chunk<16>(summary(link, half));
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const Parts pair = Parts::of(state_[half][i], state_[half][i + 1]);
        parts[0][row(half)][(column() + i) / 2] = pair.high;
        parts[1][row(half)][(column() + i) / 2] = pair.low;
      }
    });
    __syncthreads();

    float sums[2][2][2] = {};  // [even or odd][half]
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      u32 high[4];
      u32 low[4];
      load_block<false>(high,
                        shared_address(&parts[0][lane_id() % 16][8 * step + lane_id() / 16 * 4]));
      load_block<false>(low,
                        shared_address(&parts[1][lane_id() % 16][8 * step + lane_id() / 16 * 4]));
      const auto& P = ahead_[step % depth];
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const Parts top = Parts::of(P[0][odd], P[1][odd]);
        const Parts bottom = Parts::of(P[2][odd], P[3][odd]);
        multiply_add<DType::bfloat16>(sums[odd][0], sums[odd][1], low, top.high, bottom.high);
        multiply_add<DType::bfloat16>(sums[odd][0], sums[odd][1], high, top.low, bottom.low);
        multiply_add<DType::bfloat16>(sums[odd][0], sums[odd][1], high, top.high, bottom.high);
      }
      fetch(link + (step + depth) / steps, (step + depth) % steps);
    }
    for_rows([&](int half) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        state_[half][i] = sums[i % 2][half][i / 2] + float_of(added[half].word[i]);
    });
  }

  const Params& p_;
  const prefill::Segment& segment_;
  int head_ = static_cast<int>(grid_across() / head_blocks);
  int first_row_ = static_cast<int>(grid_across() % head_blocks) * chain_rows;
  float state_[2][4] = {};
  float ahead_[depth][4][2];
};

template <Config c>
PLAIT_INLINE void chain(const Params& p) {
  release_next_kernel();
  const prefill::Segment segment = prefill::segment_of<false>(p, grid_item());
  if (grid_item() < p.stations && segment.sequence.live && segment.ordinal == 0)
    return Chain<c>(p, segment).run();
  // If every block left at once, the launch after this one could overtake the one before.
  if (grid_item() == 0) wait_for_previous_kernel();
}

}  // namespace plait::delta_prefill
