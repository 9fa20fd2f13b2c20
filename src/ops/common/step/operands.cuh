// What a block owns, and the small operands that it stages in shared memory for all its warps.
//
// Staging converts each operand and evaluates each gate once per block. It reads element by
// element, so inputs may have any strides and alignment at no cost.
#pragma once

#include "device/grid.cuh"
#include "device/memory.cuh"
#include "ops/common/step/protocol.h"

namespace plait::step {

/// A run of rows in one head. `rows` is not positive past the end of a head or a group.
struct Place {
  int head, channel, rows;
};

template <auto c>
struct Block {
  int sequence = grid_item();
  int group = static_cast<int>(grid_across() / c.group_blocks());
  u32 first_tile = grid_across() % c.group_blocks() * c.block_tiles();

  /// From the block's row `row` to the end of its tile.
  [[nodiscard]] PLAIT_INLINE Place place(u32 row) const {
    const u32 tile = first_tile + row / c.tile_rows();
    const int offset = static_cast<int>(row % c.tile_rows());
    const int channel = static_cast<int>(tile % c.head_tiles()) * c.tile_rows() + offset;
    int rows = c.tile_rows() - offset;
    if (c.head_dim % c.tile_rows() != 0) rows = lesser(rows, c.head_dim - channel);
    if (c.group_tiles() % c.block_tiles() != 0 && tile >= c.group_tiles()) rows = 0;
    return {group * c.heads_per_group + static_cast<int>(tile / c.head_tiles()), channel, rows};
  }

  PLAIT_INLINE void zero_output(const Params& p, i64 token) const {
    for (int row = thread_id(); row < c.block_rows(); row += c.threads()) {
      const Place at = place(row);
      if (at.rows > 0) store_bits<c.input>(p.out.at(sequence, token, at.head, at.channel), 0);
    }
  }
};

struct alignas(16) Quad {
  float value[4];

  PLAIT_INLINE Quad operator*(const Quad& b) const {
    return {{value[0] * b.value[0], value[1] * b.value[1], value[2] * b.value[2],
             value[3] * b.value[3]}};
  }
  PLAIT_INLINE float dot(const Quad& b, float sum) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) sum = fmaf(value[i], b.value[i], sum);
    return sum;
  }
};

/// Values along dstate. Those that meet a narrow state's chunk are several quads. They lie in
/// separate planes, so that neighbouring lanes read neighbouring quads.
template <auto c>
class Vector {
 public:
  PLAIT_INLINE float& operator[](u32 n) {
    return quads_[n / 4 % planes][n / c.chunk()].value[n % 4];
  }
  PLAIT_INLINE float at(int chunk, int element) const {
    return quads_[element / 4][chunk].value[element % 4];
  }
  PLAIT_INLINE Quad quad(u32 index) const { return quads_[index % planes][index / planes]; }

 private:
  static constexpr int planes = c.chunk() / 4;

  Quad quads_[planes][c.chunks_per_lane() * c.lanes];
};

template <auto c>
struct Operands {
  struct alignas(16) Row {
    float x;
    float decay, rate, skip;  ///< These are the family's.
  };

  Vector<c> vectors[c.tokens][2];  ///< B and C
  Row rows[c.tokens][c.block_rows()];
  char* outputs[c.tokens][c.block_rows()];
  Route routes[c.tokens];
};

/// The tokens whose operands are staged in one pass: up to four, starting at `from`.
template <auto c>
struct StagingPass {
  static constexpr int size = lesser(c.tokens, 4);
  static constexpr int gates = c.block_rows() / c.gate_rows();  ///< For each token.

  Tokens tokens;
  int from;

  static constexpr int share_of(int per_token) { return ceil_div(size * per_token, c.threads()); }

  /// An element of one of the call's tensors. Tokens past the sequence's end repeat its last, so
  /// that all the tokens' addresses share their arithmetic, with no branch between them.
  template <int rank, class... Index>
  PLAIT_INLINE char* at(const View<rank>& view, int sequence, int token, Index... index) const {
    char* first = view.at(static_cast<u32>(sequence), tokens.first, static_cast<u32>(index)...);
    return size == 1 ? first : first + lesser<u32>(token, tokens.count - 1) * view.stride[1];
  }

  /// Calls `visit(i, token, item)` for this thread's share of `per_token` items of each token. The
  /// first item goes to warp `first_warp`.
  template <int per_token, int first_warp = 0, class Visit>
  PLAIT_INLINE void for_share(Visit visit) const {
    __builtin_assume(threadIdx.x < c.threads());
    const u32 thread = (threadIdx.x + (c.warps - first_warp) * warp_size) % c.threads();
#pragma unroll
    for (int i = 0; i < share_of(per_token); ++i) {
      const u32 item = i * c.threads() + thread;
      const int token = from + (size == 1 ? 0 : static_cast<int>(item / per_token));
      if (item < size * per_token && from < tokens.count) visit(i, token, item % per_token);
    }
  }

  /// As `for_share`, with the block's rows that have gates of their own.
  template <class Visit>
  PLAIT_INLINE void for_gates(Visit visit) const {
    for_share<gates, c.warps / 2>(
        [&](int i, int token, int item) { visit(i, token, item * c.gate_rows()); });
  }
};

/// Stages x, B and C as the caller gave them, and writes the outputs. A fused layer has another
/// such class. Loading is in steps, so that a block can do other work between them.
template <auto c>
class DirectIo {
 public:
  struct Shared {};
  /// If not, the first pass brings every token.
  static constexpr bool multi_pass = true;

  PLAIT_INLINE void start(Shared& /*shared*/) {}
  /// Beside the read of the state's slot.
  PLAIT_INLINE void read_slot(const Params& /*p*/, int /*sequence*/) {}
  /// The state's `slot`, or `no_slot` if the sequence is dead all the same.
  PLAIT_INLINE i64 filter_slot(const Params& /*p*/, int /*sequence*/, i64 slot) { return slot; }
  /// Beside the request of the state.
  PLAIT_INLINE void request(const Params& /*p*/, const Block<c>& /*block*/) {}

  PLAIT_INLINE void set_addresses(const Params& p, const Block<c>& block,
                                  const StagingPass<c>& pass) {
    pass.template for_share<c.padded_dstate()>([&](int i, int token, int n) {
      vectors_[i][0] = {pass.at(p.B, block.sequence, token, block.group, n)};
      vectors_[i][1] = {pass.at(p.C, block.sequence, token, block.group, n)};
    });
    pass.template for_share<c.block_rows()>([&](int i, int token, int row) {
      const auto [head, channel, rows] = block.place(row);
      rows_[i] = {.x = {pass.at(p.x, block.sequence, token, head, channel)},
                  .out = pass.at(p.out, block.sequence, token, head, channel),
                  .live = rows > 0};
    });
  }

  /// Calls `each` with the Pending operands that exist.
  template <class Each>
  PLAIT_INLINE void for_operands(const Params& /*p*/, const StagingPass<c>& pass, Each each) {
    pass.template for_share<c.padded_dstate()>([&](int i, int /*token*/, int n) {
      if (c.padded_dstate() == c.dstate || n < c.dstate) each(vectors_[i][0], vectors_[i][1]);
    });
    pass.template for_share<c.block_rows()>([&](int i, int /*token*/, int /*row*/) {
      if (rows_[i].live) each(rows_[i].x);
    });
  }

  template <class Staged>
  PLAIT_INLINE void store_staged(const Params& /*p*/, const Block<c>& /*block*/,
                                 const StagingPass<c>& pass, Staged& staged) const {
    pass.template for_share<c.padded_dstate()>([&](int i, int token, int n) {
      staged.vectors[token][0][n] = vectors_[i][0].value();
      staged.vectors[token][1][n] = vectors_[i][1].value();
    });
    pass.template for_share<c.block_rows()>([&](int i, int token, int row) {
      staged.outputs[token][row] = rows_[i].out;
      staged.rows[token][row].x = rows_[i].x.value();
    });
  }

  template <class Staged>
  static PLAIT_INLINE void emit(const Staged& staged, int token, int row, float y) {
    store_float<c.input>(staged.outputs[token][row], y);
  }
  /// After the block's last `emit`.
  static PLAIT_INLINE void finish(const Params& /*p*/, const Block<c>& /*block*/,
                                  const Tokens& /*tokens*/, Shared& /*shared*/) {}

 private:
  struct Row {
    Pending<c.input> x;
    char* out;
    bool live;
  };

  Pending<c.input> vectors_[StagingPass<c>::share_of(c.padded_dstate())][2];
  Row rows_[StagingPass<c>::share_of(c.block_rows())];
};

/// A block's shared memory, for a family's `Rule` and a class like DirectIo.
template <auto c, class Rule, class Io>
struct Staged : Operands<c> {
  typename Rule::Shared gates;
  typename Io::Shared io;
};

}  // namespace plait::step
