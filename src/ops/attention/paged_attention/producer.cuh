// The producer warps, which fill the ring. They take turns at the slices, and run ahead across
// tiles.
#pragma once

#include "device/async_copy.cuh"
#include "device/bulk_copy.cuh"
#include "ops/attention/paged_attention/ring.cuh"

namespace plait::attention {

template <Config c>
class Producer {
 public:
  PLAIT_INLINE Producer(const Params& p, Shared<c>& shared, int warp)
      : p_(p), shared_(shared), warp_(warp) {}

  PLAIT_INLINE void load(const Piece& piece) {
    const u32 skipped = (warp_ / c.slice_producers() - loaded_) % c.producer_groups();
    PipelineState<c.stages> pipe(loaded_ + skipped);
    int slice = piece.slices.first + static_cast<int>(skipped);
    Indices::Raw entry = read_entry(piece, slice);
    if (loaded_ > 0) prefetch_queries(piece.header.tile);
    loaded_ += piece.slices.end - piece.slices.first;
#pragma unroll 1
    for (; slice < piece.slices.end;
         slice += c.producer_groups(), pipe.advance(c.producer_groups())) {
      const Indices::Raw next = read_entry(piece, slice + c.producer_groups());
      issue_loads_now();
      if (pipe.phase > 0) shared_.stored.empty[pipe.stage].wait(pipe.phase - 1);
      throttle(pipe);
      fill<true, !c.separate_kv()>(piece, slice, entry, pipe.stage);
      if constexpr (c.separate_kv()) {
        if (pipe.phase > 0) shared_.values.empty[pipe.stage].wait(pipe.phase - 1);
        fill<false, true>(piece, slice, entry, pipe.stage);
      }
      entry = next;
    }
  }

 private:
  // More bytes on their way than keep memory busy only make queues, in which every other load
  // waits.
  PLAIT_INLINE void throttle(const PipelineState<c.stages>& pipe) const {
    if constexpr (c.in_flight < c.stages) {
      static_assert(c.in_flight % c.producer_groups() == 0);
      const bool wraps = pipe.stage < c.in_flight;
      if (wraps && pipe.phase == 0) return;
      shared_.stored.full[pipe.stage - c.in_flight + (wraps ? c.stages : 0)].wait(pipe.phase -
                                                                                  (wraps ? 1 : 0));
    }
  }

  // Each lane looks one key of the slice up.
  static PLAIT_INLINE int key_of(int slice) { return slice * c.slice + thread_id() % c.slice; }

  // The entry of a key that no row sees may hold anything, or lie past the table, so is not read.
  PLAIT_INLINE Indices::Raw read_entry(const Piece& piece, int slice) const {
    if (slice >= piece.slices.end || !piece.mask.any.cover(key_of(slice), 1)) return {~0U, -1};
    return p_.batch.page_table.read(piece.sequence.index,
                                    p_.cache.page_size.quotient(key_of(slice)));
  }

  PLAIT_INLINE void prefetch_queries(const QueryTile& tile) const {
#pragma unroll 1
    for (int i = thread_id() - 32 * c.warps; i < tile.rows * c.heads; i += 32 * c.producers) {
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
    const int head = piece.header.tile.first_head;
    const u32 keys = shared_address(shared_.stages[stage]);
    const u32 values = keys + c.stage_bytes() / 2;
    Barrier& full = with_keys ? shared_.stored.full[stage] : shared_.values.full[stage];

    if constexpr (c.bulk) {
      // A slice at either end goes the other way, which puts zeros in place of stale keys.
      if (piece.mask.any.cover(slice * c.slice, c.slice)) {
        if (lane_id() % granule != 0 || lane_id() >= c.slice) return full.arrive();
        const u32 offset = thread_id() % c.slice / granule * c.granule_stride();
        // Only a sequence of several tiles reads its keys again.
        const bool streaming = piece.sequence.tokens * c.group <= c.tile_rows();
        full.arrive_expect_tx((with_keys && with_values ? 2 : 1) * c.granule_bytes());
#pragma unroll
        for (int line = 0; line < c.lines(); line += c.box_lines()) {
          const PageBoxCoords place{page, token, head / c.line_heads(), line};
          const u32 at = offset + line * c.line_stride();
          if (with_keys) tma_load_page(keys + at, p_.k_map, place, streaming, full);
          if (with_values) tma_load_page(values + at, p_.v_map, place, streaming, full);
        }
        return;
      }
    }
    if (with_keys) copy(keys, p_.cache.k, page, token, head);
    if (with_values) copy(values, p_.cache.v, page, token, head);
    if constexpr (c.warpgroups && c.wideners() == 0 && !copies_are_asynchronous<c.alignment>)
      fence_proxy_async();
    copies_are_asynchronous<c.alignment> ? full.arrive_after_copies() : full.arrive();
  }

  // Neighbouring lanes copy one line of a key.
  static PLAIT_INLINE void copy(u32 to, const View<4>& from, int page, int token, int first_head) {
    constexpr int lanes = c.line_bytes() / 16;
    constexpr bool unrolled = !c.bulk && c.alignment == 16;
    const i64 my_row =
        page == no_page ? 0 : reinterpret_cast<i64>(from.at(page, token, first_head));
#pragma unroll(unrolled ? 8 : 1)
    for (int first_key = 0; first_key < c.slice / c.slice_producers();
         first_key += warp_size / lanes) {
      const int key = first_key + lane_id() / lanes;
      // NOLINTNEXTLINE(performance-no-int-to-ptr): lanes can exchange only numbers.
      const auto* row = reinterpret_cast<const char*>(__shfl_sync(whole_warp, my_row, key));
      const int in_slice = warp_id() % c.slice_producers() * warp_size + key;
#pragma unroll(unrolled ? 16 : 1)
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
  u32 warp_;  // Among the producers.
  u32 loaded_ = 0;
};

}  // namespace plait::attention
