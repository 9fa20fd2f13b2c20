// What NVRTC declares by itself, so that clang-tidy can read kernels with no CUDA toolkit.
#pragma once

#define __CUDACC_RTC__ 1
#define __CUDA_ARCH__ 900
#define __forceinline__ inline
#define __shared__
#define __align__(bytes) __attribute__((aligned(bytes)))

struct Dim3 {
  unsigned x, y, z;
};
extern const Dim3 threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
void __syncwarp();
float __shfl_xor_sync(unsigned, float, int);
float __uint_as_float(unsigned);
unsigned __float_as_uint(float);
float __fdividef(float, float);
float fmaf(float, float, float);
int __ffs(int);
unsigned long __cvta_generic_to_shared(const void*);
float __shfl_up_sync(unsigned, float, int);
float __shfl_sync(unsigned, float, int);
int __shfl_sync(unsigned, int, int);
unsigned __ballot_sync(unsigned, bool);
int __popc(unsigned);
int __clz(int);
float expf(float);
float expm1f(float);
unsigned __shfl_sync(unsigned, unsigned, int);
void* __cvta_shared_to_generic(unsigned long);
int __clz(int);
bool __any_sync(unsigned, bool);
unsigned __byte_perm(unsigned, unsigned, unsigned);
int __reduce_min_sync(unsigned, int);
int __reduce_max_sync(unsigned, int);
long __shfl_sync(unsigned, long, int);
long __shfl_up_sync(unsigned, long, int);
float fmaxf(float, float);
float fminf(float, float);
float fabsf(float);
float ceilf(float);
float __fmul_rn(float, float);
float sqrtf(float);
unsigned __reduce_max_sync(unsigned, unsigned);
unsigned __reduce_or_sync(unsigned, unsigned);
float __shfl_sync(unsigned, float, int, int);
float __shfl_down_sync(unsigned, float, int, int);
unsigned __shfl_xor_sync(unsigned, unsigned, int);
int __reduce_add_sync(unsigned, int);
unsigned __reduce_add_sync(unsigned, unsigned);
int __shfl_up_sync(unsigned, int, int);
unsigned __shfl_up_sync(unsigned, unsigned, int);
int atomicAdd(int*, int);
unsigned atomicOr(unsigned*, unsigned);
