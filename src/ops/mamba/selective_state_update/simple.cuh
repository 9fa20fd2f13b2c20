// s = s * exp(A * dt) + dt * x * B;  y = s . C + D * x
//
// Bound by memory: one load per state element, and one store for each state that is kept.
// A warp owns one tile, which it loads straight into registers, all at once, and stores from there.
// Nothing is pipelined: many small resident blocks hide the latency, and a small batch still fills
// the GPU because a head is spread over several of them.
#pragma once

#include "ops/mamba/selective_state_update/block.cuh"
#include "ops/mamba/selective_state_update/tile.cuh"

namespace plait::ssu {

template <Config c>
PLAIT_INLINE void simple(const Params& p) {
  static_assert(c.tiles == 1 && sizeof(Operands<c>) <= c.shared_bytes());
  auto& operands = shared<Operands<c>>();
  const Block<c> block;
  const int first_row = warp_id() * c.tile_rows();
  const Place place = block.place(first_row);
  Tile<c> tile;

  const Rows in_slot_0 = rows_at<c>(p.state.data, p.state.stride + 1, place);
  const char* share = in_slot_0.first + Tile<c>::share(in_slot_0.stride);

  const auto aim = [&] { share = here(share); };
  const auto request = [&](i64 slot) { tile.load(share + slot, in_slot_0.stride, place); };
  const auto store = [&](const Tile<c>& result, const Rows& to) { result.store(to, place); };
  run_block(p, block, operands, aim, request, [&](const Tokens& tokens) {
    walk_tokens(p, block, operands, tokens, first_row, tile, store);
  });
}

}  // namespace plait::ssu
