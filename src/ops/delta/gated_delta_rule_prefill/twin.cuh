// Two blocks of one head need the same T and M, so as a cluster they take turns at the solve. Each
// has a courier: one thread that sends its block's results, and says when it is done with the
// other's.
//
// Even chunks are the first block's. They have the first place of Solved in both blocks.
#pragma once

#include "device/bulk_copy.cuh"
#include "device/cluster.cuh"
#include "ops/delta/gated_delta_rule_prefill/gates.cuh"

namespace plait::delta_prefill {

/// It lives in shared memory.
template <Config c>
class Twin {
 public:
  static PLAIT_INLINE u32 rank() { return c.twinned ? grid_across() % 2 : 0; }

  /// By every thread, and before `wait_for_cluster`.
  PLAIT_INLINE void init() {
    if (thread_id() == warp_size) {
      delivered_.init(1);
      vacated_.init(1);
      publish_barriers();
    }
    __syncwarp();
    arrive_in_cluster();
  }

  PLAIT_INLINE void wait_for_solution(const Cursor<c>& cursor, u32 chunk) {
    const bool own = chunk % 2 == rank();
    (own ? cursor->mixed : delivered_).wait(own ? cursor.lap() : static_cast<int>(chunk / 2));
  }

  /// Until the other block is done with a chunk that this one solved.
  PLAIT_INLINE void wait_for_place(u32 chunk) { vacated_.wait(static_cast<int>(chunk / 2)); }

  PLAIT_INLINE void run_courier(RingMemory<c>& ring, const Solved<c>& solved, u32 chunks) {
    static_assert(c.solvers == 1 && c.solved_places() == 2 && c.stages % 2 == 0);
    const int other = 1 - static_cast<int>(rank());
    const u32 delivered = address_in_block(&delivered_, other);
    const auto send = [&](const void* from, int bytes) {
      send_in_bulk(address_in_block(from, other), from, bytes, delivered);
    };
#pragma unroll 1
    for (u32 chunk = rank(); chunk <= chunks; chunk += 2) {
      if (chunk < chunks) {
        const Cursor<c> own(ring, chunk);
        own->mixed.wait(own.lap());
        arrive_in_block(delivered, sizeof solved.panels[0] + Gates::solved_bytes);
        send(own->gates[0].recall, Gates::solved_bytes);
        send(solved.panels[rank()], sizeof solved.panels[0]);
      }
      if (chunk > 0) {
        const Cursor<c> received(ring, chunk - 1);
        received->done.wait(received.lap());
        arrive_in_block(address_in_block(&vacated_, other), 0);
      }
    }
    // The block's memory must outlast what the other reads from it and writes to it.
    if (chunks > rank()) wait_for_place(chunks - 1 - rank());
  }

 private:
  Barrier delivered_, vacated_;
};

}  // namespace plait::delta_prefill
