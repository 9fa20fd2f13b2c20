// The few driver and NVRTC types and entry points that plait uses, so that building needs no
// toolkit. tests/cpp/cuda_abi_test.cpp compares them with cuda.h and nvrtc.h.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "plait/tensor.h"

struct CUctx_st;
struct CUfunc_st;
struct CUgreenCtx_st;
struct CUkern_st;
struct CUlib_st;

namespace plait::cuda {

using Status = int;
using Context = CUctx_st*;
using Function = CUfunc_st*;
using GreenContext = CUgreenCtx_st*;
using Kernel = CUkern_st*;
using Library = CUlib_st*;
using Address = unsigned long long;
using Program = void*;

inline constexpr Status not_supported = 801;
inline constexpr int resource_sm = 1;
inline constexpr int attribute_sm_count = 16;
inline constexpr int attribute_major = 75;
inline constexpr int attribute_minor = 76;
inline constexpr int attribute_shared_bytes = 97;
inline constexpr int function_dynamic_shared_bytes = 8;
inline constexpr int launch_cluster = 4;
inline constexpr int launch_programmatic_serialization = 6;
inline constexpr int capture_mode_relaxed = 2;
inline constexpr int tensor_map_uint16 = 1;
inline constexpr int tensor_map_swizzle_64 = 2;
inline constexpr int tensor_map_swizzle_128 = 3;
inline constexpr int tensor_map_l2_promotion_none = 0;
inline constexpr int tensor_map_l2_promotion_128 = 2;

struct LaunchAttribute {
  int id;
  alignas(8) std::array<int, 16> value;
};

struct LaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  Stream stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct alignas(8) Resource {
  std::array<char, 96> header;
  int sm_count;
  std::array<char, 44> rest;
};

}  // namespace plait::cuda

// X(symbol, parameter types...). Every entry point returns a Status.
#define PLAIT_DRIVER_API(X)                                                               \
  X(cuInit, unsigned)                                                                     \
  X(cuDriverGetVersion, int*)                                                             \
  X(cuGetErrorString, int, const char**)                                                  \
  X(cuDeviceGetCount, int*)                                                               \
  X(cuDeviceGet, int*, int)                                                               \
  X(cuDeviceGetName, char*, int, int)                                                     \
  X(cuDeviceGetAttribute, int*, int, int)                                                 \
  X(cuDevicePrimaryCtxRetain, cuda::Context*, int)                                        \
  X(cuCtxGetDevice, int*)                                                                 \
  X(cuCtxGetId, cuda::Context, unsigned long long*)                                       \
  X(cuStreamGetCtx, Stream, cuda::Context*)                                               \
  X(cuCtxPushCurrent_v2, cuda::Context)                                                   \
  X(cuCtxPopCurrent_v2, cuda::Context*)                                                   \
  X(cuCtxSynchronize, void)                                                               \
  X(cuMemAlloc_v2, cuda::Address*, std::size_t)                                           \
  X(cuMemFree_v2, cuda::Address)                                                          \
  X(cuMemsetD8_v2, cuda::Address, unsigned char, std::size_t)                             \
  X(cuThreadExchangeStreamCaptureMode, int*)                                              \
  X(cuLibraryLoadData, cuda::Library*, const void*, int*, void**, unsigned, int*, void**, \
    unsigned)                                                                             \
  X(cuLibraryGetKernel, cuda::Kernel*, cuda::Library, const char*)                        \
  X(cuKernelGetFunction, cuda::Function*, cuda::Kernel)                                   \
  X(cuKernelSetAttribute, int, int, cuda::Kernel, int)                                    \
  X(cuOccupancyMaxPotentialClusterSize, int*, cuda::Function, const cuda::LaunchConfig*)  \
  X(cuTensorMapEncodeTiled, void*, int, unsigned, void*, const std::uint64_t*,            \
    const std::uint64_t*, const unsigned*, const unsigned*, int, int, int, int)           \
  X(cuLaunchKernelEx, const cuda::LaunchConfig*, cuda::Function, void**, void**)

// Null with a driver for CUDA 12.3 or earlier, which has no green contexts.
#define PLAIT_GREEN_CONTEXT_API(X)                            \
  X(cuCtxGetDevResource, cuda::Context, cuda::Resource*, int) \
  X(cuStreamGetGreenCtx, Stream, cuda::GreenContext*)         \
  X(cuCtxFromGreenCtx, cuda::Context*, cuda::GreenContext)

#define PLAIT_NVRTC_API(X)                                                                 \
  X(nvrtcVersion, int*, int*)                                                              \
  X(nvrtcGetNumSupportedArchs, int*)                                                       \
  X(nvrtcGetSupportedArchs, int*)                                                          \
  X(nvrtcCreateProgram, cuda::Program*, const char*, const char*, int, const char* const*, \
    const char* const*)                                                                    \
  X(nvrtcDestroyProgram, cuda::Program*)                                                   \
  X(nvrtcCompileProgram, cuda::Program, int, const char* const*)                           \
  X(nvrtcGetProgramLogSize, cuda::Program, std::size_t*)                                   \
  X(nvrtcGetProgramLog, cuda::Program, char*)                                              \
  X(nvrtcGetCUBINSize, cuda::Program, std::size_t*)                                        \
  X(nvrtcGetCUBIN, cuda::Program, char*)

#define PLAIT_DECLARE_ENTRY_POINT(symbol, ...) cuda::Status (*symbol)(__VA_ARGS__) = nullptr;
