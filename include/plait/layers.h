// Written by `python -m api` from api/operations. Edit those, not this.
//
// Layers, and the pools that hold their slots. docs/layers.md gives the rules.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "plait/handles.h"
#include "plait/plan.h"
#include "plait/tensor.h"

namespace plait {

/// What every layer has.
struct LayerOptions {
  /// `[channels, width]` or `[channels, 1, width]`, oldest input first.
  Tensor conv_weight;
  /// `[channels]`.
  std::optional<Tensor> conv_bias{};
  /// "silu", or none.
  std::optional<std::string_view> conv_activation = "silu";
  /// `[heads * head_dim]`, or for the delta rule `[value_dim]`. Without it, there is no norm.
  std::optional<Tensor> norm_weight{};
  /// Added to the norm's mean.
  double norm_eps = 1e-06;
  /// "silu", "sigmoid", or none for a layer that leaves the gate to its caller.
  std::optional<std::string_view> gate_activation = "silu";
  /// Whether the norm comes before the gate. By default it does in the delta rule only.
  std::optional<bool> norm_before_gate{};
  /// Of the inputs and outputs: "bfloat16", "float16" or "float32". By default that of
  /// `conv_weight`.
  std::optional<std::string_view> dtype{};
};

/// The outputs of a layer's input projections, as they come, all in the layer's dtype.
struct LayerInputs {
  /// `[..., width]`.
  Tensor projection;
  /// `[..., heads * head_dim]`, if the gate is not in the projection.
  std::optional<Tensor> z{};
  /// For Gated DeltaNet, `[..., 2 * heads]`, holding `b` and `a`.
  std::optional<Tensor> ba{};
  /// Otherwise for the delta rule, `[..., heads]`.
  std::optional<Tensor> b{};
  /// Likewise; for KDA, `[..., heads * key_dim]`.
  std::optional<Tensor> a{};
};

struct Mamba2LayerArgs {
  LayerOptions options;
  /// `[heads]`.
  Tensor A;
  /// The channels of x in a head.
  std::int64_t head_dim;
  /// The channels of B in a group. The groups follow from that.
  std::int64_t dstate;
  /// `[heads]` or `[heads, head_dim]`.
  std::optional<Tensor> D{};
  /// `[heads]`.
  std::optional<Tensor> dt_bias{};
  /// Whether dt goes through a softplus.
  bool dt_softplus = true;
  /// The `(low, high)` to which dt is clamped.
  std::optional<std::pair<double, double>> dt_limit{};
  /// By default the channels of one group of heads.
  std::optional<std::int64_t> norm_group_size{};
};

/// A Mamba-2 layer. Its projection holds z, x, B, C and dt, and its channels are x, B and C.
///
/// It keeps views of the weights, and so sees what is later written into them.
Layer make_mamba2_layer(const Mamba2LayerArgs& args);

struct GatedDeltaNetLayerArgs {
  LayerOptions options;
  /// `[heads]`.
  Tensor A_log;
  /// The channels of k in a key head. The key heads follow.
  std::int64_t key_dim;
  /// The channels of v in a head.
  std::int64_t value_dim;
  /// `[heads]`.
  std::optional<Tensor> dt_bias{};
  /// Multiplies `sigmoid(b)`.
  double beta_scale = 1.0;
  /// Of q. By default `key_dim ** -0.5`.
  std::optional<double> scale{};
  /// Divides q and k by the root of 1e-6 plus their sum of squares.
  bool use_qk_l2norm = true;
  /// `projection` and `ba` hold their parts key head by key head, as in Qwen3-Next.
  bool interleaved = false;
};

/// A Gated DeltaNet layer. Its projection holds q, k, v and, if it has room, z. Its channels are q,
/// k and v.
///
/// The log of its decay is `-exp(A_log) * softplus(a + dt_bias)`. It keeps views of the weights,
/// and so sees what is later written into them.
Layer make_gated_delta_net_layer(const GatedDeltaNetLayerArgs& args);

struct KdaLayerArgs {
  LayerOptions options;
  /// `[heads]`.
  Tensor A_log;
  /// The channels of k in a key head. The key heads follow.
  std::int64_t key_dim;
  /// The channels of v in a head.
  std::int64_t value_dim;
  /// `[heads * key_dim]`, `[heads, key_dim]` or `[heads]`.
  std::optional<Tensor> dt_bias{};
  /// Multiplies `sigmoid(b)`.
  double beta_scale = 1.0;
  /// Of q. By default `key_dim ** -0.5`.
  std::optional<double> scale{};
  /// Divides q and k by the root of 1e-6 plus their sum of squares.
  bool use_qk_l2norm = true;
  /// Makes the log of the decay `lower_bound * sigmoid(exp(A_log) * (a + dt_bias))`.
  std::optional<double> lower_bound{};
};

/// A KDA layer, with a decay for each key channel. Its projection holds q, k, v and, if it has
/// room, z. Its channels are q, k and v.
///
/// The log of its decay is `-exp(A_log) * softplus(a + dt_bias)`. It keeps views of the weights,
/// and so sees what is later written into them.
Layer make_kda_layer(const KdaLayerArgs& args);

struct PoolArgs {
  /// Those whose slots it holds.
  std::span<const Layer> layers;
  /// How many to allocate.
  std::optional<std::int64_t> slots{};
  /// "float32", "bfloat16", "float16", "int16", "int8" or "byte_planes". By default the dtype of
  /// `states`, or "float32".
  std::optional<std::string_view> state_format{};
  /// The most that a sequence has in a step, up to 16.
  std::int64_t max_tokens = 1;
  /// The tokens that a slot logs before its state is written, from `max_tokens` to 16. With 0 there
  /// is no log: slots are always settled, and drafts cannot be rejected.
  std::int64_t log_length = 16;
  /// Each `[slots, heads, head_dim, dstate]`; byte planes double the rows.
  std::span<const Tensor> states{};
  /// Each `[slots, channels, columns]`.
  std::span<const Tensor> conv_states{};
  /// Each uint8 `[slots, bytes]`, aligned to 16 bytes.
  std::span<const Tensor> logs{};
  /// Each `[slots, heads, scales]`, for the integer formats.
  std::span<const Tensor> state_scales{};
  /// Without a log, how many of a convolution state's first columns are past inputs. By default one
  /// fewer than the width.
  std::optional<std::int64_t> conv_history{};
  /// Every call skips this slot, like any outside the pool.
  std::int64_t pad_slot_id = -1;
  /// One int64. With it, states are rounded at random, so that errors do not add up.
  std::optional<Tensor> rand_seed{};
  /// Of the generator for that.
  std::int64_t philox_rounds = 10;
};

/// The slots of any number of layers that have one kind and one size.
///
/// Give either `slots`, and it allocates empty ones, or an engine's memory: a tensor for each layer
/// in each list that the format has, all with the same strides. A slot of that memory must be
/// cleared, copied into, or prefilled without an initial state before anything else. A pool of 0
/// slots tells the shapes and dtypes, and the bytes that a slot needs.
Pool make_pool(const PoolArgs& args);

struct LayerStepArgs {
  Layer layer;
  /// One that holds this layer's slots.
  Pool pool;
  LayerInputs inputs;
  /// `[batch]`; each sequence's slot. By default sequence i has slot i. A pad outputs zeros.
  std::optional<Tensor> state_batch_indices{};
  /// `[batch + 1]` offsets of packed sequences. Rows past `max_tokens` of one are zero.
  std::optional<Tensor> cu_seqlens{};
  /// `[batch, T]`; the earlier token whose state each token continues.
  std::optional<Tensor> retrieve_parent_token{};
  /// `[..., heads * head_dim]`. Python allocates it if it is absent.
  Tensor out;
  /// "auto", "cluster" or "split".
  std::string_view algorithm = "auto";
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later).
  bool enable_pdl = false;
  /// With `enable_pdl`, reads the indices, the weights and the slots before that kernel ends. No
  /// kernel that may still be running may write those.
  bool early_state_load = false;
};

/// One token of each sequence, or its drafts: the convolution, recurrence, gate and norm.
///
/// `...` is `batch`, or `batch, T`, or with `cu_seqlens` `tokens`. The slot keeps the last token
/// and its ancestors, so in a chain all, unless the pool is then told which to accept.
void layer_step(const LayerStepArgs& args, Stream stream = nullptr);
Plan explain(const LayerStepArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const LayerStepArgs& args,
                                    const std::optional<Target>& target = {});

struct LayerPrefillArgs {
  Layer layer;
  /// One that holds this layer's slots. Without, sequences start from zero and nothing is kept.
  std::optional<Pool> pool{};
  LayerInputs inputs;
  /// `[batch]`; each sequence's slot. By default sequence i has slot i. A pad outputs zeros.
  std::optional<Tensor> state_batch_indices{};
  /// `[sequences + 1]` offsets. By default all tokens are one sequence.
  std::optional<Tensor> query_start_loc{};
  /// With `query_start_loc`, the most tokens that a sequence has. It only decides whether long ones
  /// are cut along time, so a wrong value costs speed alone.
  std::optional<std::int64_t> max_query_len{};
  /// `[sequences]` flags. A sequence without one starts from zero, and its slot is not read.
  std::optional<Tensor> has_initial_state{};
  /// `[sequences]` or `[sequences, checkpoints]`. The state after that many of the sequence's
  /// tokens is kept; 0 means none, and more than it has means all.
  std::optional<Tensor> checkpoint_offsets{};
  /// Shaped like `checkpoint_offsets`; the slot for each.
  std::optional<Tensor> checkpoint_indices{};
  /// `[..., heads * head_dim]`. Python allocates it if it is absent.
  Tensor out;
  /// uint8, of at least the plan's `workspace_bytes`; it may hold anything. Python allocates one if
  /// it is absent and needed.
  std::optional<Tensor> workspace{};
  /// "auto", "wgmma", "mma" or "sequential".
  std::string_view algorithm = "auto";
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later).
  bool enable_pdl = false;
};

/// The same for packed sequences of any length. It leaves their slots settled.
///
/// `...` is `tokens`. A checkpoint is a whole slot, from which a request can go on.
void layer_prefill(const LayerPrefillArgs& args, Stream stream = nullptr);
Plan explain(const LayerPrefillArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const LayerPrefillArgs& args,
                                    const std::optional<Target>& target = {});

struct PoolAcceptArgs {
  Pool pool;
  /// `[requests]` slots.
  Tensor state_batch_indices;
  /// `[requests]`; each is clamped to between 1 and the drafts.
  Tensor num_accepted_tokens;
  /// `[batch, T]`; after a tree, which tokens were accepted.
  std::optional<Tensor> accepted_token_indices{};
  /// "auto" or "simple".
  std::string_view algorithm = "auto";
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later).
  bool enable_pdl = false;
};

/// Keeps some of the drafts of those slots' last step, and drops the rest.
///
/// A slot has drafts from a step until it is next accepted, stepped, prefilled, settled or cleared.
/// One that has none stays as it is.
void pool_accept(const PoolAcceptArgs& args, Stream stream = nullptr);
Plan explain(const PoolAcceptArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const PoolAcceptArgs& args,
                                    const std::optional<Target>& target = {});

struct PoolCopyArgs {
  Pool pool;
  /// `[requests]` slots.
  Tensor state_batch_indices;
  /// `[requests]` slots, none of which another one reads.
  Tensor dst_state_batch_indices;
  /// "auto" or "simple".
  std::string_view algorithm = "auto";
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later).
  bool enable_pdl = false;
};

/// Makes other slots the same as those, with their drafts. Several may copy one slot.
void pool_copy(const PoolCopyArgs& args, Stream stream = nullptr);
Plan explain(const PoolCopyArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const PoolCopyArgs& args,
                                    const std::optional<Target>& target = {});

struct PoolClearArgs {
  Pool pool;
  /// `[requests]` slots.
  Tensor state_batch_indices;
  /// "auto" or "simple".
  std::string_view algorithm = "auto";
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later).
  bool enable_pdl = false;
};

/// Makes those slots what they are before a request's first token.
void pool_clear(const PoolClearArgs& args, Stream stream = nullptr);
Plan explain(const PoolClearArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const PoolClearArgs& args,
                                    const std::optional<Target>& target = {});

struct PoolSettleArgs {
  Pool pool;
  /// `[requests]` slots.
  Tensor state_batch_indices;
  /// A pool with as many layers, of the same kind and size.
  std::optional<Pool> into{};
  /// `[requests]` slots of `into`. By default request i has slot i.
  std::optional<Tensor> dst_state_batch_indices{};
  /// "auto" or "simple".
  std::string_view algorithm = "auto";
  /// Launches as a programmatic dependent of the kernel before (sm_90 and later).
  bool enable_pdl = false;
};

/// Makes the states and convolution states of those slots ordinary, and empties their logs.
///
/// With `into`, it leaves those slots as they are, and puts the result in another pool's, which may
/// have another format.
void pool_settle(const PoolSettleArgs& args, Stream stream = nullptr);
Plan explain(const PoolSettleArgs& args, const std::optional<Target>& target = {});
std::vector<std::string> precompile(const PoolSettleArgs& args,
                                    const std::optional<Target>& target = {});

}  // namespace plait
