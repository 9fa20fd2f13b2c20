// Streams a block's tiles through shared memory with bulk copies, for sm_90 and later.
//
// Each warp has a ring of its own, which its first lane refills, so warps never wait for each
// other. Warp w takes the block's tiles w, w + warps, and so on.
#pragma once

#include "device/bulk_copy.cuh"
#include "ops/mamba/step.cuh"

namespace plait::ssu {

using step::Lines;
using step::Place;
using step::StateTile;

template <Config c>
struct PipelineMemory {
  alignas(128) char buffers[c.warps][c.stages][c.tile_rows() * c.row_bytes()];
  step::Staged<c, Rule<c>, step::DirectIo<c>> staged;
  Barrier filled[c.warps][c.stages];
};

/// Calls `store(tile, place, buffer, lines)` for each state to keep. `buffer` is the
/// shared memory that the tile came in, and is the callee's until it returns.
template <Config c, class Store>
PLAIT_INLINE void run_pipeline(const Params& p, Store store) {
  static_assert(c.alignment == 16 && c.dense && c.stages <= c.tiles);
  static_assert(sizeof(PipelineMemory<c>) <= c.shared_bytes());
  auto& memory = shared<PipelineMemory<c>>();
  auto& buffers = memory.buffers[warp_id()];
  auto& filled = memory.filled[warp_id()];
  const step::Block<c> block;
  char* slot = nullptr;
  bool from_zero = false;

  const auto first_row = [](int turn) { return (turn * c.warps + warp_id()) * c.tile_rows(); };
  const auto fill = [&](int turn) {
    const Place place = block.place(first_row(turn));
    if (place.rows <= 0 || from_zero) return;
    const int bytes = place.rows * c.row_bytes();
    const char* from = step::lines_at<c>(slot, p.state.stride + 1, place).first;
    filled[turn % c.stages].arrive_expect_tx(bytes);
    bulk_load(buffers[turn % c.stages], from, bytes, filled[turn % c.stages]);
  };

  const auto set_addresses = [&] {
    if (lane_id() != 0) return;
    for (Barrier& barrier : filled) barrier.init(1);
    fence_proxy_async();
  };
  const auto request = [&](i64 index) {
    slot = p.state.at(index);
    from_zero = step::starts_from_zero(c, index);
    if (lane_id() != 0) return;
#pragma unroll
    for (int turn = 0; turn < c.stages; ++turn) fill(turn);
  };

  step::run_block<c>(
      p, block, memory.staged, set_addresses, request, [&](const step::Tokens& tokens) {
#pragma unroll 1
        for (int turn = 0; turn < c.tiles; ++turn) {
          const Place place = block.place(first_row(turn));
          if (place.rows <= 0) break;
          char* buffer = buffers[turn % c.stages];
          StateTile<c> tile;
          if (from_zero) {
            tile = {};
          } else {
            filled[turn % c.stages].wait(turn / c.stages);
            tile.load_shared(buffer, place);
          }
          step::walk_tokens<c>(p, block, memory.staged, tokens, first_row(turn), tile,
                               [&](const StateTile<c>& result, const Lines& to) {
                                 store(result, place, buffer, to);
                               });
          if (turn + c.stages < c.tiles) {
            fence_proxy_async();
            __syncwarp();
            if (lane_id() == 0) fill(turn + c.stages);
          }
        }
      });
}

}  // namespace plait::ssu
