// Barriers between some of a block's warps.
#pragma once

#include "device/grid.cuh"

namespace plait {

/// An mbarrier, in shared memory. A phase ends when all its arrivals and expected bytes have come.
class Barrier {
 public:
  PLAIT_INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  PLAIT_INLINE void arrive() {
    asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(address())
                 : "memory");
  }

  PLAIT_INLINE void arrive(int times) {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(times) : "memory");
#else
    for (int i = 0; i < times; ++i) arrive();
#endif
  }

  /// Arrives once this thread's `copy_chunk` calls have landed.
  PLAIT_INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  /// For bulk copies, so sm_90 and later.
  PLAIT_INLINE void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  /// Waits for the end of phase number `phase`, counted from 0.
  PLAIT_INLINE void wait(int phase) {
    u32 ended = 0;
    while (ended == 0) {
      asm volatile(
#if __CUDA_ARCH__ >= 900
          "{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2;"
#else
          "{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2;"
#endif
          " selp.b32 %0, 1, 0, p;}"
          : "=r"(ended)
          : "r"(address()), "r"(phase & 1)
          : "memory");
    }
  }

  PLAIT_INLINE u32 address() const { return shared_address(&state_); }

 private:
  u64 state_;
};

/// `__syncthreads` for a fixed set of `threads`, which has the number `id` (1 to 15) to itself.
template <int id, int threads>
PLAIT_INLINE void sync_threads() {
  asm volatile("barrier.sync %0, %1;" ::"n"(id), "n"(threads) : "memory");
}

template <int threads>
PLAIT_INLINE void sync_threads_as(int id) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "n"(threads) : "memory");
}

/// Counts towards the `threads` of barrier `id`, and does not wait.
template <int threads>
PLAIT_INLINE void arrive_at(int id) {
  asm volatile("barrier.arrive %0, %1;" ::"r"(id), "n"(threads) : "memory");
}

/// As `sync_threads_as`, and returns whether any thread gave a true `vote`.
template <int threads>
PLAIT_INLINE bool sync_threads_and_vote(int id, bool vote) {
  u32 any = vote ? 1 : 0;
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %0, 0; barrier.red.or.aligned.pred p, %1, %2, p; selp.b32 %0, "
      "1, 0, p;}"
      : "+r"(any)
      : "r"(id), "n"(threads)
      : "memory");
  // So that ptxas knows a branch on it is uniform.
  return __any_sync(whole_warp, any != 0);
}

}  // namespace plait
