#include "runtime/context.h"

#include <map>
#include <mutex>

#include "core/base.h"
#include "runtime/driver.h"

namespace plait {
namespace {

// The driver tells a cluster size only for a kernel. This one needs no NVRTC, which a host with a
// precompiled cache may lack.
constexpr const char* empty_kernel =
    ".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n";

// A cluster lies within one GPC, and a GPU has at most 12. With so many multiprocessors, one of
// them has the eight that the largest portable cluster needs.
constexpr int surely_whole_clusters = 12 * 8;

// For the largest blocks, and so for any. 0 if the driver cannot tell, as without its PTX compiler.
int current_cluster_size(const Driver& driver, const Gpu& gpu) {
  const RelaxedCapture relaxed(driver);
  cuda::Library library = nullptr;
  if (driver.cuLibraryLoadData(&library, empty_kernel, nullptr, nullptr, 0, nullptr, nullptr, 0) !=
      0) {
    return 0;
  }
  cuda::Kernel kernel = nullptr;
  cuda::Function function = nullptr;
  const int bytes = gpu.target.shared_bytes;
  const cuda::LaunchConfig config{.grid = {840, 1, 1},  // A multiple of every size up to eight.
                                  .block = {1024, 1, 1},
                                  .shared_bytes = static_cast<unsigned>(bytes),
                                  .stream = nullptr,
                                  .attributes = nullptr,
                                  .attribute_count = 0};
  int size = 0;
  const bool told = driver.cuLibraryGetKernel(&kernel, library, "empty") == 0 &&
                    driver.cuKernelSetAttribute(cuda::function_dynamic_shared_bytes, bytes, kernel,
                                                gpu.handle) == 0 &&
                    driver.cuKernelGetFunction(&function, kernel) == 0 &&
                    driver.cuOccupancyMaxPotentialClusterSize(&size, function, &config) == 0;
  return told ? size : 0;
}

Target describe_context(const Driver& driver, const Gpu& gpu, cuda::Context context) {
  Target target = gpu.target;
  cuda::Resource resource{};
  if (driver.cuCtxGetDevResource != nullptr &&
      driver.cuCtxGetDevResource(context, &resource, cuda::resource_sm) == 0) {
    target.sm_count = clamped(resource.sm_count, 1, target.sm_count);
  }
  if (target.arch >= 90 && target.sm_count < greater(gpu.target.sm_count, surely_whole_clusters)) {
    const CurrentGpu current(driver, context);
    target.cluster_size = current_cluster_size(driver, gpu);
  }
  return target;
}

cuda::Context context_of(const Driver& driver, Stream stream) {
  const char* doing = "finding a stream's context";
  cuda::Context context = nullptr;
  const cuda::Status status = driver.cuStreamGetCtx(stream, &context);
  // CUDA 12 answers so for a stream that a green context made.
  if (status == cuda::not_supported && driver.cuStreamGetGreenCtx != nullptr) {
    cuda::GreenContext green = nullptr;
    driver.check(driver.cuStreamGetGreenCtx(stream, &green), doing);
    driver.check(driver.cuCtxFromGreenCtx(&context, green), doing);
  } else {
    driver.check(status, doing);
  }
  return context;
}

}  // namespace

Target target_of_stream(Device device, Stream stream) {
  if (device.kind == Device::Kind::cpu) return {};
  const Driver& driver = Driver::get();
  const Gpu& gpu = driver.gpu(device.index);
  const CurrentGpu current(driver, gpu);  // The default stream is the current context's.
  cuda::Context context = context_of(driver, stream);
  // Unlike its address, a context's id is never used again.
  std::pair<unsigned long long, int> key{0, gpu.handle};
  driver.check(driver.cuCtxGetId(context, &key.first), "naming a context");

  static std::mutex mutex;
  static std::map<decltype(key), Target> known;
  const std::lock_guard lock(mutex);
  auto found = known.find(key);
  if (found == known.end())
    found = known.emplace(key, describe_context(driver, gpu, context)).first;
  return found->second;
}

}  // namespace plait
