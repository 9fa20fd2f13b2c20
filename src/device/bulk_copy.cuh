// Bulk copies by the Tensor Memory Accelerator (TMA), on sm_90 and later.
// Addresses and sizes are multiples of 16 bytes.
#pragma once

#include "core/tensor_map.h"
#include "device/barrier.cuh"

// Where a load into the block's own shared memory goes. From sm_120, the form that sm_90 began with
// assembles to a call into the driver.
#if __CUDA_ARCH__ >= 1200
#define PLAIT_OWN_SHARED "shared::cta"
#else
#define PLAIT_OWN_SHARED "shared::cluster"
#endif

namespace plait {

/// Orders this thread's writes to shared memory before later accesses by TMA or wgmma.
PLAIT_INLINE void fence_proxy_async() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/// True in one lane of a whole warp. Unlike a test of `lane_id()`, it lets ptxas issue that lane's
/// copies with no loop over lanes.
PLAIT_INLINE bool elect_one() {
  u32 elected = 0;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

/// Between `Barrier::init` and the block's barrier, for barriers that bulk copies complete.
PLAIT_INLINE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/// `streaming` makes an access's lines the first to leave L2.
PLAIT_INLINE u64 cache_policy(bool streaming) {
  u64 policy = 0;
  if (streaming) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

/// Global to shared. The barrier must be expecting the bytes.
PLAIT_INLINE void bulk_load(void* to, const char* from, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk." PLAIT_OWN_SHARED
      ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(barrier.address())
      : "memory");
}

/// The same, as lines that are the first to leave L2.
PLAIT_INLINE void bulk_load_streaming(void* to, const char* from, int bytes, Barrier& barrier) {
  asm volatile(
#if __CUDA_ARCH__ >= 1200
      "cp.async.bulk.shared::cta"
#else
      "cp.async.bulk.shared::cluster"
#endif
      ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(
          shared_address(to)),
      "l"(from), "r"(bytes), "r"(barrier.address()), "l"(cache_policy(true))
      : "memory");
}

/// Global to L2, as lines that are the first to leave it.
PLAIT_INLINE void bulk_prefetch(const char* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from),
               "r"(bytes), "l"(cache_policy(true)));
}

/// Shared to global.
PLAIT_INLINE void bulk_store(char* to, const void* from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to),
               "r"(shared_address(from)), "r"(bytes)
               : "memory");
}

/// The box at (`token`, `head`, `channel`) of a tensor map. What lies outside the tensor is zero.
PLAIT_INLINE void tma_load(u32 to, const TensorMap& map, int token, int head, int channel,
                           Barrier& barrier) {
  asm volatile("cp.async.bulk.tensor.3d." PLAIT_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
               "l"(&map), "r"(channel), "r"(head), "r"(token), "r"(barrier.address())
               : "memory");
}

/// Where a box of a `page_map` starts.
struct PageBoxCoords {
  int page, token, head, line;
};

/// A page outside the pool is zero.
PLAIT_INLINE void tma_load_page(u32 to, const TensorMap& map, const PageBoxCoords& at,
                                bool streaming, Barrier& barrier) {
  asm volatile("cp.async.bulk.tensor.5d." PLAIT_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {0, %2, %3, %4, %5}], [%6], %7;" ::"r"(to),
               "l"(&map), "r"(at.token), "r"(at.line), "r"(at.head), "r"(at.page),
               "r"(barrier.address()), "l"(cache_policy(streaming))
               : "memory");
}

PLAIT_INLINE void tma_prefetch_page(const TensorMap& map, const PageBoxCoords& at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {0, %1, %2, %3, %4}];" ::"l"(&map),
               "r"(at.token), "r"(at.line), "r"(at.head), "r"(at.page)
               : "memory");
}

/// What lies outside the tensor is not written.
PLAIT_INLINE void tma_store(const TensorMap& map, int token, int head, int channel, u32 from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
      "r"(channel), "r"(head), "r"(token), "r"(from)
      : "memory");
}

PLAIT_INLINE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

/// Waits until this thread's bulk stores have read their sources, which may then be reused.
PLAIT_INLINE void drain_bulk_stores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace plait
