// The CUDA driver. Nothing loads or starts it before the first GPU call, so a process that has
// only made CPU calls can still fork.
#pragma once

#include <string>
#include <vector>

#include "plait/plan.h"
#include "runtime/cuda_abi.h"

namespace plait {

struct Gpu {
  int handle;
  std::string name;
  Target target;
};

struct Driver {
  PLAIT_DRIVER_API(PLAIT_DECLARE_ENTRY_POINT)
  PLAIT_GREEN_CONTEXT_API(PLAIT_DECLARE_ENTRY_POINT)
  std::vector<Gpu> gpus;

  /// The started driver. Throws a RuntimeError that says what is missing.
  static const Driver& get();

  /// 13000 for CUDA 13.0, or 0 with no driver. Does not start it.
  static int installed_version();

  [[nodiscard]] const Gpu& gpu(int index) const;
  void check(cuda::Status status, const char* doing) const;
};

/// Makes a GPU current for this thread, if it is not, until the end of the scope.
class CurrentGpu {
 public:
  CurrentGpu(const Driver& driver, const Gpu& gpu);
  /// In that very context.
  CurrentGpu(const Driver& driver, cuda::Context context);
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu();

 private:
  const Driver& driver_;
  bool pushed_ = false;
};

/// Lets this thread load a module while any stream is being captured into a graph.
class RelaxedCapture {
 public:
  explicit RelaxedCapture(const Driver& driver) : driver_(driver) { swap(); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { swap(); }

 private:
  void swap() { driver_.cuThreadExchangeStreamCaptureMode(&mode_); }

  const Driver& driver_;
  int mode_ = cuda::capture_mode_relaxed;
};

}  // namespace plait
