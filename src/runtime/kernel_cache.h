// From a kernel's name to something the driver can launch: memory, then disk, then NVRTC.
#pragma once

#include <span>

#include "runtime/driver.h"
#include "runtime/kernel.h"

namespace plait {

/// `gpu` must be current.
cuda::Kernel load_kernel(const Driver& driver, const Gpu& gpu, const Kernel& kernel);

/// Compiles, in parallel, the kernels that the disk cache lacks, or has only for a later CUDA.
/// Needs no GPU.
void store_kernels(std::span<const Kernel> kernels, int arch);

}  // namespace plait
