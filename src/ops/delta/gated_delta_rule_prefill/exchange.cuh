// Two blocks of one head need the same T and M, so as a cluster they solve alternate chunks. In
// each, one thread sends the block's results through distributed shared memory, and signals when
// the block is done with the other's.
//
// Even chunks are the first block's. They have the first buffer of Solved in both blocks.
#pragma once

#include "device/bulk_copy.cuh"
#include "device/cluster.cuh"
#include "ops/delta/gated_delta_rule_prefill/gates.cuh"

namespace plait::delta_prefill {

/// It lives in shared memory.
template <Config c>
class ClusterExchange {
 public:
  static PLAIT_INLINE u32 rank() { return c.clustered ? grid_across() % 2 : 0; }

  /// By every thread, and before `wait_for_cluster`.
  PLAIT_INLINE void init() {
    if (thread_id() == warp_size) {
      received_full_.init(1);
      sent_empty_.init(1);
      fence_barrier_init();
    }
    __syncwarp();
    arrive_in_cluster();
  }

  PLAIT_INLINE void wait_for_solution(const Stage<c>& stage, u32 chunk) {
    const bool own = chunk % 2 == rank();
    (own ? stage->matrices_full : received_full_)
        .wait(own ? stage.phase() : static_cast<int>(chunk / 2));
  }

  /// Until the other block is done with a chunk that this one solved.
  PLAIT_INLINE void wait_for_empty_buffer(u32 chunk) {
    sent_empty_.wait(static_cast<int>(chunk / 2));
  }

  PLAIT_INLINE void run_sender(RingMemory<c>& ring, const Solved<c>& solved, u32 chunks) {
    static_assert(c.solvers == 1 && c.solved_buffers() == 2 && c.stages % 2 == 0);
    const int other = 1 - static_cast<int>(rank());
    const u32 peer_full = address_in_block(&received_full_, other);
    const auto send = [&](const void* from, int bytes) {
      send_in_bulk(address_in_block(from, other), from, bytes, peer_full);
    };
#pragma unroll 1
    for (u32 chunk = rank(); chunk <= chunks; chunk += 2) {
      if (chunk < chunks) {
        const Stage<c> own(ring, chunk);
        own->matrices_full.wait(own.phase());
        arrive_in_block(peer_full, sizeof solved.panels[0] + Gates::solved_bytes);
        send(own->gates[0].k_factor, Gates::solved_bytes);
        send(solved.panels[rank()], sizeof solved.panels[0]);
      }
      if (chunk > 0) {
        const Stage<c> received(ring, chunk - 1);
        received->empty.wait(received.phase());
        arrive_in_block(address_in_block(&sent_empty_, other), 0);
      }
    }
    // The block's memory must outlast what the other reads from it and writes to it.
    if (chunks > rank()) wait_for_empty_buffer(chunks - 1 - rank());
  }

 private:
  Barrier received_full_, sent_empty_;
};

}  // namespace plait::delta_prefill
