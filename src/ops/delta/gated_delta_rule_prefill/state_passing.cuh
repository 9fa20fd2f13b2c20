// end(i) = end(i - 1) * P(i) + Z(i), over a cut sequence's summaries (chunked.cuh), from the end of
// its first segment. Each end takes its Z's place in the workspace.
//
// Bound by latency, segment after segment. A block owns 16 rows of one head's state, and a warp 16
// columns of those. Each factor is split into two bf16 parts, which keeps 16 bits of it.
#pragma once

#include "device/memory.cuh"
#include "device/parts.cuh"
#include "ops/common/prefill/segment.cuh"
#include "ops/delta/gated_delta_rule_prefill/params.h"

namespace plait::delta_prefill {

template <Config c>
class StatePassing {
 public:
  PLAIT_INLINE StatePassing(const Params& p, const prefill::Segment& segment)
      : p_(p), segment_(segment) {}

  PLAIT_INLINE void run() {
    wait_for_previous_kernel();
    char* summary = p_.summaries.at(segment_.first_segment_slot, head_ * c.covered_units());
    const i64 stride = p_.summaries.stride[0];
    for_own(summary, [&](int i, char* from) { load_pair<DType::float32, true>(from, state_[i]); });
#pragma unroll
    for (int step = 0; step < depth; ++step) fetch(summary + stride, step);
#pragma unroll 1
    for (int ordinal = 1; ordinal + 1 < segment_.count; ++ordinal) {
      summary += stride;
      advance(ordinal, summary, ordinal + 2 < segment_.count ? stride : 0);
      for_own(summary, [&](int i, char* to) { store_pair<DType::float32, true>(to, state_[i]); });
    }
  }

 private:
  using Split = Parts<DType::bfloat16, 2>;

  static constexpr int width = c.panels() * tile_size, steps = width / 16;
  static constexpr int depth = steps % 8 == 0 ? 8 : 4;  // Steps of P in flight.
  static constexpr int head_blocks = c.head_units() * tile_size / passing_rows;

  struct Memory {
    alignas(16) u32 parts[2][2][passing_rows][width / 2 + 4];  ///< [ordinal % 2][part], padded
  };
  static_assert(sizeof(Memory) <= c.shared_bytes());

  // Of the lane's pair `i` of the warp's 16 x 16.
  static PLAIT_INLINE int row(int i) { return lane_id() / 4 + i % 2 * 8; }
  static PLAIT_INLINE int column(int i) { return warp_id() * 16 + lane_id() % 4 * 2 + i / 2 * 8; }

  template <class Visit>
  PLAIT_INLINE void for_own(char* summary, Visit visit) const {
    char* first = summary + i64{first_row_ + row(0)} * c.summary_row_bytes() + 4L * column(0);
#pragma unroll
    for (int i = 0; i < 4; ++i) visit(i, first + i % 2 * 8L * c.summary_row_bytes() + i / 2 * 32L);
  }

  PLAIT_INLINE void fetch(const char* summary, int step) {
    const char* from = summary + (2L * warp_id() * warp_size + lane_id()) * 16 +
                       i64{c.head_units() * tile_size + 16 * step} * c.summary_row_bytes();
    ahead_[step % depth][0] = load_chunk<16, true>(from);
    ahead_[step % depth][1] = load_chunk<16, true>(from + warp_size * 16L);
  }

  // `to_next` leads to the summary after this one.
  PLAIT_INLINE void advance(int ordinal, char* summary, i64 to_next) {
    auto& parts = shared<Memory>().parts[ordinal & 1];
    float added[4][2];
    for_own(summary, [&](int i, const char* from) {
      load_pair<DType::float32, true>(from, added[i]);
      const Split pair = Split::of(state_[i][0], state_[i][1]);
      parts[0][row(i)][column(i) / 2] = pair.part[0];
      parts[1][row(i)][column(i) / 2] = pair.part[1];
    });
    __syncthreads();

    // Steps go round two sums, or each product would wait for the one before.
    float sums[2][4][2] = {};
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      Split left[4];
      ldmatrix<false>(left, [&](int part) {
        return shared_address(&parts[part][lane_id() % 16][8 * step + lane_id() / 16 * 4]);
      });
      const auto right = [&](int i) {
        return Split{{ahead_[step % depth][0].word[i], ahead_[step % depth][1].word[i]}};
      };
      auto& sum = sums[step % 2];
      multiply_add(sum[0], sum[1], left, right(0), right(1));
      multiply_add(sum[2], sum[3], left, right(2), right(3));
      fetch(summary + (step + depth < steps ? 0 : to_next), (step + depth) % steps);
      issue_loads_now();
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      state_[i / 2][i % 2] = sums[0][i / 2][i % 2] + sums[1][i / 2][i % 2] + added[i / 2][i % 2];
  }

  const Params& p_;
  const prefill::Segment& segment_;
  int head_ = static_cast<int>(grid_across() / head_blocks);
  int first_row_ = static_cast<int>(grid_across() % head_blocks) * passing_rows;
  float state_[4][2];
  Chunk ahead_[depth][2];
};

template <Config c>
PLAIT_INLINE void state_passing(const Params& p) {
  release_next_kernel();
  const auto segment = prefill::segment_of(p, prefill::find_first_segment_slot(p, grid_item()));
  if (segment.sequence.live && segment.ordinal == 0 && segment.count > 2)
    return StatePassing<c>(p, segment).run();
  // If every block left at once, the launch after this one could overtake the one before.
  if (grid_item() == 0) wait_for_previous_kernel();
}

}  // namespace plait::delta_prefill
