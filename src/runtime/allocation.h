// Memory of the library's own, which only a pool that was given none needs.
#pragma once

#include <memory>

#include "core/base.h"
#include "plait/tensor.h"

namespace plait {

/// Aligned to 256 bytes. It waits for the GPU, so it cannot be captured.
std::shared_ptr<void> allocate_zeros(Device device, i64 bytes);

}  // namespace plait
