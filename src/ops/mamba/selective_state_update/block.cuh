// The frame of every algorithm: the order of a block's first loads, dependent launch, pad slots and
// rows that no sequence owns.
//
// A step is two memory latencies long at the least, since the slot must come before the state. All
// other loads are issued beside one of those two.
#pragma once

#include "ops/mamba/selective_state_update/operands.cuh"

namespace plait::ssu {

/// Calls `request(slot)`, which starts loading the state at that address without waiting, stages
/// the operands, then calls `update(tokens)`. For a pad slot it calls neither, and writes zeros.
template <Config c, class Request, class Update>
PLAIT_INLINE void run_block(const Params& p, const Block<c>& block, Operands<c>& operands,
                            Request request, Update update) {
  const bool exists = block.sequence < p.batch;
  i64 slot = no_slot;
  if (c.release_first && p.dependent) release_next_kernel();
  OperandLoads<c> loads;
  constexpr bool aimed_early = c.early && !c.ragged;
  if (c.early && exists) {
    slot = source_slot(c, p, block.sequence);
    if (aimed_early) {
      loads.aim(p, block, tokens_of(c, p, block.sequence), 0);
      loads.prefetch();
    }
    if (slot != no_slot) request(p.state.at(slot));
  }
  wait_for_previous_kernel();
  if (!c.release_first && p.dependent) release_next_kernel();

  if (exists) {
    if (!c.early) slot = source_slot(c, p, block.sequence);
    const Tokens tokens = tokens_of(c, p, block.sequence);
    const auto fetch = [&](int from) {
      if (!aimed_early || from > 0) loads.aim(p, block, tokens, from);
      loads.fetch();
    };
    if (!c.state_first) fetch(0);
    // The last warp routes the tokens, because the first one has the gates to evaluate.
    const int token = c.threads() - 1 - thread_id();
    const bool routes = token < greater(tokens.count, 1);
    TokenIndices indices{};
    if (routes) indices = read_token_indices(c, p, block.sequence, token);

    i64 zero_from = tokens.first;
    if (slot != no_slot) {
      if (!c.early) request(p.state.at(slot));
      if (c.state_first) fetch(0);
      loads.publish(p, operands);
#pragma unroll 1
      for (int from = loads.window; from < lesser(tokens.count, c.tokens); from += loads.window) {
        fetch(from);
        loads.publish(p, operands);
      }
      if (routes) operands.routes[token] = route_of(c, p, indices, slot, token, tokens.count);
      __syncthreads();  // From here on x has been read, so out may overwrite it.
      update(tokens);
      zero_from += tokens.count;
    }
#pragma unroll 1
    for (i64 t = zero_from; t < tokens.end; ++t) block.zero_output(p, t);
  }
  if (c.ragged) for_unowned_tokens(p, block.sequence, [&](i64 t) { block.zero_output(p, t); });
}

}  // namespace plait::ssu
