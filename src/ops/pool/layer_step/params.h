// What host and device share: a kernel's compile-time Config and its run-time Params.
#pragma once

#include "core/packing.h"
#include "ops/delta/recurrence.h"
#include "ops/mamba/recurrence.h"
#include "ops/norm/config.h"
#include "ops/pool/layout.h"

namespace plait::pool::step {

/// A block owns some of a group's heads, or a part of one, for one sequence.
struct Config : Layout {
  // From the layer. An absent tensor has DType::none.
  DType conv_weight, conv_bias, A, D, dt_bias;
  bool silu, l2_norm, bounded;
  norm::Config norm;

  // From the pool.
  int alignment;  ///< Of the state's rows.
  bool dense;     ///< A head's rows follow each other.
  int philox_rounds;

  // From the call.
  bool tree;
  bool aligned;  ///< Inputs, weights and outputs all move four elements at a time.

  // From the plan.
  int tokens;  ///< The most that a sequence may have.
  int block_heads, head_parts;
  int warps, resident;
  int conv_channels;  ///< For each thread.
  int norm_blocks;    ///< That share a norm group, as a cluster; 0 if a second launch takes it.
  bool bulk;          ///< TMA loads the state.
  bool streaming;     ///< It is the first to leave L2.
  int order;

  PLAIT_FIELDS(Layout(*this), conv_weight, conv_bias, A, D, dt_bias, silu, l2_norm, bounded, norm,
               alignment, dense, philox_rounds, tree, aligned, tokens, block_heads, head_parts,
               warps, resident, conv_channels, norm_blocks, bulk, streaming, order)

  constexpr int threads() const { return 32 * warps; }
  constexpr int blocks_per_sm() const { return resident; }
  constexpr int width() const { return history + 1; }
  /// Of one head in a block, with its padding.
  constexpr int part_rows() const { return head_tiles() / head_parts * tile_rows; }
  constexpr int block_rows() const { return block_heads * part_rows(); }
  constexpr int block_tiles() const { return block_rows() / tile_rows; }
  constexpr int group_blocks() const { return heads_per_group / block_heads * head_parts; }
  constexpr int row_bytes() const { return columns() * size_of(state); }
  constexpr int conv_items() const { return (2 * columns() + block_rows()) / conv_channels; }
  /// Half a warp has each head's gates.
  constexpr int gate_warps() const { return ceil_div(block_heads, 2); }
  /// The last warps load all but the convolution's operands. If none can be spared, all do.
  constexpr int loader_warps() const {
    const int spare = warps - ceil_div(conv_items(), 32);
    return spare >= gate_warps() ? spare : warps;
  }
  constexpr int loaders() const { return 32 * loader_warps(); }
  /// Each token reads the state with C, and in the delta rule with B too.
  constexpr int token_probes() const { return delta_rule ? 2 : 1; }
  constexpr int probes() const { return token_probes() * tokens; }
  /// The state's columns have factors of their own.
  constexpr bool by_column() const { return planes || per_channel; }
  /// Of the products with a state of floats.
  constexpr DType product_dtype() const {
    return state == DType::float16 ? DType::float16 : DType::bfloat16;
  }
  constexpr int token_quads() const { return ceil_div(tokens, 4); }
  /// Column scales make each head's probes differ.
  constexpr int probe_sets() const { return planes ? block_heads : 1; }
  constexpr int probe_element_bytes() const { return scaled() ? 1 : 2; }
  /// The part of a probe that meets 16 bytes of a row.
  constexpr int probe_piece() const {
    return 16 / greater(size_of(state), 1) * probe_element_bytes();
  }
  /// Of the numbers that are worked out in fp32 for a product with the log.
  constexpr int derived_parts() const { return coarse() ? 1 : 2; }
  /// Of the keys in shared memory. KDA's have been multiplied by their later decays.
  constexpr int staged_parts() const {
    return per_channel ? greater(derived_parts(), key_parts()) : key_parts();
  }

  /// An upper bound that the kernel asserts of its struct.
  constexpr int shared_bytes() const {
    const int vector = 2 * (columns() + 8);
    const int padded_tokens = round_up(tokens, 4);
    const int log = 16 * (value_parts() * 2 * (block_rows() + 8) + staged_parts() * vector);
    const int probing =
        2 * tokens * (vector * (key_parts() + (per_channel ? staged_parts() : 0)) + 4) +
        probe_sets() * (2 * probes() + 1) * columns() * probe_element_bytes() +
        block_heads * probes() * (68 + 4 * padded_tokens);
    const int folding = block_heads * (64 + (planes ? 4 * columns() : 0));
    const int by_channel = (per_channel ? 16 * gate_bytes() + 4 * tokens * columns() : 0) +
                           (by_column() ? 4 * block_heads * columns() : 0);
    const int by_row = tokens * (4 + size_of(input)) + size_of(norm.weight) + (scaled() ? 4 : 0) +
                       (D == DType::none ? 0 : 4);
    const int gates = block_heads * (80 + 4 * tokens * (padded_tokens + 2));
    return round_up(block_rows() * (row_bytes() + by_row) + log + greater(probing, folding) +
                        by_channel + gates + tokens * (40 + 8 * norm_blocks) + 176,
                    128);
  }
};

struct Weights {
  View<2> conv, D, dt_bias;  ///< The last two are [head, channel].
  View<1> conv_bias, A;
  View<1> norm;  ///< By norm group.
  float eps;
  mamba::StepRule step_size;
  float lower_bound, beta_scale, scale;
};

/// Each is [sequence, token, group], and contiguous within a group. Packed ones have stride 0
/// between sequences, and count tokens from the start of the batch.
struct Inputs {
  View<3> B, C, x, z;
  View<3> decay, beta;  ///< dt or a, and b.
};

struct Params {
  Indices slots;    ///< Null if sequence i has slot i.
  Packing packing;  ///< Without offsets, it has one sequence's tokens.
  Indices parents;
  i64 pool_slots, pad_slot_id;
  int most;  ///< Tokens of a sequence.
  int groups;
  bool dependent, early;
  Memory memory;
  Strides strides;
  Inputs inputs;
  View<2> out;
  Weights weights;
  const char* seed;
};

PLAIT_INLINE i64 slot_of(const Params& p, int sequence) {
  return p.slots.view.data == nullptr ? sequence
                                      : live_slot(p.slots(sequence), p.pool_slots, p.pad_slot_id);
}

constexpr bool is_packed(const Params& p) { return p.packing.offsets.view.data != nullptr; }

/// With packed sequences, one is visited even if there is none, to zero the rows.
constexpr int visited_sequences(const Params& p) {
  return is_packed(p) ? p.packing.sequences_to_visit() : p.packing.sequences;
}

/// `row` counts through all the heads, without padding.
PLAIT_INLINE const char* gate_at(Config c, const Params& p, int sequence, i64 token, int row) {
  const int group_rows = c.heads_per_group * c.head_dim;
  return p.inputs.z.at(sequence, token, row / group_rows) +
         i64{row % group_rows} * size_of(c.input);
}

/// A sequence's tokens in a step, and which each one continues.
struct Drafts {
  u64 parents;  ///< For a tree, four bits to a token: its parent's index plus one.
  int count;

  static PLAIT_INLINE u64 parent_bits(i64 given, int token) {
    return static_cast<u64>(clamped<i64>(given, -1, token - 1) + 1) << 4 * token;
  }

  /// Past the root, it counts down through the slot's past tokens from -1.
  PLAIT_INLINE int parent(bool tree, int token) const {
    return tree && token >= 0 ? static_cast<int>(parents >> 4 * token & 15) - 1 : token - 1;
  }

  /// A bit for the token and each of its ancestors.
  PLAIT_INLINE u32 path(bool tree, int token) const {
    if (!tree) return (2U << token) - 1;
    u32 found = 0;
    // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): tokens are below 16.
    for (; token >= 0; token = parent(tree, token)) found |= 1U << token;
    return found;
  }

  PLAIT_INLINE u32 live(bool tree) const { return path(tree, count - 1); }
  PLAIT_INLINE int rank(bool tree, int token) const {
    return tree ? rank_of(token, live(tree)) : token;
  }
};

/// Of the delta rule, in base 2.
PLAIT_INLINE float log_decay(Config c, const Weights& w, float a, float A_log, float dt_bias) {
  const delta::GateForm form{.decay = {},
                             .A_log = {},
                             .dt_bias = {},
                             .beta = {},
                             .per_channel = {},
                             .linear = false,
                             .raw_decay = true,
                             .bounded = c.bounded,
                             .raw_beta = true,
                             .l2_norm = {}};
  delta::Gates gates{};
  gates.lower_bound = w.lower_bound;
  // Any decay below this is zero in fp32, and its logarithm fits fp16.
  return greater(gates.log_alpha(form, a, A_log, dt_bias) * log2_e, -1000.0F);
}

/// A head's decay, and dt or beta. KDA's decay is 1 here.
struct Gate {
  float decay, rate;

  static PLAIT_INLINE Gate of(Config c, const Weights& w, float a, float b, float A,
                              float dt_bias) {
    if (c.delta_rule) {
      return {c.per_channel ? 1 : power_of_2(log_decay(c, w, a, A, dt_bias)),
              w.beta_scale * sigmoid(b)};
    }
    const float dt = w.step_size(a, dt_bias);
    return {mamba::decay_of(A, dt), dt};
  }
};

/// What q or k is multiplied by, given the sum of its squares.
PLAIT_INLINE float unit_scale(Config c, float squares) {
  return c.l2_norm ? inverse_root(squares + 1e-6F) : 1;
}

}  // namespace plait::pool::step
