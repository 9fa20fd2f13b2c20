// Keeps some of a slot's drafts. Compiled for host and device.
//
// Live entries have no gaps between them, and neither have the convolution's past inputs. So the
// accepted drafts of a tree move to the front of the step's, and in a chain only the cursors
// change.
#pragma once

#include "core/drafts.h"
#include "ops/pool/verb_params.h"

namespace plait::pool::accept {

using Config = Upkeep;

struct Params : Requests {
  Format format;
  Indices counts;
  Path path;
  i64 group_bytes;
  int block_groups;  ///< All of a slot's have the same cursor.
};
static_assert(sizeof(Params) <= 4096);

PLAIT_INLINE void accept_in_groups(const Params& p, int request, int layer, int block) {
  const Layout& s = p.format.layout;
  const i64 slot = p.format.slot(p.slots, request);
  if (slot == no_slot) return;
  char* log = p.memory[layer].log + slot * p.format.strides.log +
              i64{block} * p.block_groups * p.group_bytes;
  const auto for_groups = [&](int words, auto visit) {
    for (int group = 0; group < p.block_groups; ++group)
      for_thread(words, [&](int i) { visit(log + group * p.group_bytes, i); });
  };
  const auto* words = reinterpret_cast<const u32*>(log);
  Cursor cursor = Cursor::of(s, words[0], words[1]);
  if (cursor.drafts == 0) return;

  const u32 all = (1U << cursor.drafts) - 1;
  const u32 live = cursor.path & all;
  const u32 kept =
      greater(accepted_drafts(p.path.columns > 0, p.counts, p.path, request) & all, 1U);
  // As it was before those drafts.
  cursor.count = greater(cursor.count - count_ones(live), 0);
  cursor.oldest = wrapped(cursor.oldest + s.ring_columns() - count_ones(live), s.ring_columns());

  // A thread has the same words of each, and none moves backwards, so none is lost on the way.
  const auto move = [&](int to, int from, int bytes) {
    for_groups(bytes / 4, [&](char* part, int i) {
      reinterpret_cast<u32*>(part + to)[i] = reinterpret_cast<const u32*>(part + from)[i];
    });
  };
  int place = 0;
  for (int token = 0; token < cursor.drafts; ++token) {
    if ((kept >> token & 1) == 0) continue;
    const int rank = rank_of(token, live);
    if (rank != place) {
      move(cursor.entry_at(s, cursor.count + place), cursor.entry_at(s, cursor.count + rank),
           s.entry_bytes());
      move(cursor.column_at(s, s.history + place), cursor.column_at(s, s.history + rank),
           s.column_bytes());
    }
    ++place;
  }

  const Cursor next{lesser(cursor.count + place, s.length),           cursor.first, 0,
                    wrapped(cursor.oldest + place, s.ring_columns()), true,         0};
  Workers::sync_block();
  for_groups(s.group_tiles(),
             [&](char* part, int tile) { reinterpret_cast<u64*>(part)[tile] = next.word(); });
}

}  // namespace plait::pool::accept
