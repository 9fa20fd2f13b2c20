// NVRTC, found and loaded when the first kernel is compiled.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "runtime/cuda_abi.h"

namespace plait {

class Compiler {
 public:
  static constexpr int oldest_major = 12;

  /// The newest whose kernels the hosts' driver loads. Throws a RuntimeError that says where it
  /// looked.
  static const Compiler& get();

  /// The major version of CUDA on the hosts that kernels are for, or 0 for this machine's.
  static void set_hosts_cuda(int major);
  static int hosts_cuda();

  /// Looks in `folder` before the system's. For the folders of NVRTC's wheels.
  static void add_search_folder(std::filesystem::path folder);

  static std::vector<std::string> options(int arch);

  /// The cubin of a translation unit that includes embedded headers only.
  [[nodiscard]] std::string compile(const std::string& program, int arch) const;

  [[nodiscard]] std::string version() const;
  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  Compiler(const std::filesystem::path& path, int hosts);
  static Compiler find(int hosts);
  void require_arch(int arch) const;

  struct Api {
    PLAIT_NVRTC_API(PLAIT_DECLARE_ENTRY_POINT)
  } api;
  std::string path_;
  int major_ = 0;
  int minor_ = 0;
};

}  // namespace plait
