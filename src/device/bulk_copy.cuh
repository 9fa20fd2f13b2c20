// The copy engine of sm_90 and later, without tensor maps, and the barriers it signals.
// Addresses and sizes are multiples of 16 bytes.
#pragma once

#include "core/base.h"

namespace plait {

PLAIT_INLINE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

/// Orders this thread's writes to shared memory before the copy engine's later accesses.
PLAIT_INLINE void fence_for_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Lives in shared memory. A phase ends when all its arrivals and expected bytes have come.
class Barrier {
 public:
  PLAIT_INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  PLAIT_INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  /// Waits for the end of phase number `phase`, counted from 0.
  PLAIT_INLINE void wait(int phase) {
    u32 ended = 0;
    while (ended == 0) {
      asm volatile(
          "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
          " selp.b32 %0, 1, 0, p;}"
          : "=r"(ended)
          : "r"(address()), "r"(phase & 1)
          : "memory");
    }
  }

  [[nodiscard]] PLAIT_INLINE u32 address() const { return shared_address(&state_); }

 private:
  u64 state_;
};

/// Global to shared. The barrier must be expecting the bytes.
PLAIT_INLINE void bulk_load(void* to, const char* from, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(barrier.address())
      : "memory");
}

/// Shared to global.
PLAIT_INLINE void bulk_store(char* to, const void* from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to),
               "r"(shared_address(from)), "r"(bytes)
               : "memory");
}

/// Waits until this thread's bulk stores have read their sources, which may then be reused.
PLAIT_INLINE void drain_bulk_stores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace plait
