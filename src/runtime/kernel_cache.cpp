#include "runtime/kernel_cache.h"

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <exception>
#include <functional>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "plait/error.h"
#include "runtime/compiler.h"
#include "runtime/disk_cache.h"
#include "runtime/embedded.h"
#include "runtime/threads.h"

namespace plait {
namespace {

// Everything a cubin depends on but the compiler, so that a cache serves a host that has none.
std::string cache_key(const Kernel& kernel, int arch) {
  return concat(embedded::sha256, '\n', join(Compiler::options(arch), std::identity{}), '\n',
                kernel.program());
}

// The local compiler's entry first. A lone entry needs no choice, and so no slow load of NVRTC.
std::vector<DiskCache::Entry> stored_entries(const std::string& key) {
  std::vector<DiskCache::Entry> entries = DiskCache().read(key);
  if (entries.size() < 2) return entries;
  std::string local;
  try {
    local = Compiler::get().version();
  } catch (const RuntimeError&) {
    local = "none";
  }
  std::sort(entries.begin(), entries.end(), [&](const auto& a, const auto& b) {
    return std::pair(a.compiler_version == local, a.compiler_version) >
           std::pair(b.compiler_version == local, b.compiler_version);
  });
  return entries;
}

int major_of(const std::string& version) {
  int major = 0;
  std::from_chars(version.data(), version.data() + version.size(), major);
  return major;
}

// Whether one of them loads wherever a kernel would that was compiled now.
bool serve_the_hosts(const std::vector<DiskCache::Entry>& entries) {
  if (entries.empty()) return false;
  int oldest = major_of(entries[0].compiler_version);
  for (const DiskCache::Entry& entry : entries)
    oldest = lesser(oldest, major_of(entry.compiler_version));
  if (Compiler::hosts_cuda() != 0) return oldest <= Compiler::hosts_cuda();
  try {
    return oldest <= Compiler::oldest_major || oldest <= major_of(Compiler::get().version());
  } catch (const RuntimeError&) {
    return true;  // With no compiler, there is nothing to add.
  }
}

cuda::Kernel load_cubin(const Driver& driver, const Gpu& gpu, const Kernel& kernel,
                        const std::string& cubin) {
  const RelaxedCapture relaxed(driver);
  cuda::Library library = nullptr;
  cuda::Kernel handle = nullptr;
  cuda::Function function = nullptr;
  const char* doing = "loading a kernel";
  driver.check(
      driver.cuLibraryLoadData(&library, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
      doing);
  driver.check(driver.cuLibraryGetKernel(&handle, library, kernel.symbol().c_str()), doing);
  // Loading is lazy; this makes a cubin that the driver cannot take fail here, not at the launch.
  driver.check(driver.cuKernelGetFunction(&function, handle), doing);
  driver.check(driver.cuKernelSetAttribute(cuda::function_dynamic_shared_bytes,
                                           gpu.target.shared_bytes, handle, gpu.handle),
               doing);
  return handle;
}

cuda::Kernel load_or_compile(const Driver& driver, const Gpu& gpu, const Kernel& kernel) {
  const std::string key = cache_key(kernel, gpu.target.arch);
  std::string rejected;
  for (const DiskCache::Entry& entry : stored_entries(key)) {
    try {
      return load_cubin(driver, gpu, kernel, entry.cubin);
    } catch (const RuntimeError& error) {
      rejected += concat(" (built by NVRTC ", entry.compiler_version, ": ", error.what());
      if (const int cuda = Driver::installed_version() / 1000;
          cuda < major_of(entry.compiler_version))
        rejected += concat("; this driver needs plait precompile --cuda ", cuda);
      rejected += ')';
    }
  }
  DiskCache::Entry entry;
  try {
    entry = {Compiler::get().version(), Compiler::get().compile(kernel.program(), gpu.target.arch)};
  } catch (const RuntimeError& error) {
    fail<RuntimeError>("the kernel cache has no usable ", kernel.name(), " for ", gpu.target.name(),
                       rejected, ", and ", error.what());
  }
  try {
    DiskCache().write(key, entry);
  } catch (const RuntimeError& error) {
    static std::once_flag warned;
    std::call_once(warned, [&] {
      std::fprintf(stderr, "plait: %s. Until then each process compiles anew.\n", error.what());
    });
  }
  return load_cubin(driver, gpu, kernel, entry.cubin);
}

using LoadedKey = std::pair<Kernel, int>;

struct LoadedKeyHash {
  std::size_t operator()(const LoadedKey& key) const { return key.first.hash() + key.second; }
};

}  // namespace

cuda::Kernel load_kernel(const Driver& driver, const Gpu& gpu, const Kernel& kernel) {
  static std::shared_mutex mutex;
  static std::unordered_map<LoadedKey, cuda::Kernel, LoadedKeyHash> loaded;
  const LoadedKey key{kernel, gpu.handle};
  {
    const std::shared_lock lock(mutex);
    if (const auto found = loaded.find(key); found != loaded.end()) return found->second;
  }
  // No lock is held, so a compile never stalls another thread's warm call.
  const cuda::Kernel handle = load_or_compile(driver, gpu, kernel);
  const std::unique_lock lock(mutex);
  return loaded.emplace(key, handle).first->second;
}

void store_kernels(std::span<const Kernel> kernels, int arch) {
  const DiskCache cache;
  std::mutex mutex;
  std::exception_ptr failure;
  parallel_for(std::ssize(kernels), 1, [&](i64 begin, i64 end) {
    try {
      for (const Kernel& kernel : kernels.subspan(begin, end - begin)) {
        const std::string key = cache_key(kernel, arch);
        if (serve_the_hosts(cache.read(key))) continue;
        const Compiler& compiler = Compiler::get();
        cache.write(key, {compiler.version(), compiler.compile(kernel.program(), arch)});
      }
    } catch (...) {
      const std::lock_guard lock(mutex);
      failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace plait
