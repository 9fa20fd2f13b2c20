// What a block owns, and the small operands that it stages in shared memory for all its warps.
//
// Staging converts each operand and evaluates each gate once per block. It reads element by
// element, so inputs may have any strides and alignment at no cost.
#pragma once

#include "device/grid.cuh"
#include "device/memory.cuh"
#include "ops/mamba/selective_state_update/protocol.h"

namespace plait::ssu {

/// A run of rows in one head. `rows` is not positive past the end of a head or a group.
struct Place {
  int head, channel, rows;
};

template <Config c>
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

template <Config c>
struct Operands {
  struct alignas(16) Row {
    float decay;  ///< dt itself, if A is not tied
    float input;  ///< dt * x
    mamba::Readout readout;
  };
  struct alignas(16) Quad {
    float value[4];
  };
  static constexpr int chunk_quads = chunk_elements<c.state> / 4;

  /// The values beside a 16-bit chunk are two quads. They lie in separate planes, so that
  /// neighbouring lanes read neighbouring quads.
  using Vector = Quad[chunk_quads][c.chunks_per_lane() * c.lanes];

  Vector B[c.tokens], C[c.tokens];
  Row rows[c.tokens][c.block_rows()];
  Route routes[c.tokens];

  static PLAIT_INLINE float& element(Vector& vector, u32 n) {
    return vector[n / 4 % chunk_quads][n / chunk_elements<c.state>].value[n % 4];
  }
};

/// One thread's share of the operands of a few tokens, between their loads and their use.
template <Config c>
class OperandLoads {
 public:
  static constexpr int window = lesser(c.tokens, 4);

  /// Issues the loads for tokens `from` to `from + window`, and waits for none.
  PLAIT_INLINE void fetch(const Params& p, const Block<c>& block, const Tokens& tokens, int from) {
    for_share<c.padded_dstate()>(tokens, from, [&](int i, int token, int n) {
      const bool live = c.padded_dstate() == c.dstate || n < c.dstate;
      const i64 t = tokens.first + token;
      B_[i] = live ? load_bits<c.input>(p.B.at(block.sequence, t, block.group, n)) : 0;
      C_[i] = live ? load_bits<c.input>(p.C.at(block.sequence, t, block.group, n)) : 0;
    });
    for_share<c.block_rows()>(tokens, from, [&](int i, int token, int row) {
      const auto [head, channel, rows] = block.place(row);
      const i64 t = tokens.first + token;
      rows_[i] = {};
      if (rows <= 0) return;
      rows_[i] = {.dt = load_bits<c.dt>(p.dt.at(block.sequence, t, head, channel)),
                  .dt_bias = load_bits<c.dt_bias>(p.dt_bias.at(head, channel)),
                  .A = c.tied ? load_bits<c.A>(p.A.at(head, channel)) : 0,
                  .x = load_bits<c.input>(p.x.at(block.sequence, t, head, channel)),
                  .D = load_bits<c.D>(p.D.at(head, channel)),
                  .z = load_bits<c.z>(p.z.at(block.sequence, t, head, channel))};
    });
  }

  PLAIT_INLINE void publish(const Params& p, const Tokens& tokens, int from,
                            Operands<c>& operands) const {
    for_share<c.padded_dstate()>(tokens, from, [&](int i, int token, int n) {
      operands.element(operands.B[token], n) = widen_loaded<c.input>(B_[i]);
      operands.element(operands.C[token], n) = widen_loaded<c.input>(C_[i]);
    });
    for_share<c.block_rows()>(tokens, from, [&](int i, int token, int row) {
      const RowBits& bits = rows_[i];
      const float dt = p.step(widen_loaded<c.dt>(bits.dt), widen_loaded<c.dt_bias>(bits.dt_bias));
      const float x = widen_loaded<c.input>(bits.x);
      operands.rows[token][row] = {
          .decay = c.tied ? mamba::decay_of(widen_loaded<c.A>(bits.A), dt) : dt,
          .input = dt * x,
          .readout = {.skip = c.D == DType::none ? 0 : widen_loaded<c.D>(bits.D) * x,
                      .gate = c.z == DType::none ? 1 : silu(widen_loaded<c.z>(bits.z))}};
    });
  }

 private:
  struct RowBits {
    u32 dt, dt_bias, A, x, D, z;
  };

  static constexpr int share_of(int per_token) { return ceil_div(window * per_token, c.threads()); }

  template <int per_token, class Visit>
  static PLAIT_INLINE void for_share(const Tokens& tokens, int from, Visit visit) {
    __builtin_assume(threadIdx.x < c.threads());
#pragma unroll
    for (int i = 0; i < share_of(per_token); ++i) {
      const u32 item = i * c.threads() + threadIdx.x;
      const int token = from + (window == 1 ? 0 : static_cast<int>(item / per_token));
      if (item < window * per_token && token < tokens.count) visit(i, token, item % per_token);
    }
  }

  u32 B_[share_of(c.padded_dstate())], C_[share_of(c.padded_dstate())];
  RowBits rows_[share_of(c.block_rows())];
};

}  // namespace plait::ssu
