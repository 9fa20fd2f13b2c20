// out = softmax(scale * q . K) V, over the keys that each row sees.
//
// Bound by memory up to about 100 rows for each byte of a cache element, so the aim is never to
// stop reading. One block stays on each multiprocessor and takes an equal share of the batch
// (schedule.h). A few warps stream slices of K and V through a ring in shared memory (feed.cuh),
// and the first four or eight attend to them (attend.cuh): with mma.sync, or with wgmma if a tile
// has many rows. 8-bit numbers are widened to fp16, which is exact. Tiles that were split are
// finished by merge.cuh.
#pragma once

#include "ops/attention/paged_attention/attend.cuh"
#include "ops/attention/paged_attention/feed.cuh"
#include "ops/attention/paged_attention/scout.cuh"
#include "ops/attention/paged_attention/start.cuh"
#include "ops/attention/paged_attention/widen.cuh"

namespace plait::attention {

/// For all warps but the first, which goes straight for the lengths. A warp can set up only one
/// barrier at a time.
template <Config c>
PLAIT_INLINE void set_barriers_up(Shared<c>& shared) {
  constexpr int warps = c.all_warps();
  if (lane_id() != 0) return;
#pragma unroll 1
  for (int stage = warp_id() - 1; stage < c.stages; stage += warps - 1) {
    shared.stored.filled[stage].init(warp_size * c.crew());
    shared.stored.emptied[stage].init(Attender<c>::threads);
    if constexpr (c.staggered()) {
      shared.values.filled[stage].init(warp_size * c.crew());
      shared.values.emptied[stage].init(Attender<c>::threads);
    }
    if constexpr (c.wideners() > 0) {
      if (stage >= c.wide_stages()) continue;
      shared.widened.filled[stage].init(warp_size * c.wideners());
      shared.widened.emptied[stage].init(Attender<c>::threads);
    }
  }
  if constexpr (c.bulk) publish_barriers();
}

template <Config c>
PLAIT_INLINE void zero_unowned_rows(const Params& p) {
  constexpr int across = c.head_dim / Channels::count;
  p.batch.packing.for_unowned(static_cast<int>(grid_across()), p.sharing.blocks, [&](i64 token) {
#pragma unroll 1
    for (int i = thread_id(); i < p.cache.heads * c.group * across; i += Attender<c>::threads) {
      const Place place{0, static_cast<int>(token), i / across};
      write_output<c>(p, destination_of<c>(p, place, i % across * Channels::count), {});
    }
  });
}

/// With more than eight warps, an equal share of the registers is too few for those that attend.
template <Config c>
struct Registers {
  static constexpr int equal = 65536 / c.threads() / 8 * 8;
  static constexpr bool wide = (c.rows * c.padded_dim()) > 16 * 128;
  static constexpr int attending = wide ? 224 : lesser(equal + 40, 200);
  static constexpr int others =
      (equal * c.all_warps() - attending * c.warps) / greater(c.all_warps() - c.warps, 1);

  static PLAIT_INLINE void give_up() {
    if constexpr (c.all_warps() >= 12) change_registers<equal, others>();
  }
  static PLAIT_INLINE void take() {
    if constexpr (c.all_warps() >= 12) change_registers<equal, attending>();
  }
};

template <Config c>
PLAIT_INLINE void stream(const Params& p) {
  static_assert(sizeof(Shared<c>) <= c.shared_bytes());
  // A barrier tells only odd rounds from even, so a stage must always go to the same warps,
  // unless the stages fill in order, as the widened ones do.
  static_assert(c.stages % c.crews() == 0 && c.stages % (c.warps / c.least_team()) == 0);
  auto& ring = shared_in_register<Shared<c>>();
  if constexpr (c.bulk) {
    if (thread_id() == c.threads() - 1) {
      prefetch_map(p.k_map);
      prefetch_map(p.v_map);
    }
  }
  wait_for_previous_kernel();
  const Scout<c> scout(p);
  const StartFinder<c> finder(p);
  if (warp_id() > 0) set_barriers_up(ring);
  scout.prefetch(p);
  const Start start = finder.find(p, ring);

  const int warp = uniform_warp_id();
  if (c.wideners() > 0 && warp >= c.warps + c.feeders) {
    if constexpr (c.wideners() > 0) {
      Registers<c>::give_up();
      Widener<c> widener(ring, warp - c.warps - c.feeders);
      for_pieces(c, p, start, [&](const Piece& piece) { widener.widen(piece); });
    }
  } else if (warp >= c.warps) {
    Registers<c>::give_up();
    Feeder<c> feeder(p, ring, warp - c.warps);
    const int block = static_cast<int>(grid_across());
    const bool labels = thread_id() == Attender<c>::threads;
    if (labels) p.labels[label_of(block, 0)].parts = p.labels[label_of(block, 1)].parts = 0;
    for_pieces(c, p, start, [&](const Piece& piece) {
      feeder.feed(piece);
      if (labels && piece.label.parts > 1) {
        p.labels[label_of(block, piece.label.part)] = piece.label;
      }
    });
    // No sooner, or the merge's blocks pile up on whichever multiprocessors have room.
    release_next_kernel();
    commit_copies();
    wait_for_own_copies();
  } else {
    Registers<c>::take();
    Attender<c> attender(p, ring, warp);
    for_pieces(c, p, start, [&](const Piece& piece) { attender.attend(piece); });
    if (c.ragged) zero_unowned_rows<c>(p);
  }
}

}  // namespace plait::attention
