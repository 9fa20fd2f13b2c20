#include "runtime/compiler.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "runtime/driver.h"
#include "runtime/embedded.h"
#include "runtime/shared_library.h"

namespace plait {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path>& search_folders() {
  static std::vector<fs::path> folders;
  return folders;
}

std::atomic<int>& hosts_major() {
  static std::atomic<int> major = 0;
  return major;
}

// Newest major version first. A bare name is left to the system's loader.
std::vector<fs::path> candidates() {
  if (const char* chosen = std::getenv("PLAIT_NVRTC"); chosen != nullptr && *chosen != 0) {
    return {chosen};
  }
  std::vector<fs::path> folders = search_folders();
  folders.emplace_back();
  const char* toolkit = std::getenv("CUDA_HOME");
  folders.push_back(fs::path(toolkit != nullptr ? toolkit : "/usr/local/cuda") / "lib64");
  std::vector<fs::path> paths;
  for (const char* file : {"libnvrtc.so.13", "libnvrtc.so.12"}) {
    for (const fs::path& folder : folders) paths.push_back(folder / file);
  }
  return paths;
}

void check(cuda::Status status, const char* call) {
  if (status != 0) fail<RuntimeError>(call, " failed with NVRTC error ", status);
}

}  // namespace

Compiler::Compiler(const fs::path& path, int hosts) : path_(path) {
  const SharedLibrary library(path);
  PLAIT_NVRTC_API(PLAIT_BIND_ENTRY_POINT)
  check(api.nvrtcVersion(&major_, &minor_), "nvrtcVersion");
  if (major_ < oldest_major)
    fail<RuntimeError>(path_, " is NVRTC ", version(), ", older than 12.0");
  // A driver loads cubins from every compiler of its own major version or an earlier one.
  const int cuda = hosts != 0 ? hosts : Driver::installed_version() / 1000;
  if (cuda != 0 && cuda < major_) {
    fail<RuntimeError>(path_, " is NVRTC ", version(), ", newer than the ",
                       hosts != 0 ? "hosts'" : "driver's", " CUDA ", cuda);
  }
  // NVRTC opens its builtins by bare name, which finds a wheel's copy only if it is loaded already.
  const fs::path builtins = path.parent_path() / concat("libnvrtc-builtins.so.", version());
  if (path.has_parent_path() && fs::exists(builtins)) SharedLibrary{builtins};
}

Compiler Compiler::find(int hosts) {
  std::string tried;
  for (const fs::path& path : candidates()) {
    try {
      return {path, hosts};
    } catch (const RuntimeError& error) {
      tried += concat("\n  ", error.what());
    }
  }
  fail<RuntimeError>(
      "NVRTC is missing: install plait[cu13] or plait[cu12], whichever the driver supports, or "
      "set PLAIT_NVRTC to a libnvrtc.so. Tried:",
      tried);
}

const Compiler& Compiler::get() {
  static std::mutex mutex;
  static std::map<int, Compiler> found;
  const int hosts = hosts_cuda();
  const std::lock_guard lock(mutex);
  if (!found.contains(hosts)) found.emplace(hosts, find(hosts));
  return found.at(hosts);
}

void Compiler::set_hosts_cuda(int major) { hosts_major() = major; }
int Compiler::hosts_cuda() { return hosts_major(); }

void Compiler::add_search_folder(fs::path folder) { search_folders().push_back(std::move(folder)); }

std::vector<std::string> Compiler::options(int arch) {
  return {concat("--gpu-architecture=sm_", arch, arch == 90 ? "a" : ""), "--std=c++20",
          "--device-as-default-execution-space"};
}

std::string Compiler::version() const { return concat(major_, '.', minor_); }

void Compiler::require_arch(int arch) const {
  int count = 0;
  check(api.nvrtcGetNumSupportedArchs(&count), "nvrtcGetNumSupportedArchs");
  std::vector<int> archs(count);
  check(api.nvrtcGetSupportedArchs(archs.data()), "nvrtcGetSupportedArchs");
  if (std::find(archs.begin(), archs.end(), arch) == archs.end()) {
    fail<RuntimeError>("NVRTC ", version(), " (", path_, ") cannot compile for sm_", arch,
                       "; it knows ", join(archs, std::identity{}, " and "));
  }
}

std::string Compiler::compile(const std::string& program, int arch) const {
  require_arch(arch);
  cuda::Program handle = nullptr;
  check(api.nvrtcCreateProgram(&handle, program.c_str(), "kernel.cu",
                               static_cast<int>(embedded::names.size()), embedded::texts.data(),
                               embedded::names.data()),
        "nvrtcCreateProgram");
  const std::unique_ptr<cuda::Program, decltype(api.nvrtcDestroyProgram)> owner(
      &handle, api.nvrtcDestroyProgram);

  const std::vector<std::string> flags = options(arch);
  std::vector<const char*> argv(flags.size());
  std::transform(flags.begin(), flags.end(), argv.begin(), std::mem_fn(&std::string::c_str));
  const auto fetch = [&](auto get_size, auto get_bytes) {
    std::size_t size = 0;
    check(get_size(handle, &size), "reading NVRTC's output");
    std::string bytes(size, '\0');
    check(get_bytes(handle, bytes.data()), "reading NVRTC's output");
    return bytes;
  };
  if (api.nvrtcCompileProgram(handle, static_cast<int>(argv.size()), argv.data()) != 0) {
    fail<RuntimeError>("NVRTC ", version(), " could not compile\n", program, '\n',
                       fetch(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog).c_str());
  }
  return fetch(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN);
}

}  // namespace plait
