// The frame of every recurrent step: the order of a block's first loads, dependent launch, pad
// slots and rows that no sequence owns.
//
// A step is two memory latencies long at the least, since the slot must come before the state. All
// other loads, and all address arithmetic, happen during one of those two.
#pragma once

#include "ops/common/step/operands.cuh"

namespace plait::step {

struct NoFollowUp {
  PLAIT_INLINE void operator()() const {}
};

/// Calls `aim()`, for arithmetic that does not need the slot; `request(slot)`, which starts loading
/// the state without waiting; `follow_up()`, which may wait, once no other load can be issued;
/// and when the operands are staged, `update(tokens)`. For a pad slot it only aims, and writes
/// zeros.
template <auto c, class P, class Rule, class Ends, class Aim, class Request, class Update,
          class FollowUp = NoFollowUp>
PLAIT_INLINE void run_block(const P& p, const Block<c>& block, Staged<c, Rule, Ends>& staged,
                            Aim aim, Request request, Update update, FollowUp follow_up = {}) {
  const bool exists = block.sequence < p.batch;
  constexpr bool aimed_early = c.early && !c.ragged;
  Ends ends;
  typename Rule::Gates gates;
  Window<c> window{};
  i64 slot = no_slot;

  const auto aim_window = [&] {
    ends.aim(p, block, window);
    gates.aim(p, block, window);
  };
  const auto fetch = [](auto&... operand) { (operand.fetch(), ...); };
  const auto read_slots = [&] {
    const Indices::Raw source = read_source(c, p, block.sequence);
    ends.read_slot(p, block.sequence);
    return source;
  };
  const auto resolve = [&](Indices::Raw source) {
    aim();
    slot = ends.admit(p, block.sequence, source_slot(c, p, block.sequence, here(source)));
  };
  const auto request_states = [&] {
    request(slot);
    ends.request(p, block);
  };

  if (c.release_first && p.dependent) release_next_kernel();
  ends.start(staged.ends);
  if (c.early && exists) {
    const Indices::Raw source = read_slots();
    issue_loads_now();
    if (aimed_early) {
      const auto prefetch = [](auto&... operand) { (operand.prefetch(), ...); };
      window.tokens = tokens_of(c, p, block.sequence);
      aim_window();
      ends.for_operands(p, window, prefetch);
      gates.for_operands(window, prefetch);
    }
    resolve(source);
    if (slot != no_slot) {
      request_states();
      follow_up();
    }
  }
  wait_for_previous_kernel();
  if (!c.release_first && p.dependent) release_next_kernel();

  if (exists) {
    const Indices::Raw source = c.early ? Indices::Raw{} : read_slots();
    const Tokens tokens = window.tokens = tokens_of(c, p, block.sequence);
    issue_loads_now();
    // The last warp routes the tokens, because earlier ones have the rows and the gates.
    const int token = c.threads() - 1 - thread_id();
    const bool routes = token < greater(tokens.count, 1);
    TokenIndices indices{};
    const auto fetch_first_window = [&] {
      if (!aimed_early) aim_window();
      ends.for_operands(p, window, fetch);
      gates.for_operands(window, fetch);
      if (routes) indices = read_token_indices(c, p, block.sequence, token);
      issue_loads_now();
    };
    if (!c.state_first) fetch_first_window();
    if (!c.early) resolve(source);

    i64 zero_from = tokens.first;
    if (slot != no_slot) {
      if (!c.early) request_states();
      issue_loads_now();
      if (c.state_first) fetch_first_window();
      if (!c.early) follow_up();
      gates.publish(p, window, staged);
      ends.publish(p, block, window, staged);
#pragma unroll 1
      for (window.from = window.size; window.from < lesser(tokens.count, c.tokens);
           window.from += window.size) {
        if (Ends::windowed) ends.aim(p, block, window);
        if (Ends::windowed) ends.for_operands(p, window, fetch);
        gates.aim(p, block, window);
        gates.for_operands(window, fetch);
        gates.publish(p, window, staged);
        if (Ends::windowed) ends.publish(p, block, window, staged);
      }
      if (routes) {
        indices = {here(indices.destination), here(indices.snapshot_row), here(indices.parent)};
        staged.routes[token] = route_of(c, p, indices, slot, token, tokens.count);
      }
      __syncthreads();  // From here on x has been read, so out may overwrite it.
      update(tokens);
      ends.finish(p, block, tokens, staged.ends);
      zero_from += tokens.count;
    }
#pragma unroll 1
    for (i64 t = zero_from; t < tokens.end; ++t) block.zero_output(p, t);
  }
  if (c.ragged) p.packing.for_unowned(block.sequence, [&](i64 t) { block.zero_output(p, t); });
}

}  // namespace plait::step
