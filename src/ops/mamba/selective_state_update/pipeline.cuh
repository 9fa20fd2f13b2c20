// Streams a block's tiles through shared memory with bulk copies, for sm_90 and later.
//
// Each warp has a ring of its own, which its first lane refills, so warps never wait for each
// other. Warp w takes the block's tiles w, w + warps, and so on.
#pragma once

#include "device/bulk_copy.cuh"
#include "ops/mamba/selective_state_update/block.cuh"
#include "ops/mamba/selective_state_update/tile.cuh"

namespace plait::ssu {

template <Config c>
struct PipelineMemory {
  alignas(128) char buffers[c.warps][c.stages][c.tile_rows() * c.row_bytes()];
  Operands<c> operands;
  Barrier filled[c.warps][c.stages];
};

/// Calls `store(tile, place, buffer, rows)` for each state to keep. `buffer` is the
/// shared memory that the tile came in, and is the callee's until it returns.
template <Config c, class Store>
PLAIT_INLINE void run_pipeline(const Params& p, Store store) {
  static_assert(c.alignment == 16 && c.dense && c.stages <= c.tiles);
  static_assert(sizeof(PipelineMemory<c>) <= c.shared_bytes());
  auto& memory = shared<PipelineMemory<c>>();
  auto& buffers = memory.buffers[warp_id()];
  auto& filled = memory.filled[warp_id()];
  const Block<c> block;
  char* slot = nullptr;

  const auto first_row = [](int turn) { return (turn * c.warps + warp_id()) * c.tile_rows(); };
  const auto fill = [&](int turn) {
    const Place place = block.place(first_row(turn));
    if (place.rows <= 0) return;
    const int bytes = place.rows * c.row_bytes();
    const char* from = rows_at<c>(slot, p.state.stride + 1, place).first;
    filled[turn % c.stages].arrive_expecting(bytes);
    bulk_load(buffers[turn % c.stages], from, bytes, filled[turn % c.stages]);
  };

  const auto aim = [&] {
    if (lane_id() != 0) return;
    for (Barrier& barrier : filled) barrier.init(1);
    fence_for_copy_engine();
  };
  const auto request = [&](i64 offset) {
    slot = p.state.data + offset;
    if (lane_id() != 0) return;
#pragma unroll
    for (int turn = 0; turn < c.stages; ++turn) fill(turn);
  };

  run_block(p, block, memory.operands, aim, request, [&](const Tokens& tokens) {
#pragma unroll 1
    for (int turn = 0; turn < c.tiles; ++turn) {
      const Place place = block.place(first_row(turn));
      if (place.rows <= 0) break;
      char* buffer = buffers[turn % c.stages];
      filled[turn % c.stages].wait(turn / c.stages);
      Tile<c> tile;
      tile.load_shared(buffer, place);
      walk_tokens(p, block, memory.operands, tokens, first_row(turn), tile,
                  [&](const Tile<c>& result, const Rows& to) { store(result, place, buffer, to); });
      if (turn + c.stages < c.tiles) {
        fence_for_copy_engine();
        __syncwarp();
        if (lane_id() == 0) fill(turn + c.stages);
      }
    }
  });
}

}  // namespace plait::ssu
