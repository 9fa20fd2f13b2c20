#include "runtime/launch.h"

#include "core/checks.h"
#include "runtime/driver.h"
#include "runtime/kernel_cache.h"
#include "runtime/threads.h"

namespace plait {

Launch cpu_launch(const char* algorithm, const Tuning& tune) {
  return {.algorithm = algorithm, .avx2 = tune("avx2", 1) != 0 && cpu_has_avx2()};
}

void launch(const Launch& plan, const void* params, Device device, Stream stream) {
  if (plan.is_empty()) return;
  const Driver& driver = Driver::get();
  const Gpu& gpu = driver.gpu(device.index);
  const CurrentGpu current(driver, gpu);
  const cuda::Kernel kernel = load_kernel(driver, gpu, plan.kernel);

  std::array<cuda::LaunchAttribute, 2> attributes;
  unsigned count = 0;
  if (plan.dependent) attributes[count++] = {cuda::launch_programmatic_serialization, {1}};
  if (plan.cluster > 0) attributes[count++] = {cuda::launch_cluster, {plan.cluster, 1, 1}};
  const cuda::LaunchConfig config{
      .grid = {static_cast<unsigned>(plan.grid[0]), static_cast<unsigned>(plan.grid[1]),
               static_cast<unsigned>(plan.grid[2])},
      .block = {static_cast<unsigned>(plan.threads), 1, 1},
      .shared_bytes = static_cast<unsigned>(plan.shared_bytes),
      .stream = stream,
      .attributes = attributes.data(),
      .attribute_count = count};
  void* argument = const_cast<void*>(params);
  // The driver takes a context-free kernel handle wherever it takes a function.
  driver.check(driver.cuLaunchKernelEx(&config, reinterpret_cast<cuda::Function>(kernel), &argument,
                                       nullptr),
               "launching a kernel");
}

void load_kernels(std::span<const Kernel> kernels, Device device) {
  const Driver& driver = Driver::get();
  const Gpu& gpu = driver.gpu(device.index);
  const CurrentGpu current(driver, gpu);
  for (const Kernel& kernel : kernels) load_kernel(driver, gpu, kernel);
}

int most_cluster_blocks(const Target& target) {
  constexpr int most_portable = 8;  // A kernel must opt in to more.
  return target.arch >= 90 ? lesser(target.cluster_size, most_portable) : 0;
}

void note_dependent_launch(bool wanted, const Target& target, std::vector<std::string>& notes) {
  if (wanted && target.arch < 90) {
    notes.emplace_back("enable_pdl needs sm_90 or later; here the call is ordered as usual");
  }
}

void refuse_algorithm(const char* name, const Target& target, std::string_view reason,
                      std::vector<const char*> serving) {
  serving.insert(serving.begin(), "auto");
  const auto quote = [](const char* each) { return concat('\'', each, '\''); };
  fail<ValueError>("algorithm '", name, "' cannot serve this call on ", target.name(), ": ", reason,
                   "; ", join(serving, quote, " and "), " can");
}

Plan describe(const Launch& plan, const Target& target) {
  const char* cpu_code = plan.avx2 ? "avx2" : "portable";
  return {.algorithm = plan.algorithm,
          .target = target,
          .kernel = target.arch == 0 ? cpu_code : plan.kernel.name(),
          .grid = plan.grid,
          .threads = plan.threads,
          .shared_bytes = plan.shared_bytes,
          .workspace_bytes = plan.workspace_bytes,
          .dependent_launch = plan.dependent,
          .notes = {}};
}

void require_supported(const Target& target) {
  if (target.arch != 0 && target.arch < 80) {
    fail<RuntimeError>("the GPU is ", target.name(), "; plait needs sm_80 or later");
  }
  if (target.arch != 0) {
    require_size("target", "sm_count", target.sm_count, 1, 1 << 16);
    require_size("target", "shared_bytes", target.shared_bytes, 1 << 16, 1 << 30);
    require_size("target", "cluster_size", target.cluster_size, 0, 1 << 16);
  }
}

}  // namespace plait
