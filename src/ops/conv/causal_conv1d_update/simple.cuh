// y = silu(bias + weight . (the latest inputs)), for one token or a sequence's drafts.
//
// Bound by latency: the slot, then the window. A thread owns one channel of one sequence and moves
// single elements, so either memory order of x and of the state will do.
#pragma once

#include "device/grid.cuh"
#include "ops/conv/causal_conv1d_update/params.h"
#include "ops/conv/channel.cuh"

namespace plait::conv_update {

template <Config c>
PLAIT_INLINE void simple(const Params& p) {
  const int sequence = grid_item();
  const int index = static_cast<int>(grid_across()) * Config::threads() + thread_id();
  const bool exists = sequence < p.batch && index < p.filter.channels;
  conv::Channel<c, c.conv> channel;
  conv::Taps<c.conv> taps;
  conv::Source source{};
  const auto request = [&](const conv::SourceIndices& indices) {
    source = conv::source_of(c, p, p.pool, sequence, indices);
    if (source.slot != no_slot) channel.fetch_past(p.pool, source, index);
  };
  taps.set_addresses(p.filter, index);
  if (c.early && exists) {
    taps.prefetch();
    request(conv::read_indices(c, p, sequence));
  }
  wait_for_previous_kernel();
  if (p.dependent) release_next_kernel();

  const auto zero = [&](i64 token) {
    store_bits<c.conv.input>(p.out.at(sequence, token, index), 0);
  };
  if (exists) {
    const auto indices = c.early ? conv::SourceIndices{} : conv::read_indices(c, p, sequence);
    const step::Tokens tokens = step::tokens_of(c, p, sequence);
    taps.fetch();
    channel.set_addresses(p.x.at(sequence, tokens.first, index), p.x.stride[1], tokens.count);
    channel.fetch();
    conv::Targets targets;
    targets.read(c, p, sequence, tokens.count);
    if (!c.early) request(indices);

    const bool live = source.slot != no_slot;
    if (live) {
      channel.template walk<true>(
          p, p.pool, source, targets, index, [&](int t, const auto& past, float x) {
            store_float<c.conv.input>(p.out.at(sequence, tokens.first + t, index), taps(past, x));
          });
    }
#pragma unroll 1
    for (i64 token = tokens.first + (live ? tokens.count : 0); token < tokens.end; ++token)
      zero(token);
  }
  if (c.ragged && index < p.filter.channels) p.packing.for_unowned(sequence, zero);
}

}  // namespace plait::conv_update
