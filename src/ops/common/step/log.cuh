// A block's part of a log (log.h): its cursor, and its entries' copy in shared memory.
#pragma once

#include "device/async_copy.cuh"
#include "ops/common/step/operands.cuh"

namespace plait::step {

/// This many lanes share an entry's vector.
inline constexpr int entry_lanes = 8;

template <auto c>
struct LogMemory {
  static constexpr int vector_bytes = c.log_layout().vector_bytes();

  alignas(16) char values[c.log][c.block_rows() * size_of(c.log_values())];
  alignas(16) char vectors[c.log][vector_bytes];
  /// [tile][entry, and then its gate]; or if they are per channel, [1 + entry][channel].
  alignas(16) float decays[c.log_decay_rows()][c.log_decay_columns()];
};

/// With per-channel decays, a block must lie within one head.
template <auto c>
class Log {
  static constexpr LogLayout layout = c.log_layout();
  static_assert(c.lanes == log_lanes && c.tile_rows() % cursor_rows == 0);

 public:
  PLAIT_INLINE Log(const Block<c>& block, LogMemory<c>& memory) : block_(block), memory_(memory) {}

  /// Starts reading the cursor.
  PLAIT_INLINE void request(const Params& p, i64 slot, u32 accepted) {
    first_ = p.log.at(slot, block_.group);
    word_ = load_bits<DType::int32>(
        first_ + layout.cursor_at(head_of(block_.place(0)), block_.place(0).channel));
    accepted_ = accepted;
  }

  /// Waits for the cursor, and starts reading the entries up to it.
  PLAIT_INLINE void follow_cursor() {
    cursor_ = Cursor::of(pin_register(word_), c.log, accepted_);
    fetch_values();
    fetch_vectors();
    if constexpr (!c.per_channel_log) fetch_gates();
    commit_copies();
  }

  /// After this a team may read its own entries' vectors.
  static PLAIT_INLINE void wait_for_entries() {
    wait_for_own_copies();
    __syncwarp();
  }

  /// After this any thread may read anything. The whole block must call it.
  static PLAIT_INLINE void share_entries() {
    wait_for_own_copies();
    __syncthreads();
  }

  /// Turns each per-channel decay into the product of all later ones, and puts the base's first.
  PLAIT_INLINE void accumulate_decays() {
    share_entries();
    auto& decays = memory_.decays;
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

  /// For a step of no tokens. Every thread must have followed the cursor.
  PLAIT_INLINE void store_accepted() const {
    for (int row = thread_id(); row < c.block_rows(); row += c.threads()) {
      const Place place = block_.place(row);
      if (place.rows > 0) store_cursor(place, cursor_.chosen_in(word_));
    }
  }

  /// `row` counts the block's, and is in `tile`.
  PLAIT_INLINE float value(int entry, int tile, int row) const {
    const float kept = element<c.log_values()>(memory_.values[entry], row);
    if constexpr (c.factored_log) {
      return __fmul_rn(memory_.decays[tile][2 * entry + 1], kept);
    } else {
      return kept;
    }
  }
  /// Of the head that a tile is in. It is 1 if the decays are per channel.
  PLAIT_INLINE float decay(int entry, int tile) const {
    if constexpr (c.per_channel_log) {
      return 1;
    } else {
      return memory_.decays[tile][entry * layout.head_gates()];
    }
  }
  /// Per channel, from after `entry` to the log's end. The base is entry -1.
  PLAIT_INLINE Quad later_decays(int entry, int quad) const {
    return reinterpret_cast<const Quad*>(memory_.decays[1 + entry])[quad];
  }

  PLAIT_INLINE float later_decay(int entry, int n) const { return memory_.decays[1 + entry][n]; }

  /// Of an entry's vector, with its later decays if those are per channel.
  PLAIT_INLINE Quad decayed_quad(int entry, int quad) const {
    constexpr int bytes = 4 * size_of(c.input);
    struct alignas(bytes) Stored {
      u32 word[bytes / 4];
    };
    const Stored stored = reinterpret_cast<const Stored*>(memory_.vectors[entry])[quad];
    Quad found;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      found.value[i] = widen<c.input>(stored.word[i * bytes / 16], i % (16 / bytes));
    if constexpr (c.per_channel_log) found = found * later_decays(entry, quad);
    return found;
  }

  /// Likewise one element, which is zero past the vector's end.
  PLAIT_INLINE float decayed(int entry, int n) const {
    if (c.padded_dstate() != c.dstate && n >= c.dstate) return 0;
    float found = element<c.input>(memory_.vectors[entry], n);
    if constexpr (c.per_channel_log) found *= later_decay(entry, n);
    return found;
  }

 private:
  template <DType dtype>
  static PLAIT_INLINE float element(const char* line, int i) {
    return widen<dtype>(size_of(dtype) == 4 ? reinterpret_cast<const u32*>(line)[i]
                                            : reinterpret_cast<const u16*>(line)[i]);
  }

  PLAIT_INLINE void copy(void* to, u32 offset) const {
    copy_chunk<16>(shared_address(to), first_ + offset, 16, first_);
  }

  PLAIT_INLINE void fetch_values() const {
    constexpr int chunk_rows = chunk_elements<c.log_values()>;
    constexpr int chunks = c.warp_rows() / chunk_rows;
#pragma unroll
    for (int first = 0; first < c.log * chunks; first += warp_size) {
      const int entry = (first + lane_id()) / chunks;
      const int row = warp_id() * c.warp_rows() + (first + lane_id()) % chunks * chunk_rows;
      const Place place = block_.place(row);
      if (entry < cursor_.span && place.rows > 0)
        copy(&memory_.values[entry][row * layout.value_bytes()],
             layout.entry_at(entry) + value_at(place));
    }
  }

  // And their decays, if those are per channel.
  PLAIT_INLINE void fetch_vectors() const {
    const int member = lane_id() % entry_lanes;
#pragma unroll
    for (int first = 0; first < c.log; first += c.threads() / entry_lanes) {
      const int entry = first + static_cast<int>(threadIdx.x / entry_lanes);
      const auto copy_line = [&](void* line, int offset, int bytes) {
#pragma unroll
        for (int done = 0; done < bytes; done += 16 * entry_lanes) {
          const int at = done + 16 * member;
          if (entry < cursor_.span && at < bytes)
            copy(static_cast<char*>(line) + at, layout.entry_at(entry) + offset + at);
        }
      };
      copy_line(memory_.vectors[entry], layout.vector_at(cursor_.side), layout.vector_bytes());
      if (c.per_channel_log)
        copy_line(memory_.decays[1 + entry],
                  layout.decay_at(cursor_.side, head_of(block_.place(0))), 4 * c.dstate);
    }
  }

  PLAIT_INLINE void fetch_gates() const {
    constexpr int gates = layout.head_gates();
#pragma unroll
    for (int first = 0; first < c.log * c.tiles; first += warp_size) {
      const int entry = (first + lane_id()) / c.tiles;
      const int tile = warp_id() * c.tiles + (first + lane_id()) % c.tiles;
      const Place place = block_.place(tile * c.tile_rows());
      if (entry < cursor_.span && place.rows > 0) {
        copy_words<gates>(
            shared_address(&memory_.decays[tile][entry * gates]),
            first_ + layout.entry_at(entry) + layout.decay_at(cursor_.side, head_of(place)));
      }
    }
  }

  const Block<c>& block_;
  LogMemory<c>& memory_;
  char* first_ = nullptr;
  u32 word_ = 0, accepted_ = 0;
  Cursor cursor_{};
};

}  // namespace plait::step
