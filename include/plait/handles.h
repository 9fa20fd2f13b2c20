// Layers and pools, as plait/layers.h makes them. Neither changes once made, so copies share one,
// and any thread may use it. Those over a caller's memory must not outlive that.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plait/plan.h"
#include "plait/tensor.h"

namespace plait {

struct LayerData;
struct PoolData;

struct Layer {
  std::shared_ptr<const LayerData> data;
};

struct Pool {
  std::shared_ptr<const PoolData> data;
};

/// Over all its layers.
std::int64_t slot_bytes(const Pool& pool);

/// One layer's tensor in "states", "conv_states", "logs" or "state_scales", if the format has it.
std::optional<Tensor> pool_tensor(const Pool& pool, std::string_view list, std::int64_t layer);

/// Every kernel that the layer can need with that pool or with none, the pool's own included.
std::vector<std::string> kernels(const Layer& layer, const std::optional<Pool>& pool,
                                 const std::optional<Target>& target = {});

/// Fills the disk cache with those.
std::vector<std::string> precompile(const Layer& layer, const std::optional<Pool>& pool,
                                    const std::optional<Target>& target = {});

}  // namespace plait
