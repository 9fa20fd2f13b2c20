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
  char* outputs[c.tokens][c.block_rows()];
  Route routes[c.tokens];

  static PLAIT_INLINE float& element(Vector& vector, u32 n) {
    return vector[n / 4 % chunk_quads][n / chunk_elements<c.state>].value[n % 4];
  }
};

/// One thread's share of the operands of a window of tokens, on its way to shared memory. The steps
/// are apart so that a block can do other work between them.
template <Config c>
class OperandLoads {
 public:
  static constexpr int window = lesser(c.tokens, 4);

  /// Works out the addresses for tokens `from` to `from + window`.
  PLAIT_INLINE void aim(const Params& p, const Block<c>& block, const Tokens& tokens, int from) {
    from_ = from;
    count_ = tokens.count;
    for_share<c.padded_dstate()>([&](int i, int token, int n) {
      columns_[i] = {.B = {p.B.at(block.sequence, tokens.first + token, block.group, n)},
                     .C = {p.C.at(block.sequence, tokens.first + token, block.group, n)}};
    });
    for_share<c.block_rows()>([&](int i, int token, int row) {
      const auto [head, channel, rows] = block.place(row);
      const i64 t = tokens.first + token;
      rows_[i] = {.dt = {p.dt.at(block.sequence, t, head, channel)},
                  .dt_bias = {p.dt_bias.at(head, channel)},
                  .A = {p.A.at(head, channel)},
                  .x = {p.x.at(block.sequence, t, head, channel)},
                  .D = {p.D.at(head, channel)},
                  .z = {p.z.at(block.sequence, t, head, channel)},
                  .out = p.out.at(block.sequence, t, head, channel),
                  .live = rows > 0};
    });
  }

  PLAIT_INLINE void prefetch() {
    for_operands([](auto& operand) { operand.prefetch(); });
  }

  /// Issues the loads, and waits for none.
  PLAIT_INLINE void fetch() {
    for_operands([](auto& operand) { operand.fetch(); });
  }

  PLAIT_INLINE void publish(const Params& p, Operands<c>& operands) const {
    for_share<c.padded_dstate()>([&](int i, int token, int n) {
      operands.element(operands.B[token], n) = columns_[i].B.value();
      operands.element(operands.C[token], n) = columns_[i].C.value();
    });
    for_share<c.block_rows()>([&](int i, int token, int row) {
      const Row& loaded = rows_[i];
      const float dt = p.step(loaded.dt.value(), loaded.dt_bias.value());
      const float x = loaded.x.value();
      operands.outputs[token][row] = loaded.out;
      operands.rows[token][row] = {
          .decay = c.tied ? mamba::decay_of(loaded.A.value(), dt) : dt,
          .input = dt * x,
          .readout = {.skip = c.D == DType::none ? 0 : loaded.D.value() * x,
                      .gate = c.z == DType::none ? 1 : silu(loaded.z.value())}};
    });
  }

 private:
  struct Column {
    Pending<c.input> B, C;
  };
  struct Row {
    Pending<c.dt> dt;
    Pending<c.dt_bias> dt_bias;
    Pending<c.tied ? c.A : DType::none> A;
    Pending<c.input> x;
    Pending<c.D> D;
    Pending<c.z> z;
    char* out;
    bool live;
  };

  static constexpr int share_of(int per_token) { return ceil_div(window * per_token, c.threads()); }

  template <int per_token, class Visit>
  PLAIT_INLINE void for_share(Visit visit) const {
    __builtin_assume(threadIdx.x < c.threads());
#pragma unroll
    for (int i = 0; i < share_of(per_token); ++i) {
      const u32 item = i * c.threads() + threadIdx.x;
      const int token = from_ + (window == 1 ? 0 : static_cast<int>(item / per_token));
      if (item < window * per_token && token < count_) visit(i, token, item % per_token);
    }
  }

  template <class Visit>
  PLAIT_INLINE void for_operands(Visit visit) {
    const auto each = [&](auto&... operand) { (visit(operand), ...); };
    for_share<c.padded_dstate()>([&](int i, int /*token*/, int n) {
      if (c.padded_dstate() == c.dstate || n < c.dstate) each(columns_[i].B, columns_[i].C);
    });
    for_share<c.block_rows()>([&](int i, int /*token*/, int /*row*/) {
      Row& row = rows_[i];
      if (row.live) each(row.dt, row.dt_bias, row.A, row.x, row.D, row.z);
    });
  }

  int from_, count_;
  Column columns_[share_of(c.padded_dstate())];
  Row rows_[share_of(c.block_rows())];
};

}  // namespace plait::ssu
