// The finish of a fused layer (params.h): y = norm(y, z), and the windows of B and C move on.
//
// A block owns one part of one sequence. A team of lanes takes each norm group of each token, and a
// thread each channel. Bound by latency, so all that can be is loaded before the step's outputs
// come.
#pragma once

#include "ops/common/layer/params.h"
#include "ops/conv/channel.cuh"
#include "ops/norm/team.cuh"

namespace plait::layer {

/// Moves on the windows of a part's channels of B and C.
template <auto c>
class SharedWindows {
 public:
  template <class P>
  PLAIT_INLINE void fetch(const P& p, int sequence, int part, const step::Tokens& tokens,
                          const conv::Source& source) {
    for_channels(p, sequence, part, [&](auto& channel, const Input& input) {
      channel.set_addresses(input.first + tokens.first * p.B.stride[1], p.B.stride[1],
                            tokens.count);
      channel.fetch();
      channel.fetch_past(p.pool, source, input.channel);
    });
  }

  template <class P>
  PLAIT_INLINE void store(const P& p, int sequence, int part, const conv::Source& source,
                          const conv::Targets& targets) {
    for_channels(p, sequence, part, [&](const auto& channel, const Input& input) {
      channel.template walk<true>(p, p.pool, source, targets, input.channel, [](auto...) {});
    });
  }

 private:
  static constexpr int turns = ceil_div(c.part_channels(), c.threads());

  // The last threads come first, as the first have the norm.
  template <class P, class Visit>
  PLAIT_INLINE void for_channels(const P& p, int sequence, int part, Visit visit) {
#pragma unroll
    for (int i = 0; i < turns; ++i) {
      const u32 item = i * c.threads() + (c.threads() - 1 - threadIdx.x);
      const u32 index = part * c.part_channels() + item;
      const auto group = static_cast<int>(index / (2 * c.dstate));
      if (item >= c.part_channels() || group >= p.groups) continue;
      visit(channels_[i],
            vector_input(c, p, sequence, group, index / c.dstate % 2, index % c.dstate));
    }
  }

  conv::Channel<c, c.conv> channels_[turns];
};

/// A team's norm group in one round of a part.
template <auto c>
struct NormItem {
  static constexpr int teams = c.threads() / c.norm.lanes;
  static constexpr int part_groups = c.part_rows() / c.norm.size;
  static constexpr int most_rounds = ceil_div(c.tokens * part_groups, teams);

  int token, row;  ///< `row` counts from the part's first.
  bool live;

  PLAIT_INLINE NormItem(int round, int count) {
    const u32 team = threadIdx.x / c.norm.lanes;
    const u32 item = round * teams + team;
    token = static_cast<int>(item / part_groups);
    row = static_cast<int>(item % part_groups) * c.norm.size;
    live = team < teams && token < count;
  }

  static PLAIT_INLINE bool in_use(int round, int count) {
    return round < most_rounds && round * teams < count * part_groups;
  }

  template <class P>
  PLAIT_INLINE char* out(const P& p, int sequence, const step::Tokens& tokens, int part) const {
    return p.out.at(sequence, tokens.first + token) +
           i64{part * c.part_rows() + row} * size_of(c.input);
  }
};

template <Config c>
PLAIT_INLINE void finish(const Params& p) {
  using Item = NormItem<c>;
  const int sequence = grid_item();
  const auto part = static_cast<int>(grid_across());
  if (p.dependent) release_next_kernel();
  if (sequence >= p.batch) return wait_for_previous_kernel();

  const conv::SourceIndices indices = conv::read_indices(c, p, sequence);
  const Indices::Raw state_slot = step::read_source(c, p, sequence);
  const step::Tokens tokens = step::tokens_of(c, p, sequence);
  conv::Targets targets;
  targets.read(c, p, sequence, tokens.count);
  const auto start = [&](const Item& item) {
    const int row = part * c.part_rows() + item.row;
    norm::Team<c.norm> team(item.live);
    team.fetch_factors(gate_at(c, p, sequence, tokens.first + item.token, row),
                       p.norm_weight.at(row / c.norm.size));
    return team;
  };
  Item item(0, tokens.count);
  norm::Team<c.norm> team = start(item);
  issue_loads_now();

  const conv::Source source = conv::source_of(c, p, p.pool, sequence, indices);
  const bool live =
      source.slot != no_slot && step::source_slot(c, p, sequence, state_slot) != no_slot;
  SharedWindows<c> windows;
  if (live) windows.fetch(p, sequence, part, tokens, source);
  issue_loads_now();
  wait_for_previous_kernel();
  if (!live) return;

  team.fetch_x(item.out(p, sequence, tokens, part));
  issue_loads_now();
  windows.store(p, sequence, part, source, targets);
#pragma unroll 1
  for (int round = 1; c.norm.gated || c.norm.normed; ++round) {
    team.take();
    team.finish(item.out(p, sequence, tokens, part), p.eps, &shared<float>());
    if (!Item::in_use(round, tokens.count)) break;
    if (c.norm.lanes > warp_size) __syncthreads();
    item = Item(round, tokens.count);
    team = start(item);
    team.fetch_x(item.out(p, sequence, tokens, part));
  }
}

}  // namespace plait::layer
