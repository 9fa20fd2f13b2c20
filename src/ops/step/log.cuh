// A block's part of a log (log.h): its copy in shared memory, and the fold of that into a tile.
#pragma once

#include "device/async_copy.cuh"
#include "ops/step/encode.cuh"

namespace plait::step {

/// This many lanes share an entry's vector.
inline constexpr int entry_lanes = 8;

template <auto c>
struct LogMemory {
  static constexpr int vector_bytes = c.log_layout().vector_bytes();

  alignas(16) float values[c.log][c.block_rows()];
  alignas(16) char vectors[c.log_sides()][c.log][vector_bytes];
  /// [warp][entry]; or if they are per channel, [1 + entry][channel].
  alignas(16) float decays[c.log_sides()][c.log_decay_rows()][c.log_decay_columns()];
};

/// With per-channel decays, a block must lie within one head.
template <auto c>
class Log {
  static constexpr LogLayout layout = c.log_layout();
  static_assert(c.tile_rows() % cursor_rows == 0);

 public:
  PLAIT_INLINE Log(const Block<c>& block, LogMemory<c>& memory) : block_(block), memory_(memory) {}

  /// Starts reading the cursor, and if `eager` every entry, live or not.
  PLAIT_INLINE void request(const Params& p, i64 slot, u32 accepted) {
    first_ = p.log.at(slot, block_.group);
    word_ = load_bits<DType::int32>(
        first_ + layout.cursor_at(head_of(block_.place(0)), block_.place(0).channel));
    accepted_ = accepted;
    if (!c.eager) return;
    fetch_values(c.log);
    fetch_shared(0, 0, c.log);
    fetch_shared(1, 1, c.log);
  }

  /// Waits for the cursor, and starts reading the entries that `request` did not.
  PLAIT_INLINE void follow_cursor() {
    cursor_ = Cursor::of(here(word_), c.log, accepted_);
    if (c.eager) return;
    fetch_values(cursor_.span);
    fetch_shared(cursor_.side, 0, cursor_.span);
  }

  /// After this a team may read its own entries' vectors, and after a barrier anything.
  static PLAIT_INLINE void wait_for_entries() {
    wait_for_own_copies();
    __syncwarp();
  }

  /// Turns each per-channel decay into the product of all later ones, and puts the base's first.
  PLAIT_INLINE void accumulate_decays() {
    wait_for_entries();
    __syncthreads();
    auto& decays = memory_.decays[side()];
    for (int n = thread_id(); n < c.padded_dstate(); n += c.threads()) {
      float later = 1;
#pragma unroll 4
      for (int entry = cursor_.span - 1; entry >= 0; --entry) {
        const float own = decays[1 + entry][n];
        decays[1 + entry][n] = later;
        if (cursor_.has(entry) && n < c.dstate) later *= own;
      }
      decays[0][n] = later;
    }
    __syncthreads();
  }

  PLAIT_INLINE const Cursor& cursor() const { return cursor_; }
  PLAIT_INLINE char* at(int offset) const { return first_ + offset; }
  PLAIT_INLINE int head_of(const Place& place) const {
    return place.head - block_.group * c.heads_per_group;
  }
  PLAIT_INLINE int value_at(const Place& place) const {
    return layout.value_at(head_of(place), place.channel);
  }

  /// Call it for each of the block's rows.
  PLAIT_INLINE void store_cursor(const Place& place, u32 word) const {
    if (place.channel % cursor_rows == 0)
      store_bits<DType::int32>(at(layout.cursor_at(head_of(place), place.channel)), word);
  }

  PLAIT_INLINE float value(int entry, int row) const { return memory_.values[entry][row]; }
  /// Of the head that a tile is in. It is 1 if the decays are per channel.
  PLAIT_INLINE float decay(int entry, int tile) const {
    if constexpr (c.per_channel_log) {
      return 1;
    } else {
      return memory_.decays[side()][tile][entry];
    }
  }
  /// Per channel, from after `entry` to the log's end. The base is entry -1.
  PLAIT_INLINE Quad later_decays(int entry, int quad) const {
    return reinterpret_cast<const Quad*>(memory_.decays[side()][1 + entry])[quad];
  }

  /// Zero past the vector's end.
  PLAIT_INLINE Quad vector(int entry, int quad) const {
    constexpr int bytes = 4 * size_of(c.input);
    struct alignas(bytes) Stored {
      u32 word[bytes / 4];
    };
    Stored stored{};
    if (c.padded_dstate() == c.dstate || quad * bytes < layout.vector_bytes()) {
      stored = reinterpret_cast<const Stored*>(memory_.vectors[side()][entry])[quad];
    }
    Quad found;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      found.value[i] = widen<c.input>(stored.word[i * bytes / 16], i % (16 / bytes));
    return found;
  }

  /// Folds the live entries into the warp's `tile`, and stores it.
  PLAIT_INLINE void fold(const Params& p, i64 slot, Tile<c>& tile) const {
    const Place place = block_.place(warp_id() * c.tile_rows());
    const u64 seed = seed_of<c>(p);
#pragma unroll
    for (int first = 0; first < c.rows; first += rows_at_once) {
      float sums[rows_at_once][c.chunks_per_lane()][c.chunk()] = {};
      const float decay = add_entries(first, sums);
#pragma unroll
      for (int r = 0; r < rows_at_once; ++r) {
        if (first + r >= c.rows) continue;
#pragma unroll
        for (int k = 0; k < c.chunks_per_lane(); ++k)
          add_base(tile, first + r, k, decay, sums[r][k]);
        encode_row<c>(sums[r], place, first + r, seed, tile);
      }
    }
    tile.store(lines_at<c>(p.state.at(slot), p.state.stride + 1, place), place);
    tile.store_scales(p.scales.at(slot), p.scales.stride + 1, place);
  }

 private:
  static constexpr int quads = c.chunk() / 4;
  static constexpr int rows_at_once = clamped(32 / (c.chunks_per_lane() * c.chunk()), 1, c.rows);

  PLAIT_INLINE int side() const { return c.eager ? cursor_.side : 0; }

  PLAIT_INLINE void copy(void* to, int offset) const {
    copy_chunk<16>(shared_address(to), first_ + offset, 16, first_);
  }

  PLAIT_INLINE void fetch_values(int entries) const {
    constexpr int row_quads = c.tile_rows() / 4;
    const int first_row = warp_id() * c.tile_rows();
    const Place place = block_.place(first_row);
#pragma unroll
    for (int first = 0; first < c.log * row_quads; first += warp_size) {
      const int entry = (first + lane_id()) / row_quads;
      const int row = (first + lane_id()) % row_quads * 4;
      if (entry < entries && row < place.rows)
        copy(&memory_.values[entry][first_row + row],
             layout.entry_at(entry) + value_at(place) + 4 * row);
    }
  }

  // The vectors and decays of the log's side `from`.
  PLAIT_INLINE void fetch_shared(int from, int to, int entries) const {
    const int member = lane_id() % entry_lanes;
#pragma unroll
    for (int first = 0; first < c.log; first += c.threads() / entry_lanes) {
      const int entry = first + static_cast<int>(threadIdx.x / entry_lanes);
      const auto copy_line = [&](void* line, int offset, int bytes) {
#pragma unroll
        for (int done = 0; done < bytes; done += 16 * entry_lanes) {
          const int at = done + 16 * member;
          if (entry < entries && at < bytes)
            copy(static_cast<char*>(line) + at, layout.entry_at(entry) + offset + at);
        }
      };
      copy_line(memory_.vectors[to][entry], layout.vector_at(from), layout.vector_bytes());
      if (c.per_channel_log)
        copy_line(memory_.decays[to][1 + entry], layout.decay_at(from, head_of(block_.place(0))),
                  4 * c.dstate);
    }
    const Place place = block_.place(warp_id() * c.tile_rows());
    if (!c.per_channel_log && lane_id() < entries && place.rows > 0) {
      copy_word(shared_address(&memory_.decays[to][warp_id()][lane_id()]),
                first_ + layout.entry_at(lane_id()) + layout.decay_at(from, head_of(place)));
    }
  }

  // Newest first, for the lane's rows from `first` on. Returns the decay over them all.
  template <class Sums>
  PLAIT_INLINE float add_entries(int first, Sums& sums) const {
    float later = 1;
#pragma unroll 1
    for (int entry = cursor_.span - 1; entry >= 0; --entry) {
      if (!cursor_.has(entry)) continue;
      float weights[rows_at_once];
#pragma unroll
      for (int r = 0; r < rows_at_once; ++r) {
        weights[r] = later * value(entry, warp_id() * c.tile_rows() +
                                              Tile<c>::row(lesser(first + r, c.rows - 1)));
      }
#pragma unroll
      for (int q = 0; q < c.chunks_per_lane() * quads; ++q) {
        const int quad = Tile<c>::chunk(q / quads) * quads + q % quads;
        Quad B = vector(entry, quad);
        if constexpr (c.per_channel_log) B = B * later_decays(entry, quad);
#pragma unroll
        for (int i = 0; i < 4 * rows_at_once; ++i) {
          float& sum = sums[i / 4][q / quads][q % quads * 4 + i % 4];
          sum = fmaf(weights[i / 4], B.value[i % 4], sum);
        }
      }
      later *= decay(entry, warp_id());
    }
    return later;
  }

  PLAIT_INLINE void add_base(const Tile<c>& tile, int r, int k, float decay,
                             float (&sums)[c.chunk()]) const {
    float base[c.chunk()];
    tile.widen(r, k, base);
#pragma unroll
    for (int i = 0; i < c.chunk(); ++i) {
      if constexpr (c.per_channel_log)
        decay = later_decays(-1, Tile<c>::chunk(k) * quads + i / 4).value[i % 4];
      sums[i] = fmaf(base[i], decay, sums[i]);
    }
  }

  const Block<c>& block_;
  LogMemory<c>& memory_;
  char* first_ = nullptr;
  u32 word_ = 0, accepted_ = 0;
  Cursor cursor_{};
};

}  // namespace plait::step
