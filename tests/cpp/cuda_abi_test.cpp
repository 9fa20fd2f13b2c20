// Compares runtime/cuda_abi.h with the toolkit's own headers. Built only where those exist.
#include "runtime/cuda_abi.h"

#include <cuda.h>
#include <gtest/gtest.h>
#include <nvrtc.h>

#include <string>
#include <type_traits>

#include "core/text.h"

namespace plait {
namespace {

// What the calling convention sees of a type. Enums pass as ints, and all opaque handles alike.
template <class T>
std::string abi_of() {
  using Plain = std::remove_cv_t<T>;
  if constexpr (std::is_pointer_v<Plain>) {
    return abi_of<std::remove_pointer_t<Plain>>() + "*";
  } else if constexpr (std::is_arithmetic_v<Plain> || std::is_enum_v<Plain>) {
    return std::to_string(sizeof(Plain));
  } else {
    return "opaque";
  }
}

template <class Result, class... Parameters>
std::string signature_of(Result (* /*function*/)(Parameters...)) {
  return concat(abi_of<Result>(), concat(' ', abi_of<Parameters>())...);
}

#define EXPECT_SAME_SIGNATURE(symbol, ...)                                     \
  EXPECT_EQ(signature_of(static_cast<cuda::Status (*)(__VA_ARGS__)>(nullptr)), \
            signature_of(static_cast<decltype(&::symbol)>(nullptr)))           \
      << #symbol;

TEST(CudaAbi, EntryPoints){PLAIT_DRIVER_API(EXPECT_SAME_SIGNATURE)
                               PLAIT_GREEN_CONTEXT_API(EXPECT_SAME_SIGNATURE)
                                   PLAIT_NVRTC_API(EXPECT_SAME_SIGNATURE)}

TEST(CudaAbi, Constants) {
  EXPECT_EQ(cuda::not_supported, CUDA_ERROR_NOT_SUPPORTED);
  EXPECT_EQ(cuda::resource_sm, CU_DEV_RESOURCE_TYPE_SM);
  EXPECT_EQ(cuda::attribute_sm_count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  EXPECT_EQ(cuda::attribute_major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  EXPECT_EQ(cuda::attribute_minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  EXPECT_EQ(cuda::attribute_shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  EXPECT_EQ(cuda::function_dynamic_shared_bytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  EXPECT_EQ(cuda::launch_cluster, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
  EXPECT_EQ(cuda::launch_programmatic_serialization,
            CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
  EXPECT_EQ(cuda::capture_mode_relaxed, CU_STREAM_CAPTURE_MODE_RELAXED);
  EXPECT_EQ(cuda::tensor_map_uint16, CU_TENSOR_MAP_DATA_TYPE_UINT16);
  EXPECT_EQ(cuda::tensor_map_swizzle_64, CU_TENSOR_MAP_SWIZZLE_64B);
  EXPECT_EQ(cuda::tensor_map_swizzle_128, CU_TENSOR_MAP_SWIZZLE_128B);
  EXPECT_EQ(cuda::tensor_map_l2_promotion_none, CU_TENSOR_MAP_L2_PROMOTION_NONE);
  EXPECT_EQ(cuda::tensor_map_l2_promotion_128, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

TEST(CudaAbi, Layouts) {
  EXPECT_EQ(sizeof(cuda::Resource), sizeof(CUdevResource));
  EXPECT_EQ(offsetof(cuda::Resource, sm_count), offsetof(CUdevResource, sm.smCount));
  EXPECT_EQ(sizeof(cuda::LaunchAttribute), sizeof(CUlaunchAttribute));
  EXPECT_EQ(offsetof(cuda::LaunchAttribute, value), offsetof(CUlaunchAttribute, value));
  EXPECT_EQ(sizeof(cuda::LaunchConfig), sizeof(CUlaunchConfig));
  EXPECT_EQ(offsetof(cuda::LaunchConfig, block), offsetof(CUlaunchConfig, blockDimX));
  EXPECT_EQ(offsetof(cuda::LaunchConfig, shared_bytes), offsetof(CUlaunchConfig, sharedMemBytes));
  EXPECT_EQ(offsetof(cuda::LaunchConfig, stream), offsetof(CUlaunchConfig, hStream));
  EXPECT_EQ(offsetof(cuda::LaunchConfig, attributes), offsetof(CUlaunchConfig, attrs));
  EXPECT_EQ(offsetof(cuda::LaunchConfig, attribute_count), offsetof(CUlaunchConfig, numAttrs));
}

}  // namespace
}  // namespace plait
