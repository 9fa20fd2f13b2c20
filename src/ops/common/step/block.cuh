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

/// Calls `set_addresses()`, for arithmetic that does not need the slot; `request(slot)`, which
/// starts loading the state without waiting; `follow_up()`, which may wait, once no other load can
/// be issued; and when the operands are staged, `update(tokens)`. For a pad slot it only sets
/// addresses, and writes zeros.
template <auto c, class P, class Rule, class Io, class SetAddresses, class Request, class Update,
          class FollowUp = NoFollowUp>
PLAIT_INLINE void run_block(const P& p, const Block<c>& block, Staged<c, Rule, Io>& staged,
                            SetAddresses set_addresses, Request request, Update update,
                            FollowUp follow_up = {}) {
  const bool exists = block.sequence < p.batch;
  constexpr bool addressed_early = c.early && !c.ragged;
  Io io;
  typename Rule::Gates gates;
  StagingPass<c> pass{};
  i64 slot = no_slot;

  const auto set_pass_addresses = [&] {
    io.set_addresses(p, block, pass);
    gates.set_addresses(p, block, pass);
  };
  const auto fetch = [](auto&... operand) { (operand.fetch(), ...); };
  const auto read_slots = [&] {
    const Indices::Raw source = read_source(c, p, block.sequence);
    io.read_slot(p, block.sequence);
    return source;
  };
  const auto resolve = [&](Indices::Raw source) {
    set_addresses();
    slot =
        io.filter_slot(p, block.sequence, source_slot(c, p, block.sequence, pin_register(source)));
  };
  const auto request_states = [&] {
    request(slot);
    io.request(p, block);
  };

  if (c.release_first && p.dependent) release_next_kernel();
  io.start(staged.io);
  if (c.early && exists) {
    const Indices::Raw source = read_slots();
    issue_loads_now();
    if (addressed_early) {
      const auto prefetch = [](auto&... operand) { (operand.prefetch(), ...); };
      pass.tokens = tokens_of(c, p, block.sequence);
      set_pass_addresses();
      io.for_operands(p, pass, prefetch);
      gates.for_operands(pass, prefetch);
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
    const Tokens tokens = pass.tokens = tokens_of(c, p, block.sequence);
    issue_loads_now();
    // The last warp routes the tokens, because earlier ones have the rows and the gates.
    const int token = c.threads() - 1 - thread_id();
    const bool routes = token < greater(tokens.count, 1);
    TokenIndices indices{};
    const auto fetch_first_pass = [&] {
      if (!addressed_early) set_pass_addresses();
      io.for_operands(p, pass, fetch);
      gates.for_operands(pass, fetch);
      if (routes) indices = read_token_indices(c, p, block.sequence, token);
      issue_loads_now();
    };
    if (!c.state_first) fetch_first_pass();
    if (!c.early) resolve(source);

    i64 zero_from = tokens.first;
    if (slot != no_slot) {
      if (!c.early) request_states();
      issue_loads_now();
      if (c.state_first) fetch_first_pass();
      if (!c.early) follow_up();
      gates.store_staged(p, pass, staged);
      io.store_staged(p, block, pass, staged);
#pragma unroll 1
      for (pass.from = pass.size; pass.from < lesser(tokens.count, c.tokens);
           pass.from += pass.size) {
        if (Io::multi_pass) io.set_addresses(p, block, pass);
        if (Io::multi_pass) io.for_operands(p, pass, fetch);
        gates.set_addresses(p, block, pass);
        gates.for_operands(pass, fetch);
        gates.store_staged(p, pass, staged);
        if (Io::multi_pass) io.store_staged(p, block, pass, staged);
      }
      if (routes) {
        indices = {pin_register(indices.destination), pin_register(indices.snapshot_row),
                   pin_register(indices.parent)};
        staged.routes[token] = route_of(c, p, indices, slot, token, tokens.count);
      }
      __syncthreads();  // From here on x has been read, so out may overwrite it.
      update(tokens);
      io.finish(p, block, tokens, staged.io);
      zero_from += tokens.count;
    }
#pragma unroll 1
    for (i64 t = zero_from; t < tokens.end; ++t) block.zero_output(p, t);
  }
  if (c.ragged) p.packing.for_unowned(block.sequence, [&](i64 t) { block.zero_output(p, t); });
}

}  // namespace plait::step
