// Shares a batch's queries among the CPU's threads, whichever sequences they belong to.
#pragma once

#include "ops/attention/runs.h"

namespace plait::attention {

/// Calls `visit(sequence, first, end)` for each sequence's queries among tokens `begin` to `end` of
/// `all_tokens()`. Its `first` and `end` count from the sequence's first query.
template <class Visit>
void for_sequences_among(const RunBatch& batch, i64 begin, i64 end, Visit visit) {
  const bool ragged = batch.ragged();
  for (int i = ragged ? 0 : static_cast<int>(begin / batch.tokens); i < batch.packing.sequences;
       ++i) {
    const Sequence s = batch.sequence(ragged, i);
    const i64 start = ragged ? s.first_token : i64{i} * batch.tokens;
    if (!ragged && start >= end) return;
    const auto within = [&](i64 token) {
      return static_cast<int>(clamped<i64>(token - start, 0, s.tokens));
    };
    if (within(begin) < within(end)) visit(s, within(begin), within(end));
  }
}

}  // namespace plait::attention
