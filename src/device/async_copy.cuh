// Copies from global to shared memory, thread by thread, on any architecture.
#pragma once

#include "device/memory.cuh"

namespace plait {

/// If not, a copy is complete when it returns.
template <int alignment>
inline constexpr bool copies_are_asynchronous = alignment >= 4;

/// Starts copying the first `bytes` of a chunk, in pieces of `alignment`; the rest becomes zero.
/// `fallback` is any aligned address, and is not read.
template <int alignment>
PLAIT_INLINE void copy_chunk(u32 to, const char* from, int bytes, const char* fallback) {
  if constexpr (copies_are_asynchronous<alignment>) {
#pragma unroll
    for (int offset = 0; offset < 16; offset += alignment) {
      const char* source = offset < bytes ? from + offset : fallback;
      const int size = offset < bytes ? alignment : 0;
      if constexpr (alignment == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(source),
                     "r"(size)
                     : "memory");
      } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to + offset),
                     "l"(source), "r"(size), "n"(alignment)
                     : "memory");
      }
    }
  } else {
    store_shared_chunk(to, load_chunk<alignment>(from, bytes));
  }
}

/// As `copy_chunk<16>` of all or nothing, with a `cache_policy`. Without `live`, `from` is not
/// read.
///
/// Any run-time term of `to` that is the same on all lanes must be `not_uniform`: ptxas would keep
/// it in a uniform register, and then emit an illegal instruction.
PLAIT_INLINE void copy_chunk_with_policy(u32 to, const char* from, bool live, u64 policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to),
               "l"(from), "r"(live ? 16 : 0), "l"(policy)
               : "memory");
}

/// One word, or an aligned pair.
template <int count>
PLAIT_INLINE void copy_words(u32 to, const char* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(4 * count)
               : "memory");
}

/// After a thread's last copy. It queues behind its loads, so later ones do not hold up the wait.
PLAIT_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Until this thread's committed copies have landed, which must be before it ends.
PLAIT_INLINE void wait_for_own_copies() { asm volatile("cp.async.wait_group 0;" ::: "memory"); }

/// Likewise, but for those of its `pending` latest commits.
template <int pending>
PLAIT_INLINE void wait_for_earlier_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

}  // namespace plait
