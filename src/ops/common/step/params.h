// What host and device share for every decode step: the compile-time Config and the run-time
// Params that each operation's own extend.
//
// The names are Mamba's. A head's state has `head_dim` rows of `dstate`, and a token brings a value
// x for each row, a vector B that is written into the rows and a vector C that reads them. For the
// delta rule those are v, k and q, and a group is a key head.
//
// Device code takes the Config as `auto`, since NVRTC does not convert a template argument to its
// base.
#pragma once

#include "core/drafts.h"
#include "core/packing.h"
#include "core/rounding.h"
#include "ops/common/step/log.h"

namespace plait::step {

inline constexpr int max_tokens = 16;
inline constexpr int max_dstate = 256;
/// With a log, four lanes share a row, as in an mma.sync fragment.
inline constexpr int log_lanes = 4;
/// Heads times head_dim. It keeps tile indices in 32 bits.
inline constexpr i64 max_channels = i64{1} << 22;

/// Which of the StepOptions the call has.
struct Protocol {
  bool indexed;     ///< state_batch_indices
  bool redirected;  ///< dst_state_batch_indices
  bool ragged;      ///< cu_seqlens
  bool accepted;    ///< num_accepted_tokens
  bool path;        ///< accepted_token_indices
  bool snapshots;   ///< intermediate_states_buffer
  bool tree;        ///< retrieve_parent_token
  bool early;       ///< early_state_load
  bool scaled;      ///< state_scale
  bool zero_pads;   ///< pad_reads_zero
  int log;          ///< Its length, or 0 without one.
  int tokens;       ///< From the plan: the most that a sequence may have.

  PLAIT_FIELDS(indexed, redirected, ragged, accepted, path, snapshots, tree, early, scaled,
               zero_pads, log, tokens)
};

struct Routing {
  Indices source;
  i64 slots, pad_slot_id;
  int batch;
  int tokens;  ///< Per sequence; with cu_seqlens, the most that one may have.
  bool update_state, dependent;
  Indices destination, accepted, snapshot_rows, parents;
  Path path;
  int source_columns, destination_columns;
  Packing packing;  ///< Without cu_seqlens, it has the sequences and no tokens.
  i64 snapshot_capacity;
};

/// A tile is the rows of one head that a warp holds in registers. It is cut into 16-byte chunks: a
/// team of `lanes` lanes shares a row, and each team has `rows` rows. A block owns `warps * tiles`
/// consecutive tiles of one group, so that it needs one B and one C.
struct Config : Protocol {
  // From the call.
  DType state, input;
  int head_dim, dstate, heads_per_group;
  bool transposed;       ///< In the pool and the snapshots, columns are contiguous, and not rows.
  bool dense;            ///< There, a head's contiguous lines follow each other.
  int alignment;         ///< Of every such line's start and end, in bytes.
  bool per_channel_log;  ///< It is KDA's, with a decay for each channel.
  bool factored_log;     ///< It is Mamba's, whose values are two factors.
  int philox_rounds;     ///< 0 to round to nearest.

  // From the plan.
  int lanes, rows, warps, tiles;
  int stages;    ///< Tiles in a warp's ring of bulk copies; 0 for direct loads.
  bool skewed;   ///< Each team starts at another chunk of its row, to spare shared memory's banks.
  int resident;  ///< Blocks that must fit on a multiprocessor, which caps their registers.
  bool state_first;    ///< The state is requested before the operands, and not after.
  bool release_first;  ///< The next kernel may start before this one's wait, and not after.
  bool l2_prefetch;    ///< A tile is also asked into L2 as one run, just before its loads.

  PLAIT_FIELDS(Protocol(*this), state, input, head_dim, dstate, heads_per_group, transposed, dense,
               alignment, per_channel_log, factored_log, philox_rounds, lanes, rows, warps, tiles,
               stages, skewed, resident, state_first, release_first, l2_prefetch)

  constexpr int threads() const { return 32 * warps; }
  constexpr int blocks_per_sm() const { return resident; }
  constexpr int chunk() const { return 16 / greater(size_of(state), 1); }
  constexpr int row_bytes() const { return dstate * size_of(state); }
  constexpr int line_bytes() const { return (transposed ? head_dim : dstate) * size_of(state); }
  constexpr int chunks_per_lane() const { return ceil_div(row_bytes(), 16 * lanes); }
  constexpr int padded_dstate() const { return chunks_per_lane() * lanes * chunk(); }
  constexpr int teams() const { return 32 / lanes; }
  constexpr int tile_rows() const { return teams() * rows; }
  constexpr int head_tiles() const { return ceil_div(head_dim, tile_rows()); }
  constexpr int group_rows() const { return head_dim * heads_per_group; }
  constexpr int group_tiles() const { return head_tiles() * heads_per_group; }
  constexpr int warp_rows() const { return tiles * tile_rows(); }
  constexpr int block_tiles() const { return warps * tiles; }
  constexpr int block_rows() const { return block_tiles() * tile_rows(); }
  constexpr int group_blocks() const { return ceil_div(group_tiles(), block_tiles()); }
  /// If not, keeping a state is more than a conversion of each element.
  constexpr bool rounds_plainly() const { return !scaled && philox_rounds == 0; }

  constexpr LogLayout log_layout() const {
    const LogKind delta = per_channel_log ? LogKind::kda : LogKind::delta_rule;
    return {heads_per_group, head_dim, dstate, size_of(input),
            factored_log ? LogKind::mamba2 : delta};
  }
  /// A log needs one decay and rate for each head, so they are staged for a tile's first row alone.
  constexpr int gate_rows() const { return log > 0 ? tile_rows() : 1; }
  /// B and C have at most 11 bits where they meet the state.
  constexpr bool vectors_fit_tf32() const { return size_of(input) == 2 && !per_channel_log; }
  constexpr bool multiplies_as_stored() const { return vectors_fit_tf32() && state == input; }
  constexpr DType log_values() const { return factored_log ? input : DType::float32; }
  constexpr int log_decay_rows() const { return per_channel_log ? 1 + log : block_tiles(); }
  constexpr int log_decay_columns() const {
    return per_channel_log ? padded_dstate() : round_up(log * log_layout().head_gates(), 4);
  }
  constexpr int log_shared_bytes() const {
    const int shared =
        log * log_layout().vector_bytes() + 4 * log_decay_rows() * log_decay_columns();
    const int per_token = 8 * (block_rows() + log + tokens + 4);
    return log == 0 ? 0
                    : log * log_layout().value_bytes() * block_rows() + shared + tokens * per_token;
  }

  /// An upper bound that each kernel asserts of its struct.
  constexpr int shared_bytes() const {
    const int per_token = 8 * padded_dstate() + 24 * block_rows() + 48;
    return tokens * per_token + warps * stages * (tile_rows() * row_bytes() + 16) +
           log_shared_bytes() + 256;
  }
};

/// Inputs are indexed [sequence, token, head or group, channel or dstate]. Packed inputs have
/// stride 0 between sequences, and count tokens from the start of the batch.
struct Params : Routing {
  View<4> state;
  View<4> B, C, x, out;
  View<5> snapshots;
  View<2> log;  ///< [slot, group]
  View<3> scales;
  View<4> snapshot_scales;
  const char* seed;
};

}  // namespace plait::step
