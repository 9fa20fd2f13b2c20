// The prefill kernel's warps that run ahead of its consumers: a scheduler, a loader each for K and
// V, and for an 8-bit cache four wideners.
#pragma once

#include "ops/attention/paged_attention/prefill_shared.cuh"

namespace plait::attention {

template <Config c>
class Scheduler {
 public:
  PLAIT_INLINE Scheduler(const Params& p, PrefillShared<c>& shared) : p_(p), shared_(shared) {}

  PLAIT_INLINE void run() {
    const int block = static_cast<int>(grid_across());
    const auto submit = [&](const Piece& piece) { this->submit(piece, block); };
    if (lane_id() == 0)
      p_.headers[header_of(block, 0)].parts = p_.headers[header_of(block, 1)].parts = 0;
    for_pieces_on_line(c, p_, shared_.start, block, submit);

    const int sequences = p_.batch.packing.sequences;
#pragma unroll 1
    for (int first = 0; first < sequences; first += warp_size) {
      const int mine = first + lane_id();
      const bool deals =
          mine < sequences && prefill_cost(c, p_, sequence_of(c, p_, mine)).dealt > 0;
#pragma unroll 1
      for (u32 lanes = __ballot_sync(whole_warp, deals); lanes != 0; lanes &= lanes - 1)
        for_dealt_tiles(c, p_, sequence_of(c, p_, first + bit_width(lanes & -lanes) - 1), block,
                        submit);
    }
    push([](Task& task) { task.piece.header.tile.rows = 0; });
  }

 private:
  template <class Fill>
  PLAIT_INLINE void push(Fill fill) {
    if (lane_id() == 0) {
      shared_.queue.empty[cursor_.stage].wait(cursor_.phase ^ 1);
      fill(shared_.tasks[cursor_.stage]);
      shared_.queue.full[cursor_.stage].arrive();
    }
    __syncwarp();
    cursor_.advance();
  }

  PLAIT_INLINE void submit(const Piece& piece, int block) {
    const QueryTile& tile = piece.header.tile;
    push([&](Task& task) {
      task.piece = piece;
      if (piece.slices.end <= piece.slices.first) {  // A slice of which no row sees anything.
        task.piece.sequence.length = 0;
        task.piece.mask = {};
        task.piece.slices = {0, 1};
      }
      if (piece.header.parts > 1) p_.headers[header_of(block, piece.header.part)] = piece.header;
      task.scales = scales_of(p_, tile.sequence, tile.first_head);
    });
  }

  const Params& p_;
  PrefillShared<c>& shared_;
  RingCursor<PrefillShared<c>::queued> cursor_;
};

/// A lane has one TMA box of a slice: one line of `box_keys` keys, which lie in one page.
template <Config c>
class Loader {
 public:
  PLAIT_INLINE Loader(const Params& p, PrefillShared<c>& shared, bool values)
      : p_(p), shared_(shared), values_(values), key_(lane_id() / c.lines() * p.box_keys) {
    static_assert(c.slice / granule * c.lines() <= warp_size);
  }

  PLAIT_INLINE void load(const Piece& piece) {
    RingState<c>& ring = shared_.rings[values_ ? 1 : 0];
    const Sequence& s = piece.sequence;
    // Other keys may hold anything. Their scores are masked, but zero times NaN is NaN.
    const Keys written{s.past() + 1 - p_.sliding_window, s.length};
    // Only a sequence of several tiles reads its keys again.
    const bool streaming = s.tokens * c.group <= c.tile_rows();
    Indices::Raw entry = read_entry(piece, piece.slices.first);
    if (values_ && started_) prefetch_queries(piece.header.tile);
    started_ = true;
#pragma unroll 1
    for (int slice = piece.slices.first; slice < piece.slices.end; ++slice, cursor_.advance()) {
      const int line = lane_id() % c.lines();
      const PageBoxCoords box{live_page(p_.cache, p_.batch.page_table.value(entry)),
                              p_.cache.page_size.remainder(slice * c.slice + key_),
                              piece.header.tile.first_head, line};
      entry = read_entry(piece, slice + 1);
      const u32 stage = shared_address(shared_.stages[values_ ? 1 : 0][cursor_.stage]);
      Barrier& ready =
          c.wideners() > 0 ? ring.landed[cursor_.stage] : ring.barriers.full[cursor_.stage];
      const bool stale = values_ && !written.cover(slice * c.slice, c.slice);
      Barrier& landed = stale ? shared_.stale_values_landed : ready;

      ring.barriers.empty[cursor_.stage].wait(cursor_.phase ^ 1);
      landed.arrive_expect_tx(key_ < c.slice ? p_.box_keys * c.line_bytes() : 0);
      if (key_ < c.slice) {
        tma_load_page(stage + landing_offset<c>(key_, line), values_ ? p_.v_map : p_.k_map, box,
                      streaming, landed);
      }
      if (stale) {
        landed.wait(stale_slices_++);
        const int first_key = slice * c.slice;
        zero_keys(stage, 0, clamped(written.first, first_key, first_key + c.slice) - first_key);
        zero_keys(stage, greater(written.end - first_key, 0), c.slice);
        fence_proxy_async();
        ready.arrive();
      }
    }
  }

 private:
  // The consumers are about two slices behind, and ask for them after their last.
  PLAIT_INLINE void prefetch_queries(const QueryTile& tile) const {
#pragma unroll 1
    for (int row = lane_id(); row < tile.rows; row += warp_size) {
      const auto [sequence, token, head] = place_of(c, tile, 0, row);
#pragma unroll
      for (int offset = 0; offset < c.head_dim * size_of(c.query); offset += 128)
        prefetch_line(p_.q.at(sequence, token, head) + offset);
    }
  }

  // The entry of a box that no row sees may hold anything, or lie past the table, so is not read.
  // TMA fills that box with zeros.
  PLAIT_INLINE Indices::Raw read_entry(const Piece& piece, int slice) const {
    const int key = slice * c.slice + key_;
    const Keys& seen = piece.mask.any;
    if (key_ >= c.slice || greater(key, seen.first) >= lesser(key + p_.box_keys, seen.end))
      return {~0U, -1};
    return p_.batch.page_table.read(piece.sequence.index, p_.cache.page_size.quotient(key));
  }

  static PLAIT_INLINE void zero_keys(u32 stage, int first, int end) {
    constexpr int lanes = c.line_bytes() / 16;
#pragma unroll 1
    for (int key = first + lane_id() / lanes; key < end; key += warp_size / lanes) {
#pragma unroll
      for (int line = 0; line < c.lines(); ++line)
        store_shared_chunk(stage + landing_offset<c>(key, line) + lane_id() % lanes * 16, {});
    }
  }

  const Params& p_;
  PrefillShared<c>& shared_;
  bool values_, started_ = false;
  int key_;  // This lane's first, in a slice.
  int stale_slices_ = 0;
  RingCursor<c.stages> cursor_;
};

/// Widens stages to fp16 in place. A warp takes 1 KiB at a time, and reads all of it before it
/// writes: a line of 8 keys, or a 64-byte line of 16. Eight neighbouring lanes have the same chunk
/// of eight keys, which spares the banks.
template <Config c>
class StageWidener {
 public:
  PLAIT_INLINE StageWidener(PrefillShared<c>& shared, int warp) : shared_(shared), warp_(warp) {
    const u32 first = warp * per_warp;
    const u32 key = lane_id() % 8;
    const u32 chunk = lane_id() / 8;
    const u32 base = long_lines
                         ? first / (c.slice / 8) * 2 * line_stride + first % (c.slice / 8) * step
                         : first * step;
    source_ = long_lines ? Panel{base + line_stride}.at(key, chunk)
                         : base + key * 64 + (chunk ^ key / 2) * 16;
    destination_ = Panel{base}.at(key, 2 * chunk);
  }

  /// In the order in which the consumers need them.
  PLAIT_INLINE void widen(const Piece& piece) {
    const int slices = piece.slices.end - piece.slices.first;
#pragma unroll 1
    for (int slice = 0; slice <= slices; ++slice) {
      if (slice < slices) widen_next(0);
      if (slice > 0) widen_next(1);
    }
  }

 private:
  static constexpr bool long_lines = c.line_bytes() == 128;
  static constexpr u32 line_stride = SwizzledMatrix<c.slice>::line_stride;
  static constexpr int step = long_lines ? 1024 : 2048;
  static constexpr int units = c.slice * c.row_bytes() / 1024;
  static constexpr int per_warp = ceil_div(units, 4);
  static_assert(!long_lines || c.slice / 8 % per_warp == 0, "a warp stays in one line");

  PLAIT_INLINE void widen_next(int ring) {
    RingCursor<c.stages>& cursor = cursors_[ring];
    const u32 stage = shared_address(shared_.stages[ring][cursor.stage]);
    const u32 from[] = {stage + source_, stage + (long_lines ? source_ ^ 64 : source_ + 512)};
    const u32 to[] = {stage + destination_, stage + (destination_ ^ 16)};
    const auto exists = [&](int unit) {
      return unit < per_warp && (units % 4 == 0 || warp_ * per_warp + unit < units);
    };
    shared_.rings[ring].landed[cursor.stage].wait(cursor.phase);
    Chunk bytes[2][2] = {{load_shared_chunk(from[0]), load_shared_chunk(from[1])}};
#pragma unroll
    for (int unit = 0; unit < per_warp; ++unit) {
      if (!exists(unit)) break;
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 2 && exists(unit + 1); ++i)
        bytes[(unit + 1) % 2][i] = load_shared_chunk(from[i] + (unit + 1) * step);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32* words = bytes[unit % 2][i / 2].word + i % 2 * 2L;
        Chunk wide;
        bytes_to_float16<c.cache, false, c.native_fp8>(words[0], wide.word[0], wide.word[1]);
        bytes_to_float16<c.cache, false, c.native_fp8>(words[1], wide.word[2], wide.word[3]);
        store_shared_chunk(to[i % 2] + unit * step + i / 2 * (long_lines ? line_stride : 1024),
                           wide);
      }
    }
    fence_proxy_async();
    shared_.rings[ring].barriers.full[cursor.stage].arrive();
    cursor.advance();
  }

  PrefillShared<c>& shared_;
  int warp_;
  u32 source_, destination_;
  RingCursor<c.stages> cursors_[2];
};

}  // namespace plait::attention
