// The warps that fill the ring. They take turns at the slices, and run ahead across tiles.
#pragma once

#include "device/async_copy.cuh"
#include "device/bulk_copy.cuh"
#include "ops/attention/paged_attention/ring.cuh"

namespace plait::attention {

template <Config c>
class Feeder {
 public:
  PLAIT_INLINE Feeder(const Params& p, Shared<c>& shared, int warp)
      : p_(p), shared_(shared), warp_(warp) {}

  PLAIT_INLINE void feed(const Piece& piece) {
    const u32 skipped = (warp_ / c.crew() - fed_) % c.crews();
    Turn<c.stages> turn(fed_ + skipped);
    int slice = piece.slices.first + static_cast<int>(skipped);
    Indices::Raw entry = read_entry(piece, slice);
    if (fed_ > 0) prefetch_queries(piece.label.tile);
    fed_ += piece.slices.end - piece.slices.first;
#pragma unroll 1
    for (; slice < piece.slices.end; slice += c.crews(), turn.advance(c.crews())) {
      const Indices::Raw next = read_entry(piece, slice + c.crews());
      issue_loads_now();
      if (turn.round > 0) shared_.stored.emptied[turn.stage].wait(turn.round - 1);
      throttle(turn);
      fill<true, !c.staggered()>(piece, slice, entry, turn.stage);
      if constexpr (c.staggered()) {
        if (turn.round > 0) shared_.values.emptied[turn.stage].wait(turn.round - 1);
        fill<false, true>(piece, slice, entry, turn.stage);
      }
      entry = next;
    }
  }

 private:
  // More bytes on their way than keep memory busy only make queues, in which every other load
  // waits.
  PLAIT_INLINE void throttle(const Turn<c.stages>& turn) const {
    if constexpr (c.in_flight < c.stages) {
      static_assert(c.in_flight % c.crews() == 0);
      const bool wraps = turn.stage < c.in_flight;
      if (wraps && turn.round == 0) return;
      shared_.stored.filled[turn.stage - c.in_flight + (wraps ? c.stages : 0)].wait(
          turn.round - (wraps ? 1 : 0));
    }
  }

  // Each lane looks one key of the slice up.
  static PLAIT_INLINE int key_of(int slice) { return slice * c.slice + thread_id() % c.slice; }

  // The entry of a key that no row sees may hold anything, or lie past the table, so is not read.
  PLAIT_INLINE Indices::Raw read_entry(const Piece& piece, int slice) const {
    if (slice >= piece.slices.end || !piece.sight.any.cover(key_of(slice), 1)) return {~0U, -1};
    return p_.batch.page_table.read(piece.sequence.index,
                                    p_.cache.page_size.quotient(key_of(slice)));
  }

  PLAIT_INLINE void prefetch_queries(const Tile& tile) const {
#pragma unroll 1
    for (int i = thread_id() - 32 * c.warps; i < tile.rows * c.heads; i += 32 * c.feeders) {
      const auto [sequence, token, head] = place_of(c, tile, i % c.heads, i / c.heads);
      for (int offset = 0; offset < c.head_dim * size_of(c.query); offset += 128) {
        prefetch_line(p_.q.at(sequence, token, head) + offset);
      }
    }
  }

  template <bool with_keys, bool with_values>
  PLAIT_INLINE void fill(const Piece& piece, int slice, Indices::Raw entry, u32 stage) const {
    const int page = live_page(p_.cache, p_.batch.page_table.value(entry));
    const int token = p_.cache.page_size.remainder(key_of(slice));
    const int head = piece.label.tile.first_head;
    const u32 keys = shared_address(shared_.stages[stage]);
    const u32 values = keys + c.stage_bytes() / 2;
    Barrier& filled = with_keys ? shared_.stored.filled[stage] : shared_.values.filled[stage];

    if constexpr (c.bulk) {
      // A slice at either end goes the other way, which puts zeros in place of stale keys.
      if (piece.sight.any.cover(slice * c.slice, c.slice)) {
        if (lane_id() % granule != 0 || lane_id() >= c.slice) return filled.arrive();
        const u32 offset = thread_id() % c.slice / granule * c.granule_stride();
        // Only a sequence of several tiles reads its keys again.
        const bool streaming = piece.sequence.tokens * c.group <= c.tile_rows();
        filled.arrive_expecting((with_keys && with_values ? 2 : 1) * c.granule_bytes());
#pragma unroll
        for (int line = 0; line < c.lines(); line += c.box_lines()) {
          const PageBoxPlace place{page, token, head / c.line_heads(), line};
          const u32 at = offset + line * c.line_stride();
          if (with_keys) page_box_load(keys + at, p_.k_map, place, streaming, filled);
          if (with_values) page_box_load(values + at, p_.v_map, place, streaming, filled);
        }
        return;
      }
    }
    if (with_keys) copy(keys, p_.cache.k, page, token, head);
    if (with_values) copy(values, p_.cache.v, page, token, head);
    if constexpr (c.warpgroups && c.wideners() == 0 && !copies_are_asynchronous<c.alignment>)
      fence_for_copy_engine();
    copies_are_asynchronous<c.alignment> ? filled.arrive_after_copies() : filled.arrive();
  }

  // Neighbouring lanes copy one line of a key.
  static PLAIT_INLINE void copy(u32 to, const View<4>& from, int page, int token, int first_head) {
    constexpr int lanes = c.line_bytes() / 16;
    constexpr bool hot = !c.bulk && c.alignment == 16;
    const i64 my_row =
        page == no_page ? 0 : reinterpret_cast<i64>(from.at(page, token, first_head));
#pragma unroll(hot ? 8 : 1)
    for (int first_key = 0; first_key < c.slice / c.crew(); first_key += warp_size / lanes) {
      const int key = first_key + lane_id() / lanes;
      // NOLINTNEXTLINE(performance-no-int-to-ptr): lanes can exchange only numbers.
      const auto* row = reinterpret_cast<const char*>(__shfl_sync(whole_warp, my_row, key));
      const int in_slice = warp_id() % c.crew() * warp_size + key;
#pragma unroll(hot ? 16 : 1)
      for (int line = 0; line < c.heads * c.lines(); ++line) {
        const int head = line / c.lines();
        const int chunk = line % c.lines() * lanes + lane_id() % lanes;
        copy_chunk<c.alignment>(to + slice_offset<c>(in_slice, head, chunk),
                                row + head * from.stride[2] + chunk * 16L,
                                row == nullptr ? 0 : c.row_bytes() - chunk * 16, from.data);
      }
    }
  }

  const Params& p_;
  Shared<c>& shared_;
  u32 warp_;  // Among the feeders.
  u32 fed_ = 0;
};

}  // namespace plait::attention
