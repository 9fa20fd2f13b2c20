// Clusters of blocks, on sm_90 and later.
#pragma once

#include "device/barrier.cuh"

namespace plait {

/// The two halves of a barrier of the whole cluster. It orders no memory access, but for a
/// `Barrier::init` that `fence_barrier_init` followed.
PLAIT_INLINE void arrive_in_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
PLAIT_INLINE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// Where this block's `pointer` lies in the shared memory of the cluster's block `rank`.
PLAIT_INLINE u32 address_in_block(const void* pointer, int rank) {
  u32 address = 0;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

/// Stores two floats in another block, and counts their bytes at a Barrier of that block.
PLAIT_INLINE void send_pair(u32 address, float first, float second, u32 barrier) {
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ == 0  // It has no st.async.
  asm volatile(
      "st.shared::cluster.v2.f32 [%0], {%1, %2};"
      "fence.acq_rel.cluster;"
      "mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [%3], 8;" ::"r"(address),
      "f"(first), "f"(second), "r"(barrier)
      : "memory");
#else
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::
          "r"(address),
      "f"(first), "f"(second), "r"(barrier)
      : "memory");
#endif
}

/// Arrives at another block's Barrier, which is then to expect `bytes` more.
PLAIT_INLINE void arrive_in_block(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier),
               "r"(bytes)
               : "memory");
}

/// As `send_pair`, for a multiple of 16 bytes of this block's shared memory, by TMA.
PLAIT_INLINE void send_in_bulk(u32 address, const void* from, int bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, "
      "[%3];" ::"r"(address),
      "r"(shared_address(from)), "r"(bytes), "r"(barrier)
      : "memory");
}

}  // namespace plait
