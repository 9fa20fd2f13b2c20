// A tile's walk through a sequence's tokens, and the kernel that loads it straight into registers.
//
// A family's `Rule` has its `Shared` gates, the `Gates` that stage them, and a `State` that keeps a
// tile in fp32 from token to token. For deferred writes it has `rhs_count`, `value_of` and
// `output`.
#pragma once

#include "ops/common/step/deferred.cuh"

namespace plait::step {

/// Runs a sequence's tokens over the tile that starts at the block's row `first_row`. Emits the
/// outputs, and calls `store(tile, lines)` for each state to keep.
template <auto c, class P, class Rule, class Io, class Store>
PLAIT_INLINE void walk_tokens(const P& p, const Block<c>& block, const Staged<c, Rule, Io>& staged,
                              const Tokens& tokens, int first_row, const StateTile<c>& source,
                              Store store) {
  const Place place = block.place(first_row);
  const auto keep = [&](const StateTile<c>& tile, char* base, const i64* strides, char* scales,
                        const i64* scale_strides) {
    if (base == nullptr) return;
    store(tile, lines_at<c>(base, strides, place));
    tile.store_scales(scales, scale_strides, place);
  };
  const auto keep_in_slot = [&](const StateTile<c>& tile, const Route& route) {
    keep(tile, route.slot, p.state.stride + 1, route.slot_scales, p.scales.stride + 1);
  };
  if (c.redirected && tokens.count == 0) keep_in_slot(source, staged.routes[0]);
  const u64 seed = seed_of<c>(p);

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
    StateTile<c> rounded = state.advance(source, staged, token, sums);
    if (!c.rounds_plainly() && (route.slot != nullptr || route.snapshot != nullptr)) {
#pragma unroll
      for (int r = 0; r < c.rows; ++r) encode_row<c>(state.row(r), place, r, seed, rounded);
    }
    keep_in_slot(rounded, route);
    if (c.snapshots)
      keep(rounded, route.snapshot, p.snapshots.stride + 2, route.snapshot_scales,
           p.snapshot_scales.stride + 2);

    team_sums<c.lanes, StateTile<c>::apart>(sums, [&](int r, float sum) {
      const int row = StateTile<c>::row(r);
      if (place.rows != c.tile_rows() && row >= place.rows) return;
      Io::emit(staged, token, first_row + row, state.readout(staged, token, first_row + row, sum));
    });
  }
}

/// Bound by memory: one load per state element, and one store for each state that is kept. A warp
/// owns one tile, which it loads all at once and stores from its registers. Nothing is pipelined:
/// many small resident blocks hide the latency, and a small batch still fills the GPU because a
/// head is spread over several of them.
template <auto c, int shared_bytes, class Rule, class Io, class P>
PLAIT_INLINE void run_in_place(const P& p) {
  static_assert(c.tiles == 1 && sizeof(Staged<c, Rule, Io>) <= shared_bytes);
  auto& staged = shared<Staged<c, Rule, Io>>();
  const Block<c> block;
  const int first_row = warp_id() * c.tile_rows();
  const Place place = block.place(first_row);
  StateTile<c> tile;
  TileSource<c> source(p, block);

  const auto set_addresses = [&] { source.set_addresses(); };
  const auto request = [&](i64 slot) {
    if (starts_from_zero(c, slot)) {
      tile = {};
    } else {
      source.request(p, slot, tile);
    }
  };
  const auto store = [&](const StateTile<c>& result, const Lines& to) { result.store(to, place); };
  run_block<c>(p, block, staged, set_addresses, request, [&](const Tokens& tokens) {
    tile.arrange();
    walk_tokens<c>(p, block, staged, tokens, first_row, tile, store);
  });
}

template <auto c, int shared_bytes, class Rule, class Io, class P>
PLAIT_INLINE void run_directly(const P& p) {
  if constexpr (c.log > 0) {
    run_deferred<c, shared_bytes, Rule, Io>(p);
  } else {
    run_in_place<c, shared_bytes, Rule, Io>(p);
  }
}

}  // namespace plait::step
