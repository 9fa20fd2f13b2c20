// out = softmax(scale * q . K) V, over the keys that each row sees.
//
// Bound by memory up to about 100 rows for each byte of a cache element, so the aim is never to
// stop reading. One block stays on each multiprocessor and takes an equal share of the batch
// (schedule.h). Its last warps stream slices of K and V through a ring in shared memory (feed.cuh);
// the others attend to them with mma.sync (attend.cuh), widening 8-bit numbers to fp16 in
// registers, which is exact. Tiles that were split are finished by merge.cuh.
#pragma once

#include "ops/attention/paged_attention/attend.cuh"
#include "ops/attention/paged_attention/feed.cuh"
#include "ops/attention/paged_attention/widen.cuh"

namespace plait::attention {

/// For all warps but the first, which goes straight for the lengths. A warp can set up only one
/// barrier at a time.
template <Config c>
PLAIT_INLINE void prepare(const Params& p, Shared<c>& shared) {
  constexpr int warps = c.all_warps();
  if (lane_id() != 0) return;
  if (c.bulk && warp_id() >= warps - 2) prefetch_map(warp_id() % 2 == 0 ? p.k_map : p.v_map);
#pragma unroll 1
  for (int stage = warp_id() - 1; stage < c.stages; stage += warps - 1) {
    shared.stored.filled[stage].init(warp_size * c.crew());
    shared.stored.emptied[stage].init(Attender<c>::threads);
    if constexpr (c.wideners() > 0) {
      if (stage >= c.wide_stages()) continue;
      shared.widened.filled[stage].init(warp_size * c.wideners());
      shared.widened.emptied[stage].init(Attender<c>::threads);
    }
  }
  if constexpr (c.bulk) publish_barriers();
}

/// Memory would be idle while the blocks find their shares. So meanwhile some warps each bring one
/// of the sequences' first granules into L2, for whichever block turns out to need it.
template <Config c>
class Scout {
 public:
  explicit PLAIT_INLINE Scout(const Params& p) {
    const int scout = c.all_warps() - 1 - warp_id();
    if (!c.bulk || scout >= p.scouts) return;
    const int index = scout * p.blocks + static_cast<int>(grid_across());
    const int granule_index = p.scouted_heads.quotient(index);
    const int sequence = p.scouted_sequences.remainder(granule_index);
    head_ = p.scouted_heads.remainder(index) * c.heads;
    key_ = p.scouted_sequences.quotient(granule_index) * granule;
    if (key_ >= p.batch.capacity) return;
    length_ = p.batch.lengths.read(sequence);
    entry_ = p.batch.page_table.read(sequence, p.cache.page_size.quotient(key_));
  }

  PLAIT_INLINE void prefetch(const Params& p) const {
    if constexpr (c.bulk) {
      if (lane_id() != 0 || key_ >= p.batch.lengths.value(here(length_))) return;
      const int page = static_cast<int>(entry_.low);  // The map ignores one outside the pool.
#pragma unroll
      for (int line = 0; line < c.lines(); line += c.box_lines()) {
        const PageBoxPlace place{page, p.cache.page_size.remainder(key_), head_, line};
        page_box_prefetch(p.k_map, place);
        page_box_prefetch(p.v_map, place);
      }
    }
  }

 private:
  Indices::Raw length_{}, entry_{};
  int head_ = 0, key_ = 0;
};

/// Every block sums all sequences' costs for itself; each thread has a run of them.
template <Config c>
PLAIT_INLINE Start find_start(const Params& p, Shared<c>& shared) {
  const int sequences = p.batch.packing.sequences;
  const int run = static_cast<int>(ceil_div<u32>(sequences, c.threads()));
  Sequence first{thread_id() * run, 0, 0, 0};
  const Scout<c> scout(p);
  if (first.index < sequences) first = sequence_of(c, p, first.index);
  scout.prefetch(p);
  const int end = lesser(first.index + run, sequences);
  i64 cost = first.index < end ? load_of(c, p, first).total : 0;
  i64 mine = cost;
#pragma unroll 1
  for (int i = first.index + 1; i < end; ++i) mine += load_of(c, p, sequence_of(c, p, i)).total;

  const int warps = run == 1 ? ceil_div(sequences, warp_size) : c.all_warps();
  i64 before = sequences > 1 ? running_sum(mine) : mine;
  i64 total = __shfl_sync(whole_warp, before, sequences > 1 ? warp_size - 1 : 0);
  before -= mine;
  if (warps > 1) {
    if (lane_id() == 0) shared.warp_costs[warp_id()] = total;
    __syncthreads();
    total = 0;
#pragma unroll
    for (int warp = 0; warp < c.all_warps(); ++warp) {
      total += shared.warp_costs[warp];
      if (warp < warp_id()) before += shared.warp_costs[warp];
    }
  }
  const i64 share = share_of(p, total);
  i64 skipped = grid_across() * share - before;
  if (thread_id() == 0 && skipped >= total) shared.start.sequence.index = sequences;
  if (skipped >= 0 && skipped < mine) {
#pragma unroll 1
    while (skipped >= cost) {
      skipped -= cost;
      first = sequence_of(c, p, first.index + 1);
      cost = load_of(c, p, first).total;
    }
    shared.start = {share, skipped, first};
  }
  __syncthreads();
  return shared.start;
}

template <Config c>
PLAIT_INLINE void zero_unowned_rows(const Params& p) {
  constexpr int across = c.head_dim / Channels::count;
  p.batch.packing.for_unowned(static_cast<int>(grid_across()), p.blocks, [&](i64 token) {
#pragma unroll 1
    for (int i = thread_id(); i < p.cache.heads * c.group * across; i += Attender<c>::threads) {
      write_output<c>(p, {0, static_cast<int>(token), i / across}, i % across * Channels::count,
                      {});
    }
  });
}

/// With more than eight warps, an equal share of the registers is too few for those that attend.
template <Config c>
struct Registers {
  static constexpr int equal = 65536 / c.threads() / 8 * 8;
  static constexpr int attending = c.wideners() > 0                    ? 168
                                   : c.rows* c.padded_dim() > 16 * 128 ? 224
                                                                       : 200;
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
  if (warp_id() > 0) prepare(p, ring);
  wait_for_previous_kernel();
  const Start start = find_start(p, ring);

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
    for_pieces(c, p, start, [&](const Piece& piece) { feeder.feed(piece); });
    // No sooner, or the merge's blocks pile up on whichever multiprocessors have room.
    release_next_kernel();
    wait_for_own_copies();
  } else {
    Registers<c>::take();
    if (thread_id() == 0)
      p.labels[2L * grid_across()].parts = p.labels[2 * grid_across() + 1].parts = 0;
    Attender<c> attender(p, ring, warp);
    for_pieces(c, p, start, [&](const Piece& piece) { attender.attend(piece); });
    if (c.ragged) zero_unowned_rows<c>(p);
  }
}

}  // namespace plait::attention
