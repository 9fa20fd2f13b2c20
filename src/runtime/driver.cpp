#include "runtime/driver.h"

#include <array>

#include "runtime/shared_library.h"

namespace plait {
namespace {

Driver open_driver() {
  Driver api;
  try {
    const SharedLibrary library("libcuda.so.1");
    PLAIT_DRIVER_API(PLAIT_BIND_ENTRY_POINT)
    if (library.has("cuStreamGetGreenCtx")) {
      PLAIT_GREEN_CONTEXT_API(PLAIT_BIND_ENTRY_POINT)
    }
  } catch (const RuntimeError& error) {
    fail<RuntimeError>("a GPU call needs an NVIDIA driver for CUDA 12 or later: ", error.what());
  }
  return api;
}

Gpu describe_gpu(const Driver& driver, int index) {
  int handle = 0;
  driver.check(driver.cuDeviceGet(&handle, index), "opening a GPU");
  std::array<char, 256> name{};
  driver.check(driver.cuDeviceGetName(name.data(), name.size(), handle), "naming a GPU");
  const auto attribute = [&](int id) {
    int value = 0;
    driver.check(driver.cuDeviceGetAttribute(&value, id, handle), "describing a GPU");
    return value;
  };
  return {handle,
          name.data(),
          {.arch = attribute(cuda::attribute_major) * 10 + attribute(cuda::attribute_minor),
           .sm_count = attribute(cuda::attribute_sm_count),
           .shared_bytes = attribute(cuda::attribute_shared_bytes)}};
}

Driver start_driver() {
  Driver driver = open_driver();
  driver.check(driver.cuInit(0), "a GPU call needs a GPU, but starting the NVIDIA driver");
  int count = 0;
  driver.check(driver.cuDeviceGetCount(&count), "counting GPUs");
  for (int index = 0; index < count; ++index) driver.gpus.push_back(describe_gpu(driver, index));
  return driver;
}

}  // namespace

const Driver& Driver::get() {
  static const Driver driver = start_driver();
  return driver;
}

int Driver::installed_version() {
  try {
    int version = 0;
    return open_driver().cuDriverGetVersion(&version) == 0 ? version : 0;
  } catch (const RuntimeError&) {
    return 0;
  }
}

const Gpu& Driver::gpu(int index) const {
  if (index < 0 || index >= static_cast<int>(gpus.size())) {
    fail<ValueError>("device is cuda:", index, "; this process sees ", gpus.size(), " GPUs");
  }
  return gpus[index];
}

void Driver::check(cuda::Status status, const char* doing) const {
  if (status == 0) return;
  const char* reason = nullptr;
  cuGetErrorString(status, &reason);
  fail<RuntimeError>(doing, " failed: ", reason != nullptr ? reason : "unknown error",
                     " (CUDA error ", status, ')');
}

CurrentGpu::CurrentGpu(const Driver& driver, const Gpu& gpu) : driver_(driver) {
  int current = -1;
  if (driver.cuCtxGetDevice(&current) == 0 && current == gpu.handle) return;
  // The primary context is the one that the CUDA runtime, and so every framework, uses. It is never
  // released: that could destroy it under the launch.
  cuda::Context context = nullptr;
  driver.check(driver.cuDevicePrimaryCtxRetain(&context, gpu.handle), "opening a GPU's context");
  driver.check(driver.cuCtxPushCurrent_v2(context), "switching GPUs");
  pushed_ = true;
}

CurrentGpu::CurrentGpu(const Driver& driver, cuda::Context context)
    : driver_(driver), pushed_(true) {
  driver.check(driver.cuCtxPushCurrent_v2(context), "switching contexts");
}

CurrentGpu::~CurrentGpu() {
  cuda::Context context = nullptr;
  if (pushed_) driver_.cuCtxPopCurrent_v2(&context);
}

}  // namespace plait
