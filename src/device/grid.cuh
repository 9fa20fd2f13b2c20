// Where a thread is, and how it keeps step with its warp, its block and neighbouring kernels.
#pragma once

#include "core/base.h"

namespace plait {

inline constexpr int warp_size = 32;
inline constexpr u32 whole_warp = 0xffffffffU;

PLAIT_INLINE int thread_id() { return static_cast<int>(threadIdx.x); }
PLAIT_INLINE int lane_id() { return static_cast<int>(threadIdx.x % warp_size); }
PLAIT_INLINE int warp_id() { return static_cast<int>(threadIdx.x / warp_size); }

/// A value that is the same on all lanes, in a form that ptxas knows to be. Branches on it then
/// need no guard against divergence, and what is worked out from it can live in uniform registers.
template <class T>
PLAIT_INLINE T uniform(T value) {
  return __shfl_sync(whole_warp, value, 0);
}

/// A multiple of 32, in a form that ptxas cannot know to be the same on all lanes.
PLAIT_INLINE u32 not_uniform(u32 value) {
  return __shfl_xor_sync(whole_warp, value + lane_id(), 1) & ~31U;
}

/// `value`, in a form that ptxas cannot see through. It then keeps it in a register of its own,
/// where it might have worked it out again at each use. By a whole warp.
template <class T>
PLAIT_INLINE T opaque(T value) {
  return __shfl_sync(whole_warp, value, lane_id());
}

PLAIT_INLINE int uniform_warp_id() { return uniform(warp_id()); }

/// `thread_id()`, read anew. What is worked out from it cannot be moved out of an enclosing loop,
/// to take up registers all through that.
PLAIT_INLINE u32 reread_thread_id() {
  u32 thread = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

/// The two coordinates of a grid made by `grid_of`: x, and y and z as one number.
PLAIT_INLINE u32 grid_across() { return blockIdx.x; }
PLAIT_INLINE int grid_item() { return static_cast<int>(blockIdx.z * gridDim.y + blockIdx.y); }

/// The block's dynamic shared memory, as one struct.
template <class T>
PLAIT_INLINE T& shared() {
  extern __shared__ __align__(1024) char shared_memory[];
  return *reinterpret_cast<T*>(shared_memory);
}

PLAIT_INLINE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

/// `shared<T>()` with its address held in a register, for long loops. ptxas otherwise
/// derives it anew in each iteration from a special register, which is slow to read.
template <class T>
PLAIT_INLINE T& shared_in_register() {
  const u32 address = __shfl_sync(whole_warp, shared_address(&shared<T>()), 0);
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

/// On sm_90, a group of four warps gives up registers, or waits until it can have more.
template <int from, int to>
PLAIT_INLINE void set_max_registers() {
  if constexpr (to < from) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(to));
  if constexpr (to > from) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(to));
}

/// Returns once the kernel before this one has finished and its writes are visible. Free unless the
/// launch was dependent.
PLAIT_INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets a dependent launch behind this kernel start its blocks.
PLAIT_INLINE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace plait
