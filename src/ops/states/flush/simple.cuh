// base = base and the log's live entries (ops/common/step/log.h);  log = empty
//
// Bound by memory. A warp owns one tile. A slot whose log is empty is not touched.
#pragma once

#include "ops/common/step/fold.cuh"
#include "ops/states/flush/params.h"

namespace plait::flush_log {

template <Config c>
PLAIT_INLINE void simple(const Params& p) {
  static_assert(sizeof(step::LogMemory<c>) <= c.shared_bytes() && c.tiles == 1);
  const step::Block<c> block;
  wait_for_previous_kernel();
  if (p.dependent) release_next_kernel();
  if (block.sequence >= p.batch) return;
  const i64 slot = source_slot(c, p, block.sequence, read_source(c, p, block.sequence));
  if (slot == no_slot) return;

  step::Log<c> log(block, shared<step::LogMemory<c>>());
  log.request(p, slot,
              c.accepted ? accepted_drafts(c.path, p.accepted, p.path, block.sequence) : 0);
  log.follow_cursor();
  step::StateTile<c> tile;
  const bool empty = log.cursor().live == 0;
  if (!empty) step::TileSource<c>(p, block).request(p, slot, tile);
  step::Log<c>::share_entries();

  for (int row = thread_id(); row < c.block_rows(); row += c.threads()) {
    const step::Place place = block.place(row);
    if (place.rows > 0) log.store_cursor(place, 0);
  }
  if (empty) return;
  if constexpr (c.per_channel_log) log.accumulate_decays();
  step::Fold<c>(log, warp_id()).into(p, block, slot, tile);
}

}  // namespace plait::flush_log
