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

namespace plait::attention {

/// The pages of a share are known only after the lengths, so meanwhile the blocks bring in the
/// table.
PLAIT_INLINE void prefetch_page_table(const Params& p) {
  if (p.table_lines == 0) return;
  const u32 line = thread_id() * p.blocks + grid_across();
  const u32 sequence = line / p.table_lines;
  if (sequence >= static_cast<u32>(p.batch.packing.sequences)) return;
  prefetch_line(p.batch.page_table.view.at(sequence) + line % p.table_lines * 128L);
}

/// Every block sums all sequences' costs for itself; each thread has a run of them.
template <Config c>
PLAIT_INLINE Start find_start(const Params& p, Shared<c>& shared) {
  const int sequences = p.batch.packing.sequences;
  const int run = ceil_div(sequences, c.threads());
  const int first = lesser(thread_id() * run, sequences);
  const int end = lesser(first + run, sequences);
  const auto cost_of = [&](int i) { return load_of(c, p, p.batch.sequence(c.ragged, i)).total(); };
  i64 mine = 0;
#pragma unroll 1
  for (int i = first; i < end; ++i) mine += cost_of(i);
  i64 before = running_sum(mine);
  if (lane_id() == warp_size - 1) shared.warp_costs[warp_id()] = before;
  if (thread_id() == 0) shared.start = {1, 0, sequences};
  __syncthreads();

  before -= mine;
  i64 total = 0;
#pragma unroll
  for (int warp = 0; warp < c.warps + c.feeders; ++warp) {
    total += shared.warp_costs[warp];
    if (warp < warp_id()) before += shared.warp_costs[warp];
  }
  const i64 share = share_of(p, total);
  const i64 begin = grid_across() * share;
  if (begin >= before && begin < before + mine) {
    int sequence = first;
#pragma unroll 1
    for (; sequence + 1 < end; ++sequence) {
      const i64 cost = cost_of(sequence);
      if (begin < before + cost) break;
      before += cost;
    }
    shared.start = {share, before, sequence};
  }
  __syncthreads();
  return shared.start;
}

template <Config c>
PLAIT_INLINE void zero_unowned_rows(const Params& p) {
  constexpr int across = c.head_dim / Partial::channels;
  p.batch.packing.for_unowned(static_cast<int>(grid_across()), p.blocks, [&](i64 token) {
#pragma unroll 1
    for (int i = thread_id(); i < p.cache.heads * c.group * across; i += Attender<c>::threads) {
      write_output<c>(p, {0, static_cast<int>(token), i / across}, i % across * Partial::channels,
                      {});
    }
  });
}

template <Config c>
PLAIT_INLINE void stream(const Params& p) {
  static_assert(sizeof(Shared<c>) <= c.shared_bytes());
  // A barrier tells only odd rounds from even, so a stage must always go to the same warps.
  static_assert(c.stages % c.feeders == 0 && c.stages % (c.warps / c.heads) == 0);
  auto& ring = shared_in_register<Shared<c>>();
  const int block = static_cast<int>(grid_across());
  if (const int stage = c.threads() - 1 - thread_id(); stage < c.stages) {
    ring.filled[stage].init(warp_size);
    ring.emptied[stage].init(Attender<c>::threads);
    if constexpr (c.bulk) {
      if (stage < 2) prefetch_map(stage == 0 ? p.k_map : p.v_map);
      fence_for_copy_engine();
    }
  }
  prefetch_page_table(p);
  wait_for_previous_kernel();
  release_next_kernel();
  if (thread_id() == 0) p.labels[2L * block].parts = p.labels[2 * block + 1].parts = 0;
  const Start start = find_start(p, ring);

  // Twelve warps start with 168 registers each, too few for some tiles' outputs.
  constexpr bool crowded = c.warps == 8 && c.feeders == 4;
  if (warp_id() >= c.warps) {
    if constexpr (crowded) change_registers<168, 56>();
    Feeder<c> feeder(p, ring);
    for_pieces(c, p, start, block, [&](const Piece& piece) { feeder.feed(piece); });
    wait_for_own_copies();
  } else {
    if constexpr (crowded) change_registers<168, 224>();
    Attender<c> attender(p, ring);
    for_pieces(c, p, start, block, [&](const Piece& piece) { attender.attend(piece); });
    if (c.ragged) zero_unowned_rows<c>(p);
  }
}

}  // namespace plait::attention
