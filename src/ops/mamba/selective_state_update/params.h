// What host and device share: a kernel's compile-time Config and its run-time Params.
#pragma once

#include "core/packing.h"
#include "ops/mamba/recurrence.h"

namespace plait::ssu {

inline constexpr int max_tokens = 16;
using mamba::max_dstate;

/// A tile is the rows of one head that a warp holds in registers. It is cut into 16-byte chunks: a
/// team of `lanes` lanes shares a row, and each team has `rows` rows. A block owns `warps * tiles`
/// consecutive tiles of one group, so that it needs one B and one C.
struct Config {
  // From the call. An absent tensor has DType::none.
  DType state, input, dt, A, D, z, dt_bias;
  int head_dim, dstate, heads_per_group;
  bool tied;        ///< A is constant along dstate, so a row has one decay.
  bool indexed;     ///< state_batch_indices
  bool redirected;  ///< dst_state_batch_indices
  bool ragged;      ///< cu_seqlens
  bool accepted;    ///< num_accepted_tokens
  bool snapshots;   ///< intermediate_states_buffer
  bool tree;        ///< retrieve_parent_token
  bool early;       ///< early_state_load
  bool dense;       ///< In the pool and the snapshots, a head's rows follow each other.
  int alignment;    ///< Of every state row's start and end, in bytes.

  // From the plan.
  int tokens;  ///< The most that a sequence may have.
  int lanes, rows, warps, tiles;
  int stages;    ///< Tiles in a warp's ring of bulk copies; 0 for direct loads.
  bool skewed;   ///< Each team starts at another chunk of its row, to spare shared memory's banks.
  int resident;  ///< Blocks that must fit on a multiprocessor, which caps their registers.
  bool state_first;    ///< The state is requested before the operands, and not after.
  bool release_first;  ///< The next kernel may start before this one's wait, and not after.

  PLAIT_FIELDS(state, input, dt, A, D, z, dt_bias, head_dim, dstate, heads_per_group, tied, indexed,
               redirected, ragged, accepted, snapshots, tree, early, dense, alignment, tokens,
               lanes, rows, warps, tiles, stages, skewed, resident, state_first, release_first)

  [[nodiscard]] constexpr int threads() const { return 32 * warps; }
  [[nodiscard]] constexpr int blocks_per_sm() const { return resident; }
  [[nodiscard]] constexpr int row_bytes() const { return dstate * size_of(state); }
  [[nodiscard]] constexpr int chunks_per_lane() const { return ceil_div(row_bytes(), 16 * lanes); }
  [[nodiscard]] constexpr int padded_dstate() const {
    return chunks_per_lane() * lanes * (state == DType::float32 ? 4 : 8);
  }
  [[nodiscard]] constexpr int teams() const { return 32 / lanes; }
  [[nodiscard]] constexpr int tile_rows() const { return teams() * rows; }
  [[nodiscard]] constexpr int head_tiles() const { return ceil_div(head_dim, tile_rows()); }
  [[nodiscard]] constexpr int group_tiles() const { return head_tiles() * heads_per_group; }
  [[nodiscard]] constexpr int block_tiles() const { return warps * tiles; }
  [[nodiscard]] constexpr int block_rows() const { return block_tiles() * tile_rows(); }
  [[nodiscard]] constexpr int group_blocks() const {
    return ceil_div(group_tiles(), block_tiles());
  }

  /// An upper bound that each kernel asserts of its struct.
  [[nodiscard]] constexpr int shared_bytes() const {
    const int per_token = 8 * padded_dstate() + 24 * block_rows() + 32;
    return tokens * per_token + warps * stages * (tile_rows() * row_bytes() + 16) + 256;
  }
};

/// Inputs are indexed [sequence, token, head or group, channel or dstate]. Packed inputs have
/// stride 0 between sequences, and count tokens from the start of the batch.
struct Params {
  Indices source;
  i64 slots, pad_slot_id;
  View<4> state;
  int batch;
  int tokens;  ///< Per sequence; with cu_seqlens, the most that one may have.
  mamba::StepRule step;
  bool update_state, dependent;
  View<4> B, C, x, dt, out;
  View<3> A;
  View<2> D, dt_bias;
  View<4> z;
  Indices destination, accepted, snapshot_rows, parents;
  int source_columns, destination_columns;
  Packing packing;  ///< Without cu_seqlens, it has the sequences and no tokens.
  View<5> snapshots;
  i64 snapshot_capacity;
};

}  // namespace plait::ssu
