// The frame of every algorithm: the order of a block's first loads, dependent launch, pad slots and
// rows that no sequence owns.
//
// A step is two memory latencies long at the least, since the slot must come before the state. All
// other loads, and all address arithmetic, happen during one of those two.
#pragma once

#include "ops/mamba/selective_state_update/operands.cuh"

namespace plait::ssu {

/// Calls `aim()`, for arithmetic that does not need the slot; `request(slot's byte offset)`, which
/// starts loading the state without waiting; and once the operands are staged, `update(tokens)`.
/// For a pad slot it calls neither of the last two, and writes zeros.
template <Config c, class Aim, class Request, class Update>
PLAIT_INLINE void run_block(const Params& p, const Block<c>& block, Operands<c>& operands, Aim aim,
                            Request request, Update update) {
  const bool exists = block.sequence < p.batch;
  constexpr bool aimed_early = c.early && !c.ragged;
  OperandLoads<c> loads;
  i64 slot = no_slot;

  if (c.release_first && p.dependent) release_next_kernel();
  if (c.early && exists) {
    const Indices::Raw source = read_source(c, p, block.sequence);
    issue_loads_now();
    if (aimed_early) {
      loads.aim(p, block, tokens_of(c, p, block.sequence), 0);
      loads.prefetch();
    }
    aim();
    slot = source_slot(c, p, block.sequence, here(source));
    if (slot != no_slot) request(slot * p.state.stride[0]);
  }
  wait_for_previous_kernel();
  if (!c.release_first && p.dependent) release_next_kernel();

  if (exists) {
    const Indices::Raw source = c.early ? Indices::Raw{} : read_source(c, p, block.sequence);
    const Tokens tokens = tokens_of(c, p, block.sequence);
    issue_loads_now();
    // The last warp routes the tokens, because the first one has the gates to evaluate.
    const int token = c.threads() - 1 - thread_id();
    const bool routes = token < greater(tokens.count, 1);
    TokenIndices indices{};
    const auto fetch_first_window = [&] {
      if (!aimed_early) loads.aim(p, block, tokens, 0);
      loads.fetch();
      if (routes) indices = read_token_indices(c, p, block.sequence, token);
      issue_loads_now();
    };
    if (!c.state_first) fetch_first_window();
    if (!c.early) {
      aim();
      slot = source_slot(c, p, block.sequence, here(source));
    }

    i64 zero_from = tokens.first;
    if (slot != no_slot) {
      if (!c.early) request(slot * p.state.stride[0]);
      issue_loads_now();
      if (c.state_first) fetch_first_window();
      loads.publish(p, operands);
#pragma unroll 1
      for (int from = loads.window; from < lesser(tokens.count, c.tokens); from += loads.window) {
        loads.aim(p, block, tokens, from);
        loads.fetch();
        loads.publish(p, operands);
      }
      if (routes) {
        indices = {here(indices.destination), here(indices.snapshot_row), here(indices.parent)};
        operands.routes[token] = route_of(c, p, indices, slot, token, tokens.count);
      }
      __syncthreads();  // From here on x has been read, so out may overwrite it.
      update(tokens);
      zero_from += tokens.count;
    }
#pragma unroll 1
    for (i64 t = zero_from; t < tokens.end; ++t) block.zero_output(p, t);
  }
  if (c.ragged) p.packing.for_unowned(block.sequence, [&](i64 t) { block.zero_output(p, t); });
}

}  // namespace plait::ssu
