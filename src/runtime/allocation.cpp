#include "runtime/allocation.h"

#include <bit>
#include <cstdlib>
#include <cstring>

#include "core/text.h"
#include "plait/error.h"
#include "runtime/driver.h"

namespace plait {
namespace {

// The last owner may be a thread on which no context is current.
void free_on_gpu(Device device, void* data) noexcept {
  try {
    const Driver& driver = Driver::get();
    const CurrentGpu current(driver, driver.gpu(device.index));
    driver.cuMemFree_v2(std::bit_cast<cuda::Address>(data));
  } catch (const RuntimeError&) {
    // The driver has shut down, at the process's exit, and the memory has gone with it.
    return;
  }
}

}  // namespace

std::shared_ptr<void> allocate_zeros(Device device, i64 bytes) {
  if (device.kind == Device::Kind::cpu) {
    void* data = std::aligned_alloc(256, round_up<i64>(bytes, 256));
    if (data == nullptr) fail<RuntimeError>("allocating ", bytes, " bytes failed");
    return {std::memset(data, 0, bytes), std::free};
  }
  const Driver& driver = Driver::get();
  const CurrentGpu current(driver, driver.gpu(device.index));
  cuda::Address address = 0;
  driver.check(driver.cuMemAlloc_v2(&address, bytes), "allocating a pool");
  std::shared_ptr<void> memory(std::bit_cast<void*>(address),
                               [device](void* data) { free_on_gpu(device, data); });
  driver.check(driver.cuMemsetD8_v2(address, 0, bytes), "clearing a pool");
  driver.check(driver.cuCtxSynchronize(), "clearing a pool");
  return memory;
}

}  // namespace plait
