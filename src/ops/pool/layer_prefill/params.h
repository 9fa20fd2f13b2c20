// The work on slots before and after a prefill's scan, and on an interleaved projection before its
// convolution. Compiled for host and device.
//
// The scan takes float states. So those of an integer format go through fp32 copies in the
// workspace, where sequence i has row i * (1 + checkpoints), and its checkpoints the next ones.
#pragma once

#include "core/packing.h"
#include "ops/pool/slot.h"

namespace plait::pool::prefill {

using Config = Upkeep;

struct Slots {
  Format format, copies;
  Memory memory, copy_memory;  ///< The copies' is null if the scan takes the pool's own states.
  Indices slots, resumes, checkpoint_offsets, checkpoint_slots;
  int* rows;  ///< Of the copies, for the scan: -1 for a pad, or a checkpoint that is not wanted.
  int sequences, checkpoints;
  bool after;

  constexpr int items() const { return sequences * (1 + checkpoints); }
};

/// Before the scan, a slot that it reads is settled, and one that it only writes loses its log.
PLAIT_INLINE void prepare_head(const Slots& p, int item, int index, Scratch& scratch) {
  const int sequence = item / (1 + p.checkpoints);
  const int checkpoint = item % (1 + p.checkpoints) - 1;
  const i64 own = p.format.slot(p.slots, sequence);
  i64 slot = own;
  if (checkpoint >= 0 && own != no_slot) {
    slot = p.checkpoint_offsets(sequence, checkpoint) > 0
               ? p.format.slot(p.checkpoint_slots, sequence, checkpoint)
               : no_slot;
    if (slot == own) slot = no_slot;
  }
  const bool copied = p.copy_memory.state != nullptr;
  if (copied && index == 0 && !p.after)
    for_thread(1, [&](int) { p.rows[item] = slot == no_slot ? -1 : item; });
  if (slot == no_slot) return;

  const Head head(p.format, p.memory, slot, index);
  const Head copy = copied ? Head(p.copies, p.copy_memory, item, index) : head;
  if (p.after) return copy.fold_into(head, {}, scratch);
  if (checkpoint >= 0 || (p.resumes.view.data != nullptr && !p.resumes.flag(sequence)))
    return head.set_cursor({});
  head.settle_into(copy, head, scratch);
}

/// Each part goes from [token, group] with gaps, to a row of its own in `to`.
struct Gather {
  struct Part {
    View<3> from;  ///< [sequence, token, group]
    View<1> to;
    int bytes;  ///< For each group.
  };

  Part parts[6];
  int tokens, groups;
  bool aligned;  ///< The first four parts are whole chunks of 16 bytes.
};

struct alignas(16) Sixteen {
  u32 words[4];
};

PLAIT_INLINE void gather_token(const Gather& p, int token) {
  for (int i = 0; i < 6; ++i) {
    const Gather::Part& part = p.parts[i];
    const auto copy = [&]<class Unit>() {
      const int units = part.bytes / static_cast<int>(sizeof(Unit));
      for_thread(p.groups * units, [&](int n) {
        reinterpret_cast<Unit*>(part.to.at(token))[n] =
            reinterpret_cast<const Unit*>(part.from.at(0, token, n / units))[n % units];
      });
    };
    const bool wide = p.aligned && i < 4;
    wide ? copy.template operator()<Sixteen>() : copy.template operator()<u16>();
  }
}

/// Without a slot a sequence outputs zeros, whatever its z holds.
struct Pads {
  Packing packing;
  Indices slots;
  i64 pool_slots, pad_slot_id;
  View<1> out;
  int bytes;
};

PLAIT_INLINE void zero_pads(const Pads& p, int sequence, int worker, int workers) {
  const auto zero = [&](i64 token) {
    if (token % workers == worker)
      for_thread(p.bytes / 2, [&](int n) { reinterpret_cast<u16*>(p.out.at(token))[n] = 0; });
  };
  p.packing.for_unowned(sequence, zero);
  if (sequence >= p.packing.sequences || p.slots.view.data == nullptr) return;
  if (live_slot(p.slots(sequence), p.pool_slots, p.pad_slot_id) != no_slot) return;
  const auto [first, end] = p.packing.span(sequence);
  for (i64 token = first; token < end; ++token) zero(token);
}

}  // namespace plait::pool::prefill
