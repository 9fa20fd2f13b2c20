// A tile's walk through a sequence's tokens, and the kernel that loads it straight into registers.
//
// A family's `Rule` has its `Shared` gates, the `Gates` that stage them, and a `State` that keeps a
// tile in fp32 from token to token.
#pragma once

#include "device/reduce.cuh"
#include "ops/step/block.cuh"
#include "ops/step/tile.cuh"

namespace plait::step {

/// Runs a sequence's tokens over the tile that starts at the block's row `first_row`. Emits the
/// outputs, and calls `store(tile, lines)` for each state to keep.
template <auto c, class P, class Rule, class Ends, class Store>
PLAIT_INLINE void walk_tokens(const P& p, const Block<c>& block,
                              const Staged<c, Rule, Ends>& staged, const Tokens& tokens,
                              int first_row, const Tile<c>& source, Store store) {
  const Place place = block.place(first_row);
  const auto keep = [&](const Tile<c>& tile, char* base, const i64* strides) {
    if (base != nullptr) store(tile, lines_at<c>(base, strides, place));
  };
  if (c.redirected && tokens.count == 0) keep(source, staged.routes[0].slot, p.state.stride + 1);

  typename Rule::State state(p, block, first_row);
  if (c.tokens > 1) state.restart(source);
#pragma unroll 1
  for (int token = 0; token < lesser(tokens.count, c.tokens); ++token) {
    const Route& route = staged.routes[token];
    if (c.tree && route.parent != token - 1) {
      // Replaying the ancestors is cheaper than reading a snapshot back, and does not round.
      state.restart(source);
      for (u32 left = ancestors_of(staged.routes, token); left != 0; left &= left - 1) {
        float unused[c.rows] = {};
        state.advance(source, staged, __ffs(static_cast<int>(left)) - 1, unused);
      }
    }
    float sums[c.rows] = {};
    const Tile<c> rounded = state.advance(source, staged, token, sums);
    keep(rounded, route.slot, p.state.stride + 1);
    if (c.snapshots) keep(rounded, route.snapshot, p.snapshots.stride + 2);

    team_sums<c.lanes, Tile<c>::apart>(sums, [&](int r, float sum) {
      const int row = Tile<c>::row(r);
      if (place.rows != c.tile_rows() && row >= place.rows) return;
      Ends::emit(staged, token, first_row + row,
                 state.readout(staged, token, first_row + row, sum));
    });
  }
}

/// Bound by memory: one load per state element, and one store for each state that is kept. A warp
/// owns one tile, which it loads all at once and stores from its registers. Nothing is pipelined:
/// many small resident blocks hide the latency, and a small batch still fills the GPU because a
/// head is spread over several of them.
template <auto c, int shared_bytes, class Rule, class Ends, class P>
PLAIT_INLINE void run_directly(const P& p) {
  static_assert(c.tiles == 1 && sizeof(Staged<c, Rule, Ends>) <= shared_bytes);
  auto& staged = shared<Staged<c, Rule, Ends>>();
  const Block<c> block;
  const int first_row = warp_id() * c.tile_rows();
  const Place place = block.place(first_row);
  Tile<c> tile;

  const Lines in_slot_0 = lines_at<c>(p.state.data, p.state.stride + 1, place);
  const char* share = in_slot_0.first + Tile<c>::share(in_slot_0.stride);

  const auto aim = [&] { share = here(share); };
  const auto request = [&](i64 slot) { tile.load(share + slot, in_slot_0.stride, place); };
  const auto store = [&](const Tile<c>& result, const Lines& to) { result.store(to, place); };
  run_block<c>(p, block, staged, aim, request, [&](const Tokens& tokens) {
    tile.arrange();
    walk_tokens<c>(p, block, staged, tokens, first_row, tile, store);
  });
}

}  // namespace plait::step
