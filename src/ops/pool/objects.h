// What a Layer and a Pool hold. All of it is checked once, when they are made.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "core/checks.h"
#include "ops/pool/layer_step/params.h"
#include "plait/delta_rule.h"
#include "plait/layers.h"

namespace plait {

struct LayerData {
  const char* family;
  /// The layer's own fields of each.
  pool::step::Config config;
  pool::step::Weights weights;
  int groups;
  bool interleaved;
  Device device;

  // As the other operations take them.
  ConvFilter conv;
  OutputNorm norm;
  Tensor A;  ///< Or A_log.
  std::optional<Tensor> D, dt_bias;
  std::optional<std::pair<double, double>> dt_limit;
  DeltaRuleGates gates;

  /// It has the weights, and points into this object.
  Checker checker;

  int heads() const { return groups * config.heads_per_group; }
  int rows() const { return heads() * config.head_dim; }
  int channels() const { return rows() + 2 * groups * config.dstate; }
};

struct PoolData {
  /// As `pool::Memory` orders them.
  static constexpr std::array lists{"states", "conv_states", "logs", "state_scales"};

  struct Member {
    Layer layer;
    std::array<std::optional<Tensor>, lists.size()> tensors;
    pool::Memory memory;
    /// It has the layer's weights and those tensors.
    Checker checker;
  };

  std::vector<Member> members;
  std::vector<const LayerData*> layers;  ///< Those of the members, close together for a search.
  pool::Layout layout;
  pool::Strides strides;
  int groups;
  i64 slots, pad_slot_id;
  int alignment;  ///< Of every row of every state.
  std::optional<Tensor> rand_seed;
  int philox_rounds;  ///< 0 to round to nearest.
  Device device;
  std::shared_ptr<void> owned;

  /// Throws if the pool does not hold it.
  const Member& member(const Layer& layer) const;
  const char* seed() const {
    return rand_seed ? static_cast<const char*>(rand_seed->data) : nullptr;
  }
};

/// Throws for a handle that was never made.
const LayerData& data_of(const char* name, const Layer& layer);
const PoolData& data_of(const char* name, const Pool& pool);

/// Throws unless `layer` has the kind and the sizes of `first`.
void require_like(const std::string& name, const LayerData& layer, const char* first_name,
                  const LayerData& first);

/// For a call without indices, in which sequence i has slot i.
void require_slot_each(const char* name, const PoolData& pool, i64 sequences);

/// Throws if two layers' slots share memory. The indices are for the message.
void require_apart(const PoolData::Member& one, std::size_t index, const PoolData::Member& other,
                   std::size_t other_index);

}  // namespace plait
