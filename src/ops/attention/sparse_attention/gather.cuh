// out = softmax(scale * q . K) V * sigmoid(gate), over each token's own runs.
//
// A tile is up to 16 neighbouring tokens, whose query heads of one KV head fill up to 128 rows.
// Neighbours select much the same runs, so the tile attends to their union, and masks for each row
// the keys that are not its own. One token is bound by memory, and a full tile by the tensor cores.
//
// A block owns a tile, or one part of its union (unit.cuh). All threads list the union (union.cuh).
// Then one warpgroup gathers it, a slice at a time (producer.cuh), for one or two that attend
// (consumer.cuh). Tiles that were split are finished by merge.cuh.
#pragma once

#include "ops/attention/sparse_attention/consumer.cuh"
#include "ops/attention/sparse_attention/producer.cuh"
#include "ops/attention/sparse_attention/union.cuh"

namespace plait::sparse {

/// A warp can set up only one barrier at a time.
template <Config c>
PLAIT_INLINE void init_barriers(Shared<c>& shared) {
  if (lane_id() != 0) return;
#pragma unroll 1
  for (u32 i = warp_id(); i < 4 * c.stages; i += c.threads() / warp_size) {
    auto& ring = i % 2 == 0 ? shared.key_barriers : shared.value_barriers;
    const bool full = i % 4 < 2;
    (full ? ring.full : ring.empty)[i / 4].init(full ? Producer<c>::arrivals() : c.consumers());
  }
}

/// Brings a tile's rows of q or of the gate into L2, by `threads` threads.
template <Config c, int bytes, int threads>
PLAIT_INLINE void prefetch_rows(const View<4>& view, const Unit& unit) {
  constexpr u32 lines = ceil_div(bytes, 128);
#pragma unroll 1
  for (u32 i = threadIdx.x % threads; i < unit.tile.tokens * c.group * lines; i += threads) {
    prefetch_line(unit.row_in<c>(view, i / lines) + i % lines * 128L);
  }
}

/// A weight of zero does not stop a value that is NaN or infinite. So if the tile's results are not
/// finite, it is taken again for each token alone, with zeros for the others' keys.
///
/// Producers and consumers both run this, so that they meet at its barriers. `attend` takes a mask
/// of tokens, and `store` and `write` a range of rows.
template <Config c, class Attend, class IsFinite, class Store, class Write>
PLAIT_INLINE void for_passes(const Unit& unit, Attend attend, IsFinite is_finite, Store store,
                             Write write) {
  constexpr int barrier = 1;
  const int tokens = uniform(unit.tile.tokens);
  const bool whole = uniform(unit.parts.value) == 1;
#pragma unroll 1
  for (int alone = -1; alone < tokens; ++alone) {
    const auto result = attend(alone < 0 ? ~0U : 1U << alone);
    if (tokens > 1 || whole) {
      const bool poisoned = alone < 0 && tokens > 1 && !is_finite(result);
      if (sync_threads_and_vote<c.threads()>(barrier, poisoned)) continue;
    }
    const int first = greater(alone, 0) * c.group;
    const int end = (alone < 0 ? tokens : alone + 1) * c.group;
    store(result, first, end);
    if (whole) {
      sync_threads<barrier, c.threads()>();
      write(first, end);
    }
    if (alone < 0) return;
    sync_threads<barrier, c.threads()>();
  }
}

/// A word of each line of the parameters, which would otherwise miss the constant cache in turn.
PLAIT_INLINE u32 touch_parameters(const Params& p) {
  const auto* words = reinterpret_cast<const u32*>(&p);
  constexpr int last = sizeof(Params) / 4 - 1;
  return words[lesser(16 * warp_id(), last)] ^ words[lesser(16 * (warp_id() + 8), last)];
}

/// Likewise of the start of a row of the page table, for L1. A prefetch would reach only L2.
PLAIT_INLINE u32 touch_page_table(const Params& p, int sequence) {
  const int column = 8 * thread_id();
  if (column >= p.cache.page_size.quotient(p.batch.capacity)) return 0;
  return load_bits<DType::int32>(p.batch.page_table.view.at(sequence, column));
}

template <Config c>
PLAIT_INLINE void gather(const Params& p) {
  // Three warpgroups start with an equal share of the registers, which is too few for consumers.
  constexpr bool shares_registers = c.warpgroups > 1;
  auto& memory = shared_in_register<Shared<c>>();
  const u32 parameter = touch_parameters(p);
  wait_for_previous_kernel();
  Unit unit = find_unit<c>(p, static_cast<int>(grid_across()), false);
  if (uniform(unit.tile.tokens) == 0) return;

  RunUnion<c> runs(p, memory, unit);
  const u32 entry = touch_page_table(p, unit.tile.sequence.index);
  issue_loads_now();
  if constexpr (c.warpgroups > 1)
    prefetch_rows<c, c.head_dim * size_of(c.query), c.threads()>(p.q, unit);
  init_barriers(memory);
  RunUnion<c>::clear(p, memory);
  unit.tile.wait_for_length(p.batch);
  const int listed = runs.list();
  const int slices = uniform(greater(ceil_div(listed * p.batch.run_length.value, c.slice), 1));
  memory.touched[thread_id()] = static_cast<u8>(parameter ^ entry);

  if (const int warp = uniform_warp_id(); warp >= Consumer<c>::warps) {
    if constexpr (shares_registers) set_max_registers<168, 56>();
    Producer<c> producer(p, memory, unit, listed);
    const auto load = [&](u32 tokens) {
      producer.load(slices, tokens);
      release_next_kernel();
      if (c.gate != DType::none && unit.parts.value == 1) {
        prefetch_rows<c, 2 * c.value_dim, Producer<c>::threads>(p.gate, unit);
      }
      commit_copies();
      wait_for_own_copies();
      return true;
    };
    const auto idle = [](auto... /*arguments*/) {};
    for_passes<c>(
        unit, load, [](bool finite) { return finite; }, idle, idle);
  } else {
    if constexpr (shares_registers) set_max_registers<168, 224>();
    Consumer<c> consumer(p, memory, unit, warp);
    using Result = typename Consumer<c>::Result;
    for_passes<c>(
        unit, [&](u32 /*tokens*/) { return consumer.attend(slices); },
        [](const Result& result) { return Consumer<c>::is_finite(result); },
        [&](const Result& result, int first, int end) { consumer.store(result, first, end); },
        [&](int first, int end) { consumer.write_rows(first, end); });
  }
}

}  // namespace plait::sparse
