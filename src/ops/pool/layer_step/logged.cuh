// A layer's step on slots with a log (layout.h): convolution, recurrence, gate and norm.
//
// A probe is a token's C, or in the delta rule its q or k. With S the stored state,
//
//   read(probe) = path * (total * S . probe + sum over e of later[e] * (key[e] . probe) * value[e])
//                 + sum over the token's ancestors s of between[s] * (key[s] . probe) * value[s]
//
// where `total`, `later`, `path` and `between` are the decays on the way. Mamba's y is read(C), and
// the delta rule's value is beta * (v - read(k)) and its y read(q). So S is only multiplied, as it
// is stored, on tensor cores, and each further token is two more columns of that product. A probe
// is two bytes or two 16-bit floats, which are columns too.
//
// A block owns a few heads of one group, or a part of one head, for one sequence. Its state goes to
// shared memory while it does the rest, with a barrier after each stage:
//
//   1. the convolution and the gates                  convolution.cuh, gates.cuh
//   2. the probes, and their scores against the keys  probes.cuh; for KDA first channel_decays.cuh
//   3. a warp to every 16 rows                        rows.cuh
//   4. the gate and the norm                          output.cuh
//   5. if the log is full, its older entries go to S  fold.cuh
#pragma once

#include "ops/pool/layer_step/channel_decays.cuh"
#include "ops/pool/layer_step/convolution.cuh"
#include "ops/pool/layer_step/fold.cuh"
#include "ops/pool/layer_step/gates.cuh"
#include "ops/pool/layer_step/output.cuh"
#include "ops/pool/layer_step/probes.cuh"
#include "ops/pool/layer_step/rows.cuh"
#include "ops/pool/layer_step/stage.cuh"

namespace plait::pool::step {

/// A sequence's indices, all requested before any is waited for.
template <auto c>
class Sequence {
 public:
  PLAIT_INLINE explicit Sequence(const Block<c>& b) {
    const Params& p = b.p;
    if (!exists(b)) return;
    if (p.slots.view.data != nullptr) slot_ = p.slots.read(b.sequence);
    if (is_packed(p)) {
      first_ = p.packing.offsets.read(b.sequence);
      end_ = p.packing.offsets.read(b.sequence + 1);
    }
    if (c.tree && lane_id() < p.most) parent_ = p.parents.read(b.sequence, lane_id());
  }

  /// Returns whether the block has work. Only then is it opened.
  PLAIT_INLINE bool open(Block<c>& b) const {
    const Params& p = b.p;
    const i64 given = p.slots.value(pin_register(slot_));
    const i64 slot =
        p.slots.view.data == nullptr ? b.sequence : live_slot(given, p.pool_slots, p.pad_slot_id);
    b.drafts.count = p.most;
    if (is_packed(p)) {
      const auto offset = [&](Indices::Raw raw) {
        const i64 offset = p.packing.offsets.value(pin_register(raw));
        const auto tokens = static_cast<u32>(p.packing.tokens);
        if (offset >> 32 != 0) return offset < 0 ? 0 : tokens;
        return lesser(static_cast<u32>(offset), tokens);
      };
      b.first_token = offset(first_);
      b.drafts.count = clamped(static_cast<int>(offset(end_) - b.first_token), 0, p.most);
    }
    if constexpr (c.tree) {
      const u64 bits =
          lane_id() < p.most ? Drafts::parent_bits(p.parents.value(parent_), lane_id()) : 0;
      b.drafts.parents = __reduce_or_sync(whole_warp, static_cast<u32>(bits)) |
                         u64{__reduce_or_sync(whole_warp, static_cast<u32>(bits >> 32))} << 32;
    }
    if (!exists(b) || slot == no_slot) b.drafts.count = 0;
    b.open(static_cast<u32>(slot));
    return b.drafts.count > 0;
  }

  /// Zeroes the rows of tokens that are not run.
  static PLAIT_INLINE void zero_others(const Block<c>& b) {
    const Packing& packing = b.p.packing;
    const auto sequence = static_cast<int>(b.sequence);
    const auto zero = [&](i64 token) { Output<c>::zero(b, static_cast<u32>(token)); };
    if (is_packed(b.p)) packing.for_unowned(sequence, zero);
    if (!exists(b)) return;
    const auto [first, end] = packing.span(sequence);
    for (i64 token = first + b.drafts.count; token < end; ++token) zero(token);
  }

 private:
  static PLAIT_INLINE bool exists(const Block<c>& b) {
    return static_cast<int>(b.sequence) < b.p.packing.sequences;
  }

  Indices::Raw slot_{}, first_{}, end_{}, parent_{};
};

/// The first stage. Returns whether the block has work.
///
/// Each of the slot, the cursor and the log needs the one before, and all else is requested in
/// their shadows. Small loads go before the state, which they would otherwise queue behind; but a
/// block that folds has the most left to do.
template <auto c>
PLAIT_INLINE bool load_and_convolve(Block<c>& b) {
  const Sequence<c> sequence(b);
  Convolution<c> convolution(b);
  HeadGates<c> head_gates;
  ChannelGates<c> channel_gates;
  convolution.for_fetched([&](auto& channels) { channels.fetch_weights(b); });
  head_gates.fetch_weights(b);
  channel_gates.fetch_weights(b);
  init_barriers(b);
  issue_loads_now();
  if (!sequence.open(b)) return false;

  const u32 cursor = load_bits<DType::int32>(b.tile_cursor(0));
  Scales<c> scales;
  scales.fetch(b);
  Output<c>::join_cluster(b);
  issue_loads_now();

  b.cursor = Cursor::of(c, uniform(pin_register(cursor)), 0);
  const bool state_last = size_of(c.state) == 1 && !b.p.early && !b.folds();
  if (b.folds()) request_state(b);
  if (c.planes && b.folds()) prefetch_low_plane(b);
  convolution.for_fetched([&](auto& channels) { channels.fetch_past(b); });
  head_gates.fetch_log(b);
  request_log(b);
  if (!b.folds() && !state_last) request_state(b);

  if (b.p.early) wait_for_previous_kernel();
  convolution.for_fetched([&](auto& channels) { channels.fetch_tokens(b); });
  head_gates.fetch_tokens(b);
  channel_gates.fetch_tokens(b);
  request_factors(b);
  if (state_last) request_state(b);
  commit_copies();
  issue_loads_now();

  scales.write(b);
  convolution.run(b);
  head_gates.run(b);
  channel_gates.run(b);
  wait_for_own_copies();
  return true;
}

/// Once every thread has read the old one. The last warp has the least to do then.
template <auto c>
PLAIT_INLINE void move_cursors(const Block<c>& b) {
  for_turns<c.block_tiles(), c.threads()>(
      c.threads() - 1 - thread_id(), [&](int /*turn*/, int tile) {
        const Cursor next = b.cursor.after(c, b.tokens(), b.drafts.live(c.tree));
        Floats<2>{{next.word(), next.path}}.store(b.tile_cursor(tile));
      });
}

template <Config c>
PLAIT_INLINE void logged(const Params& p) {
  static_assert(sizeof(Shared<c>) <= c.shared_bytes());
  Block<c> b(p);
  Shared<c>& s = b.shared;
  if (!p.early) wait_for_previous_kernel();
  if (p.dependent) release_next_kernel();
  if (!load_and_convolve(b)) {
    wait_for_previous_kernel();
    return Sequence<c>::zero_others(b);
  }
  __syncthreads();

  move_cursors(b);
  if constexpr (c.per_channel) {
    decay_keys(s);
    decay_probes(b);
    __syncthreads();
  }
  prepare_probes(b);
  __syncthreads();

  if constexpr (c.bulk) s.state_loaded.wait(0);
  run_rows(b);
  __syncthreads();

  Output<c>::write(b);
  if (is_packed(p)) Sequence<c>::zero_others(b);
  if (b.folds()) {
    b.memory.state = s.state_address;
    b.memory.scales = s.scales_address;
    Fold<c>::run(b);
  }
}

}  // namespace plait::pool::step
