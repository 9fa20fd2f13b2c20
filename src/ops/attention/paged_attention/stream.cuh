// out = softmax(scale * q . K) V, over the keys that each row sees.
//
// A row is one query head of one token. A tile is some rows of one sequence, and takes its keys in
// slices of 16 to 64, with an online softmax.
//
// Bound by memory up to about 100 rows for each byte of a cache element, so it must never stop
// reading. The kernel is persistent: each multiprocessor has one block, which owns an equal share
// of the batch's slices (schedule.h). Producer warps stream K and V through a ring in shared memory
// (producer.cuh) to four or eight consumer warps (consumer.cuh), which use mma.sync, or wgmma if a
// tile has many rows. 8-bit numbers are widened to fp16, which is exact. Tiles that were split by
// keys are finished by merge.cuh. On Hopper, prefill.cuh takes calls with long queries.
#pragma once

#include "ops/attention/paged_attention/consumer.cuh"
#include "ops/attention/paged_attention/prefetch.cuh"
#include "ops/attention/paged_attention/producer.cuh"
#include "ops/attention/paged_attention/start.cuh"
#include "ops/attention/paged_attention/widen.cuh"

namespace plait::attention {

/// For all warps but the first, which goes straight for the lengths. A warp can set up only one
/// barrier at a time.
template <Config c>
PLAIT_INLINE void init_barriers(Shared<c>& shared) {
  constexpr int warps = c.all_warps();
  if (lane_id() != 0) return;
#pragma unroll 1
  for (int stage = warp_id() - 1; stage < c.stages; stage += warps - 1) {
    shared.stored.full[stage].init(warp_size * c.slice_producers());
    shared.stored.empty[stage].init(Consumer<c>::threads);
    if constexpr (c.separate_kv()) {
      shared.values.full[stage].init(warp_size * c.slice_producers());
      shared.values.empty[stage].init(Consumer<c>::threads);
    }
    if constexpr (c.wideners() > 0) {
      if (stage >= c.wide_stages()) continue;
      shared.widened.full[stage].init(warp_size * c.wideners());
      shared.widened.empty[stage].init(Consumer<c>::threads);
    }
  }
  if (c.polled && warp_id() == warps - 1) shared.announced.init(warp_size);
  if constexpr (c.bulk) fence_barrier_init();
}

/// For a merge that polls, a warp of its own writes the block's headers and marks its parts as
/// unwritten. That is visible everywhere before the merge can start, or a part be written.
template <Config c>
PLAIT_INLINE void announce_parts(const Params& p, Shared<c>& shared, const Start& start,
                                 int block) {
  if (lane_id() == 0) p.headers[header_of(block, 1)].parts = 0;
  for_pieces(c, p, start, block, [&](const Piece& piece) {
    const PartHeader& header = piece.header;
    if (header.parts == 1) return;
    if (lane_id() == 0 && header.part > 0) p.headers[header_of(block, 1)] = header;
    const int slot = slot_of(block, header.part);
    constexpr int across = c.head_dim / Channels::count;
#pragma unroll 1
    for (int head = 0; head < c.heads; ++head) {
      auto* values = reinterpret_cast<Chunk*>(part_row(c, p, slot, head, 0).values);
#pragma unroll 4
      for (int i = lane_id(); i < header.tile.rows * across; i += warp_size)
        values[i] = {unwritten, unwritten, unwritten, unwritten};
#pragma unroll 1
      for (int row = lane_id(); row < header.tile.rows; row += warp_size)
        *part_row(c, p, slot, head, row).stats = {float_of(unwritten), float_of(unwritten)};
    }
  });
  fence_for_device();
  shared.announced.arrive();
}

/// With more than eight warps, an equal share of the registers is too few for the consumers.
template <Config c>
struct Registers {
  static constexpr int equal = 65536 / c.threads() / 8 * 8;
  static constexpr bool wide = (c.rows * c.padded_dim()) > 16 * 128;
  static constexpr int attending = wide ? 224 : lesser(equal + 40, 200);
  static constexpr int others =
      (equal * c.all_warps() - attending * c.warps) / greater(c.all_warps() - c.warps, 1);

  static PLAIT_INLINE void give_up() {
    if constexpr (c.all_warps() >= 12) set_max_registers<equal, others>();
  }
  static PLAIT_INLINE void take() {
    if constexpr (c.all_warps() >= 12) set_max_registers<equal, attending>();
  }
};

template <Config c>
PLAIT_INLINE void stream(const Params& p) {
  static_assert(sizeof(Shared<c>) <= c.shared_bytes());
  // A barrier tells only odd phases from even, so a stage must always go to the same warps,
  // unless the stages fill in order, as the widened ones do.
  static_assert(c.stages % c.producer_groups() == 0 && c.stages % (c.warps / c.least_team()) == 0);
  auto& ring = shared_in_register<Shared<c>>();
  if constexpr (c.bulk) {
    if (thread_id() == c.threads() - 1) {
      prefetch_map(p.k_map);
      prefetch_map(p.v_map);
    }
  }
  wait_for_previous_kernel();
  const L2Prefetcher<c> prefetcher(p);
  const StartFinder<c> finder(p);
  if (warp_id() > 0) init_barriers(ring);
  prefetcher.prefetch(p);
  finder.find(p, ring);
  const Start start = ring.start;
  const int block = static_cast<int>(grid_across());

  const int warp = uniform_warp_id();
  if (c.polled && warp == c.all_warps() - 1) {
    announce_parts(p, ring, start, block);
  } else if (c.wideners() > 0 && warp >= c.warps + c.producers) {
    if constexpr (c.wideners() > 0) {
      Registers<c>::give_up();
      Widener<c> widener(ring, warp - c.warps - c.producers);
      for_pieces(c, p, start, block, [&](const Piece& piece) { widener.widen(piece); });
    }
  } else if (warp >= c.warps) {
    Registers<c>::give_up();
    Producer<c> producer(p, ring, warp - c.warps);
    const bool writes_headers = !c.polled && thread_id() == Consumer<c>::threads;
    if (writes_headers)
      p.headers[header_of(block, 0)].parts = p.headers[header_of(block, 1)].parts = 0;
    for_pieces(c, p, start, block, [&](const Piece& piece) {
      producer.load(piece);
      if (writes_headers && piece.header.parts > 1) {
        p.headers[header_of(block, piece.header.part)] = piece.header;
      }
    });
    if (c.polled) ring.announced.wait(0);
    // No sooner, or the merge's blocks pile up on whichever multiprocessors have room.
    release_next_kernel();
    commit_copies();
    wait_for_own_copies();
  } else {
    Registers<c>::take();
    Consumer<c> consumer(p, ring, warp);
    for_pieces(c, p, start, block, [&](const Piece& piece) { consumer.attend(piece); });
    if (c.ragged) zero_unowned_rows<c, Consumer<c>::threads>(p, thread_id());
  }
}

}  // namespace plait::attention
