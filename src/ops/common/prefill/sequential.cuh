// The frame of the sequential kernels: a team of 8 lanes carries one row of a state in fp32.
#pragma once

#include "device/grid.cuh"
#include "device/memory.cuh"
#include "ops/common/prefill/protocol.h"
#include "ops/common/prefill/tiles.h"

namespace plait::prefill {

template <auto c>
struct SequentialRow {
  static constexpr int lanes = c.threads() / sequential_tile;
  static constexpr int share = round_up(c.dstate, 4 * lanes) / lanes;
  static constexpr int head_blocks = ceil_div(c.head_dim, sequential_tile);

  /// Along dstate, padded.
  struct alignas(16) Vector {
    float value[share * lanes];
  };

  int in_block = thread_id() / lanes, lane = thread_id() % lanes;
  int head = static_cast<int>(grid_across() / head_blocks), group = head / c.heads_per_group;
  int channel = static_cast<int>(grid_across() % head_blocks) * sequential_tile + in_block;
  bool live = channel < c.head_dim;
  float state[share] = {};

  /// Calls `visit(i, n)` for this lane's element i, which is column n. They come in fours.
  template <class Visit>
  PLAIT_INLINE void for_columns(Visit visit) const {
#pragma unroll
    for (int i = 0; i < share; ++i) visit(i, (i / 4 * lanes + lane) * 4 + i % 4);
  }

  PLAIT_INLINE void write(const TiledParams& p, i64 token, float y) const {
    if (live && lane == 0) store_float<c.input>(p.out.at(token, head, channel), y);
  }

  /// Calls `run_chunk(packed position, length)` for each chunk of the block's sequence, and sees to
  /// the states and the dead rows.
  template <class RunChunk>
  PLAIT_INLINE void run(const TiledParams& p, RunChunk run_chunk) {
    for_dead_rows(p, grid_item(), [&](i64 token) { write(p, token, 0); });
    if (grid_item() >= p.packing.sequences) return;
    const Sequence sequence = sequence_of(p, grid_item());
    if (!sequence.live) return;

    const auto for_stored = [&](char* slot, const Pool& pool, auto visit) {
      const i64* stride = pool.view.stride;
      char* first = slot + head * stride[1] + channel * stride[2];
      for_columns([&](int i, int n) {
        if (live && n < c.dstate) visit(state[i], first + n * stride[3]);
      });
    };
    if (c.initial != DType::none && sequence.initial != nullptr) {
      for_stored(sequence.initial, p.initial,
                 [](float& value, char* from) { value = load_float<c.initial>(from); });
    }
    walk(p, sequence, 0, sequence.length, sequential_tile, run_chunk,
         [&](char* slot, const Pool& pool) {
           for_stored(slot, pool, [](float value, char* to) { store_float<c.kept>(to, value); });
         });
  }
};

}  // namespace plait::prefill
