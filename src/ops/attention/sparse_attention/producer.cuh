// The producer warps, which gather the union's keys and values into the rings. Each has a quarter
// of every slice. A run is too small to pay for a tensor copy, so threads copy, 16 bytes at a time.
//
// An 8-bit chunk lands in the first half of its place. The thread that asked for it widens it
// there, one slice later.
#pragma once

#include "ops/attention/sparse_attention/shared.cuh"

namespace plait::sparse {

template <Config c>
class Producer {
 public:
  static constexpr int threads = warpgroup_size;

  /// A thread arrives for what it stores, and its copies arrive for themselves.
  static constexpr int arrivals() { return finishes_copies ? threads : 2 * threads; }

  PLAIT_INLINE Producer(const Params& p, Shared<c>& shared, const Unit& unit, int listed)
      : p_(p), shared_(shared), unit_(unit), listed_(listed) {
    // Only a sequence of several tiles reads its keys again.
    policy_ = cache_policy(unit.tile.sequence.tokens <= p.tiling.tokens.value);
    const int visible =
        lane_id() < unit.tile.tokens ? shared.visible[lane_id()] : attention::max_length;
    seen_by_all_ = __reduce_min_sync(whole_warp, visible);
  }

  /// Keys that none of `tokens` sees become zeros.
  PLAIT_INLINE void load(int slices, u32 tokens) {
    auto& rings = shared_.operands.rings;
    Key next = look_up(0, tokens);
    const char* value_row = nullptr;
#pragma unroll 1
    for (int slice = 0; slice < slices + values_lag + (finishes_copies ? 1 : 0); ++slice) {
      const Key key = next;
      const int page = live_page(p_.cache, p_.batch.page_table.value(key.entry));
      const auto row_in = [&](const View<4>& cache) -> const char* {
        return page == no_page ? nullptr : cache.at(page, key.in_page, unit_.kv_head);
      };
      step<c.head_dim>(keys_, rings.keys, shared_.key_barriers, slice, slices, row_in(p_.cache.k),
                       [&] { store_masks(slice, key.mask); });
      next = look_up(slice + 1, tokens);
      if (values_lag == 0) value_row = row_in(p_.cache.v);
      step<c.value_dim>(values_, rings.values, shared_.value_barriers, slice - values_lag, slices,
                        value_row, [] {});
      value_row = row_in(p_.cache.v);
    }
  }

 private:
  static constexpr int warp_keys = c.slice / 4;
  static constexpr int element = size_of(c.cache);
  /// If not, a copy arrives at its barrier by itself.
  static constexpr bool finishes_copies = element == 1 || c.alignment < 16;
  /// A tile of few rows is bound by memory, so it starts a slice before it widens the one before.
  static constexpr bool starts_first = c.warpgroups == 1 && c.stages > 1;
  /// Hopper's main loop takes V(j - 1) after K(j).
  static constexpr int values_lag = c.wgmma ? 1 : 0;

  struct Key {
    Indices::Raw entry;  // Of the page table.
    int in_page;
    u32 mask;
  };

  struct Ring {
    attention::RingCursor<c.stages> started, finished;
  };

  static PLAIT_INLINE int first_key() { return warp_id() % 4 * warp_keys; }

  // Each lane takes one of its warp's keys.
  PLAIT_INLINE Key look_up(int slice, u32 tokens) const {
    const Divisor& length = p_.batch.run_length;
    const int place = slice * c.slice + first_key() + lane_id() % warp_keys;
    const int index = length.quotient(place);
    Key key{{~0U, -1}, 0, 0};
    if (index >= listed_) return key;
    const int token = (shared_.runs()[index] - index) * length.value + place;
    key.mask = shared_.run_masks(p_)[index] & tokens;
    if (token >= seen_by_all_) {
#pragma unroll 1
      for (int i = 0; i < unit_.tile.tokens; ++i) {
        if (token >= shared_.visible[i]) key.mask &= ~(1U << i);
      }
    }
    if (key.mask == 0) return key;
    key.entry =
        p_.batch.page_table.read(unit_.tile.sequence.index, p_.cache.page_size.quotient(token));
    key.in_page = p_.cache.page_size.remainder(token);
    return key;
  }

  PLAIT_INLINE void store_masks(int slice, u32 mask) const {
    if (lane_id() < warp_keys) {
      shared_.key_masks[slice % mask_slots][Shared<c>::mask_place(first_key() + lane_id())] = mask;
    }
  }

  // Starts `slice` and finishes the one before, where those exist.
  template <int channels, class Stages, class Also>
  PLAIT_INLINE void step(Ring& ring, Stages& stages, attention::StageBarriers<c.stages>& barriers,
                         int slice, int slices, const char* row, Also also) const {
    const auto finish = [&] {
      wait_for_earlier_copies<(starts_first ? 2 : 1)>();
      if (slice < 1 || slice > slices) return;
      if constexpr (element == 1) widen<channels>(shared_address(stages[ring.finished.stage]));
      barriers.full[ring.finished.stage].arrive();
      ring.finished.advance();
    };
    if constexpr (finishes_copies && !starts_first) finish();
    if (slice >= 0 && slice < slices) {
      const int stage = ring.started.stage;
      barriers.empty[stage].wait(ring.started.phase ^ 1);
      copy<channels>(shared_address(stages[stage]), row);
      also();
      if constexpr (!finishes_copies) {
        barriers.full[stage].arrive_after_copies();
        barriers.full[stage].arrive();
      }
      ring.started.advance();
    }
    if constexpr (finishes_copies) commit_copies();
    if constexpr (finishes_copies && starts_first) finish();
  }

  // Eight lanes take 128 bytes of a key's row in the cache, so a warp takes four keys from `key`
  // on. Calls `visit(place, offset from the lane's first chunk, bytes that exist)`.
  template <int channels, class Visit>
  static PLAIT_INLINE void for_chunks(u32 stage, int key, Visit visit) {
    using Stage = SwizzledMatrix<c.slice>;
    constexpr int padded = round_up(channels, 64) * element;
    const int chunk = lane_id() % 8;
    // Half of the lanes land in the second half of their place, which spares the banks.
    const int wide = element == 2 ? chunk : 2 * chunk + chunk / 4;
    const u32 mine = Stage{stage}.at(first_key() + lane_id() / 8, wide) ^ key % 8 * 16;
#pragma unroll
    for (int offset = 0; offset < padded; offset += 128) {
      if (offset + 128 > padded && offset + 16 * chunk >= padded) break;
      visit(mine + key * 128 + offset / (64 * element) * Stage::line_stride, offset,
            offset + 128 <= channels * element ? 16 : channels * element - offset - 16 * chunk);
    }
  }

  template <int channels>
  PLAIT_INLINE void copy(u32 stage, const char* my_row) const {
    stage = not_uniform(stage);
#pragma unroll(c.alignment == 16 ? 4 : 1)
    for (int key = 0; key < warp_keys; key += 4) {
      const i64 row = __shfl_sync(whole_warp, reinterpret_cast<i64>(my_row), key + lane_id() / 8);
      // NOLINTNEXTLINE(performance-no-int-to-ptr): lanes can exchange only numbers.
      const char* from = pin_register(reinterpret_cast<const char*>(row) + lane_id() % 8 * 16L);
      if (row == 0) {
        for_chunks<channels>(stage, key, [](u32 to, int, int) { store_shared_chunk(to, {}); });
        continue;
      }

      for_chunks<channels>(stage, key, [&](u32 to, int offset, int bytes) {
        if constexpr (c.alignment == 16) {
          copy_chunk_with_policy(to, from + offset, bytes > 0, policy_);
        } else {
          copy_chunk<c.alignment>(to, from + offset, bytes, from);
        }
      });
    }
  }

  template <int channels>
  static PLAIT_INLINE void widen(u32 stage) {
    const bool second = lane_id() / 4 % 2 != 0;
#pragma unroll
    for (int first = 0; first < warp_keys; first += 8) {
      Chunk bytes[2][2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        int n = 0;
        for_chunks<channels>(stage, first + 4 * i,
                             [&](u32 at, int, int) { bytes[i][n++] = load_shared_chunk(at); });
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        int n = 0;
        for_chunks<channels>(stage, first + 4 * i, [&](u32 at, int, int) {
          const u32* word = bytes[i][n++].word;
          store_widened(at, second ? word[2] : word[0], second ? word[3] : word[1]);
          store_widened(at ^ 16, second ? word[0] : word[2], second ? word[1] : word[3]);
        });
      }
    }
  }

  static PLAIT_INLINE void store_widened(u32 to, u32 low, u32 high) {
    Chunk wide;
    bytes_to_float16<c.cache, false, c.native_fp8>(low, wide.word[0], wide.word[1]);
    bytes_to_float16<c.cache, false, c.native_fp8>(high, wide.word[2], wide.word[3]);
    store_shared_chunk(to, wide);
  }

  const Params& p_;
  Shared<c>& shared_;
  const Unit& unit_;
  int listed_;
  int seen_by_all_;  // No token's position hides a key below this.
  u64 policy_;
  Ring keys_, values_;
};

}  // namespace plait::sparse
