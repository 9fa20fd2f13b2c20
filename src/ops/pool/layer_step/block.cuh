// What a block of a step with a log owns (logged.cuh), and its shared memory.
#pragma once

#include "device/barrier.cuh"
#include "device/elements.cuh"
#include "ops/pool/layer_step/params.h"

namespace plait::pool::step {

inline constexpr DType bf16 = DType::bfloat16;

/// An array's length, if a kernel needs it at all.
constexpr int if_used(bool used, int length) { return used ? length : 1; }

/// Rows of 16-bit elements are padded by a chunk, to spread them over the banks.
template <auto c>
struct Shared {
  static constexpr int rows = c.block_rows();
  static constexpr int heads = c.block_heads;
  static constexpr int columns = c.columns();
  static constexpr int tokens = c.tokens;
  static constexpr int probes = c.probes();
  static constexpr int padded_tokens = round_up(tokens, 4);
  static constexpr bool kda = c.per_channel;

  /// What the rows are multiplied by. Vector `t` is token t's C, and `tokens + t` its B.
  struct Probing {
    alignas(16) u16 vectors[c.key_parts()][2 * tokens][columns + 8];
    /// KDA's, times the decays of their token and its ancestors.
    alignas(16) u16
        decayed[if_used(kda, c.staged_parts())][if_used(kda, probes)][if_used(kda, columns + 8)];
    /// For each 64 bytes of a row, the high and the low part of each probe.
    alignas(16) char parts[c.probe_sets()][c.row_bytes() / 64][2 * probes + 1][4 * c.probe_piece()];
    /// Likewise for the log's values, as each lane of a quad takes them.
    alignas(8) u32 log_weights[heads][2 * probes][4][2];
    alignas(16) float fresh_weights[heads][probes][padded_tokens];
    float state_weights[heads][probes];
    float units[2 * tokens];  ///< The norms' inverses, and q's scale.
  };

  struct Folding {
    alignas(16) float inverses[if_used(c.planes, heads)][if_used(c.planes, columns)];
    alignas(16) float energies[heads][most_entries];
  };

  /// A head's decays, and for Mamba its dt.
  struct Gates {
    alignas(16) float later[most_entries];  ///< From each entry to the log's end.
    float between[tokens][padded_tokens];   ///< To each token from each of its ancestors.
    float path[tokens];                     ///< To each token from the log's end.
    float rate[tokens];
    float total;  ///< Over the log.
  };

  alignas(128) char state[rows][c.row_bytes()];
  alignas(16) u16 values[c.value_parts()][most_entries][rows + 8];
  union {
    alignas(16) u16 keys[c.staged_parts()][most_entries][columns + 8];
    Chunk key_fragments[c.staged_parts()][columns / 16][warp_size];  ///< For a fold.
  };
  union {
    Probing probing;
    Folding folding;
  };
  alignas(16) char log_decays[if_used(kda, most_entries)][if_used(kda, c.gate_bytes())];
  alignas(16) float decays[if_used(kda, tokens)][if_used(kda, columns)];
  /// The column scales, times KDA's decay over the log.
  alignas(16) float column_factors[if_used(c.by_column(), heads)][if_used(c.by_column(), columns)];
  alignas(16) float x[tokens][rows + 8];  ///< And then y.
  alignas(16) char z[tokens][rows * size_of(c.input)];
  alignas(16) char norm_weights[greater(rows * size_of(c.norm.weight), 1)];
  float row_scales[if_used(c.scaled(), rows)];
  float D[if_used(c.D != DType::none, rows)];
  Gates gates[heads];
  alignas(8) float squares[tokens][greater(c.norm_blocks, 1)][2];
  char *state_address, *scales_address;  ///< For a fold, so that no register holds them till then.
  Barrier state_loaded, squares_sent;
};

/// A block's place. Its heads and rows count from its first, and each head is padded to whole
/// tiles. Indices are unsigned, which halves the instructions of a product with a stride.
template <auto c>
struct Block {
  const Params& p;
  Shared<c>& shared;
  u32 sequence, group;
  u32 first_head;     ///< In its group.
  u32 first_channel;  ///< In that head.
  u32 first_token = 0;
  Drafts drafts{};
  Cursor cursor{};
  Memory memory{};  ///< Of its first head, and its group's part of the log.

  PLAIT_INLINE explicit Block(const Params& params)
      : p(params),
        shared(plait::shared<Shared<c>>()),
        sequence(grid_item()),
        group(grid_across() / c.group_blocks()),
        first_head(grid_across() % c.group_blocks() / c.head_parts * c.block_heads),
        first_channel(grid_across() % c.head_parts * c.part_rows()) {
    __builtin_assume(threadIdx.x < c.threads());
  }

  /// A copy, for members that take arguments: NVRTC would read `c` itself from global memory.
  static constexpr Layout layout() {
    constexpr Layout copy = c;
    return copy;
  }

  PLAIT_INLINE void open(u32 slot) {
    memory = slot_of(p.memory, p.strides, slot);
    memory.state += layer_head(0) * p.strides.state[1];
    memory.scales += layer_head(0) * p.strides.scales[1];
    memory.log += i64{group} * c.group_bytes();
  }

  /// A live block has at least one.
  PLAIT_INLINE bool has_token(int token) const {
    return token == 0 || (token < c.tokens && token < drafts.count);
  }
  PLAIT_INLINE int tokens() const { return c.tokens == 1 ? 1 : drafts.count; }
  PLAIT_INLINE int rank(int token) const { return c.tokens == 1 ? 0 : drafts.rank(c.tree, token); }
  PLAIT_INLINE bool folds() const { return cursor.folds_for(c, tokens()); }
  /// It writes what its group's blocks share.
  PLAIT_INLINE bool leads_group() const { return first_head == 0 && first_channel == 0; }

  static PLAIT_INLINE u32 head_of(u32 row) { return c.block_heads == 1 ? 0 : row / c.part_rows(); }
  PLAIT_INLINE u32 channel_of(u32 row) const {
    return first_channel + (c.block_heads == 1 ? row : row % c.part_rows());
  }
  PLAIT_INLINE bool exists(u32 row) const {
    return c.head_dim % tile_rows == 0 || channel_of(row) < c.head_dim;
  }
  /// Its head's, from this one on.
  PLAIT_INLINE int rows_from(u32 row) const {
    return c.head_dim - static_cast<int>(channel_of(row));
  }
  PLAIT_INLINE u32 layer_head(u32 head) const {
    return group * c.heads_per_group + first_head + head;
  }
  /// Without padding.
  PLAIT_INLINE u32 group_row(u32 row) const {
    if (c.head_dim % tile_rows == 0) return logged_row(row);
    return (first_head + head_of(row)) * c.head_dim + channel_of(row);
  }
  PLAIT_INLINE u32 layer_row(u32 row) const {
    return group * c.heads_per_group * c.head_dim + group_row(row);
  }
  PLAIT_INLINE u32 logged_row(u32 row) const {
    return first_head * c.head_tiles() * tile_rows + first_channel + row;
  }

  PLAIT_INLINE i64 row_stride() const {
    return c.dense ? c.dstate * size_of(c.state) : p.strides.state[2];
  }
  PLAIT_INLINE char* state_row(u32 head, u32 channel) const {
    return memory.state + head * p.strides.state[1] + channel * row_stride();
  }
  PLAIT_INLINE char* scale(u32 head, u32 index) const {
    return memory.scales + head * p.strides.scales[1] + i64{index} * size_of(c.scale_dtype());
  }
  PLAIT_INLINE char* log(u32 offset) const { return memory.log + offset; }
  PLAIT_INLINE char* tile_cursor(u32 tile) const {
    return log(8 * (logged_row(0) / tile_rows + tile));
  }
  PLAIT_INLINE char* entry(int index, u32 offset = 0) const {
    return log(cursor.entry_at(c, index) + offset);
  }
  PLAIT_INLINE char* appended(int token, u32 offset) const {
    return entry(cursor.count + rank(token), offset);
  }
  /// Where a head's gate lies in an entry.
  PLAIT_INLINE u32 gate_at(u32 head) const {
    return layout().gate_at(0) + (first_head + head) * c.gate_bytes();
  }
  /// The groups of a row lie side by side, so their offsets fit 32 bits.
  PLAIT_INLINE const char* input(const View<3>& view, u32 token, u32 column) const {
    return view.at(sequence, first_token + token) +
           (group * static_cast<u32>(view.stride[2]) + column * size_of(c.input));
  }
  PLAIT_INLINE char* out(u32 token, u32 row) const {
    return p.out.at(sequence, token) + i64{layer_row(row)} * size_of(c.input);
  }
};

/// Calls `visit(turn, item)` with this one's share of `count` items, of which each of `workers`
/// takes one in turn.
template <int count, int workers, class Visit>
PLAIT_INLINE void for_turns(u32 worker, Visit visit) {
#pragma unroll
  for (int turn = 0; turn < ceil_div(count, workers); ++turn) {
    const auto item = static_cast<int>(turn * workers + worker);
    if ((turn + 1) * workers <= count || item < count) visit(turn, item);
  }
}

}  // namespace plait::pool::step
