// out = sum of f(i) * O(i) / sum of f(i) * sum(i),  f(i) = 2^(shift(i) - the largest shift)
//
// over the parts i of each tile that was split by keys (partial.h), in a fixed order.
//
// Bound by latency, and so by the instructions between the first kernel's end and this one's. Each
// of a tile's n parts has a block, which finishes one n-th of the outputs from all the parts, so
// the work stays spread however few the tiles. A lane requests four channels of a batch of parts at
// once; with more parts, several lanes share those channels.
//
// The end of a kernel takes most of a microsecond to reach the next. So where it can, the first
// kernel fills its parts with `unwritten` before it lets this one start, and this one polls them.
// Only the blocks of a tile's later parts then work on it, so that few enough fit beside the first
// kernel's.
#pragma once

#include "device/reduce.cuh"
#include "ops/attention/paged_attention/output.cuh"
#include "ops/attention/paged_attention/schedule.h"

namespace plait::attention {

// From L2, or a second reading would find the first in L1.
PLAIT_INLINE PartHeader load_header(const PartHeader* address) {
  PartHeader header{};
  QueryTile& tile = header.tile;
  [[maybe_unused]] int padding = 0;
  asm volatile(
      "ld.volatile.global.v4.b32 {%0, %1, %2, %3}, [%8]; ld.volatile.global.v4.b32 {%4, %5, %6, "
      "%7}, [%8 + 16];"
      : "=r"(tile.sequence), "=r"(tile.first_token), "=r"(tile.first_head), "=r"(tile.first_row),
        "=r"(tile.rows), "=r"(header.part), "=r"(header.parts), "=r"(padding)
      : "l"(address)
      : "memory");
  return header;
}

/// For a merge that polls: the header was written before this kernel started.
class AnnouncedHeader {
 public:
  static constexpr int idle_parts = 1;

  explicit PLAIT_INLINE AnnouncedHeader(const Params& p)
      : header_(load_header(p.headers + header_of(block(), 1))) {}

  /// The first kernel's block that wrote it.
  static PLAIT_INLINE int block() { return static_cast<int>(grid_across()); }
  PLAIT_INLINE const PartHeader& header() const { return header_; }
  static PLAIT_INLINE void wait() {}
  static PLAIT_INLINE bool confirmed() { return true; }

 private:
  PartHeader header_;
};

/// Otherwise a block's header is still usually written well before the first kernel ends. So the
/// block reads it early, as a guess, and works its addresses out while it waits; it writes nothing
/// until the guess is confirmed.
class GuessedHeader {
 public:
  static constexpr int idle_parts = 0;

  PLAIT_INLINE GuessedHeader(const Params& p, int tile_rows) : address_(p.headers + grid_across()) {
    guess_ = load_header(address_);
    // Whatever the workspace held, the guess must not lead outside it.
    const u32 block = grid_across() / 2;
    const auto part = static_cast<u32>(guess_.part);
    const auto parts = static_cast<u32>(guess_.parts);
    const bool possible = parts > 1 && part < parts && part <= block &&
                          parts - part <= p.partition.blocks - block &&
                          static_cast<u32>(guess_.tile.rows) <= static_cast<u32>(tile_rows);
    if (!possible) guess_.parts = 0;
  }

  static PLAIT_INLINE int block() { return static_cast<int>(grid_across() / 2); }
  PLAIT_INLINE const PartHeader& header() const { return guess_; }

  /// Before the parts are read.
  PLAIT_INLINE void wait() {
    wait_for_previous_kernel();
    read_ = load_header(address_);
  }

  /// If not, the guess is now right.
  PLAIT_INLINE bool confirmed() {
    const QueryTile& a = guess_.tile;
    const QueryTile& b = read_.tile;
    const bool same = a.sequence == b.sequence && a.first_token == b.first_token &&
                      a.first_head == b.first_head && a.first_row == b.first_row &&
                      a.rows == b.rows && guess_.part == read_.part;
    const bool right = guess_.parts == read_.parts && (same || read_.parts == 0);
    if (!right) guess_ = read_;
    return right;
  }

 private:
  const PartHeader* address_;
  PartHeader guess_{}, read_{};
};

/// Leaves `partial` as it is, unless `wanted`. A branch would make each load wait for the one
/// before.
template <bool polled, int stats_offset, i64 values_offset>
PLAIT_INLINE void load_partial(Partial& partial, const PartRow& row, bool wanted) {
  float* to = partial.channels.values;
  // clang-format off
#define PLAIT_LOAD(load)                                                                          \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %8, 0; @p " load ".v2.f32 {%0, %1}, [%6 + %9];"     \
               " @p " load ".v4.f32 {%2, %3, %4, %5}, [%7 + %10];}"                               \
               : "+f"(partial.stats.shift), "+f"(partial.stats.sum), "+f"(to[0]), "+f"(to[1]),    \
                 "+f"(to[2]), "+f"(to[3])                                                         \
               : "l"(row.stats), "l"(row.values), "r"(wanted ? 1 : 0), "n"(stats_offset),         \
                 "n"(values_offset))
  // clang-format on
  if constexpr (polled) PLAIT_LOAD("ld.relaxed.gpu.global");
  if constexpr (!polled) PLAIT_LOAD("ld.global");
#undef PLAIT_LOAD
}

PLAIT_INLINE bool is_unwritten(const Partial& partial) {
  u32 highest = greater(bits_of(partial.stats.shift), bits_of(partial.stats.sum));
#pragma unroll
  for (const float value : partial.channels.values) highest = greater(highest, bits_of(value));
  return highest == unwritten;
}

/// Of a warp's lanes, `part_lanes` share each item's parts, and each requests `batch` of them for
/// each of `columns` items at a time.
template <Config c, int part_lanes, int batch, int columns = 1>
class Merger {
 public:
  /// Returns false, having written nothing, if the header was guessed wrong.
  template <class Header>
  static PLAIT_INLINE bool merge(const Params& p, Header& guess) {
    const PartHeader header = guess.header();
    const u32 items = header.tile.rows * c.heads * across;
    const int workers = header.parts - Header::idle_parts;
    const u32 step = c.warps * workers * width;
    u32 first = (warp_id() * workers + header.part - Header::idle_parts) * width;
#pragma unroll 1
    do {
      Item mine[columns];
#pragma unroll
      for (int i = 0; i < columns; ++i)
        mine[i] = item_at(p, header, Header::block(), first + i * step + lane_id() % width, items);
      guess.wait();
      if (first >= items) return guess.confirmed();
      Partial partials[columns][batch];
#pragma unroll
      for (int i = 0; i < columns; ++i) request(mine[i], partials[i]);
      if constexpr (c.polled) poll(mine, partials);
      if (!guess.confirmed()) return false;
#pragma unroll
      for (int i = 0; i < columns; ++i) finish(p, mine[i], partials[i]);
      first += columns * step;
    } while (first < items);
    return true;
  }

 private:
  static constexpr int width = warp_size / part_lanes;
  static constexpr u32 across = c.head_dim / Channels::count;

  // Four channels of a row.
  struct Item {
    PartRow from;  // This lane's first part.
    int parts;     // From that one on.
    Destination to;
  };

  static PLAIT_INLINE Item item_at(const Params& p, const PartHeader& header, int block, u32 index,
                                   u32 items) {
    const int part_lane = lane_id() / width;
    const int channel = static_cast<int>(index % across * Channels::count);
    const int head = static_cast<int>(index / across % c.heads);
    const int row = static_cast<int>(index / across / c.heads);
    const int slot = slot_of(block, header.part) - header.part + part_lane;
    const PartRow from = part_row(c, p, slot, head, row);
    const Destination to = destination_of<c>(p, place_of(c, header.tile, head, row), channel);
    const bool writes = index < items && part_lane == 0;
    return {{pin_register(from.values + channel), pin_register(from.stats)},
            pin_register(index < items ? header.parts - part_lane : 0),
            {pin_register(writes ? to.out : nullptr), pin_register(to.lse)}};
  }

  template <bool again = false, int i = 0>
  static PLAIT_INLINE void request(const Item& item, Partial (&partials)[batch]) {
    if constexpr (i < batch) {
      if (!again) partials[i] = {};
      load_partial<c.polled, sizeof(SoftmaxStats) * i * part_lanes,
                   c.part_bytes() * i * part_lanes>(
          partials[i], item.from, again ? is_unwritten(partials[i]) : i * part_lanes < item.parts);
      request<again, i + 1>(item, partials);
    }
  }

  // If the parts are long in coming, it waits for the first kernel after all.
  static PLAIT_INLINE void poll(const Item (&items)[columns], Partial (&partials)[columns][batch]) {
    constexpr int most_polls = 32;
#pragma unroll 1
    for (int polls = 1; polls <= most_polls; ++polls) {
      bool missing = false;
#pragma unroll
      for (int i = 0; i < columns * batch; ++i)
        missing |= is_unwritten(partials[i / batch][i % batch]);
      if (!__any_sync(whole_warp, missing)) return;
      if (polls == most_polls) wait_for_previous_kernel();
#pragma unroll
      for (int i = 0; i < columns; ++i) request<true>(items[i], partials[i]);
    }
  }

  static PLAIT_INLINE void finish(const Params& p, Item item, Partial (&partials)[batch]) {
    Partial sum = sum_of(partials);
#pragma unroll 1
    while (part_lanes == 16 && (item.parts -= part_lanes * batch) > 0) {
      item.from = {item.from.values + c.part_bytes() / 4 * part_lanes * batch,
                   item.from.stats + i64{part_lanes} * batch};
      if (c.polled) wait_for_previous_kernel();
      request(item, partials);
      sum = sum_of({sum, sum_of(partials)});
    }
    if constexpr (part_lanes > 1) {
      SoftmaxStats total{team_max<part_lanes, width>(sum.stats.shift), 0};
      const float factor = total.factor_for(sum.stats);
      total.sum = team_sum<part_lanes, width>(sum.stats.sum * factor);
#pragma unroll
      for (float& value : sum.channels.values) value = team_sum<part_lanes, width>(value * factor);
      sum.stats = total;
    }
    if (item.to.out != nullptr) write_output<c>(p, item.to, sum);
  }
};

template <Config c, class Header>
PLAIT_INLINE bool merge_as_guessed(const Params& p, Header& guess) {
  constexpr int half_a_tile = c.block_rows() * c.head_dim / Channels::count / 2;
  constexpr int columns = ceil_div(half_a_tile, c.threads());
  const int parts = guess.header().parts;
  if (parts == 0) {
    guess.wait();
    return guess.confirmed();
  }
  if (parts <= 2) return Merger<c, 1, 2, lesser(columns, 3)>::merge(p, guess);
  if (parts <= 5) return Merger<c, 1, 5, (columns > 2 ? 2 : 1)>::merge(p, guess);
  // Batches of nine let 16 lanes take a part from each of an H100's 132 multiprocessors at once.
  if (parts <= 10) return Merger<c, 2, 5>::merge(p, guess);
  if (parts <= 36) return Merger<c, 4, 9>::merge(p, guess);
  if (parts <= 72) return Merger<c, 8, 9>::merge(p, guess);
  return Merger<c, 16, 9>::merge(p, guess);
}

template <Config c>
PLAIT_INLINE void merge(const Params& p) {
  release_next_kernel();
  if constexpr (c.polled) {
    AnnouncedHeader header(p);
    merge_as_guessed<c>(p, header);
    if (grid_across() == 0) wait_for_previous_kernel();  // So that this kernel ends after it.
  } else {
    GuessedHeader guess(p, c.tile_rows());
#pragma unroll 1
    while (!merge_as_guessed<c>(p, guess)) {
    }
  }
}

}  // namespace plait::attention
