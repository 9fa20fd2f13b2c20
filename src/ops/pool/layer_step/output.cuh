// The gate and the norm of a step with a log (logged.cuh). A warp takes each token of each norm
// group, or of the block's part of one.
#pragma once

#include "device/cluster.cuh"
#include "device/reduce.cuh"
#include "ops/pool/layer_step/block.cuh"

namespace plait::pool::step {

template <auto c>
class Output {
 public:
  /// Every thread of a live block calls this first.
  static PLAIT_INLINE void join_cluster(const Block<c>& b) {
    if constexpr (c.norm_blocks > 1) {
      if (thread_id() == 0) b.shared.squares_sent.arrive_expect_tx(8 * c.norm_blocks * b.tokens());
      arrive_in_cluster();
    }
  }

  static PLAIT_INLINE void write(const Block<c>& b) {
    if constexpr (c.norm_blocks > 1) {
      write_in_cluster(b);
    } else {
#pragma unroll 1
      for (u32 item = uniform_warp_id(); item < b.tokens() * segments; item += c.warps) {
        Output segment(item / segments, item % segments);
        const float squares = segment.gate(b);
        segment.store(b, squares);
      }
    }
  }

  /// For a token that is not run.
  static PLAIT_INLINE void zero(const Block<c>& b, u32 token) {
#pragma unroll 1
    for (int row = thread_id(); row < c.block_rows(); row += c.threads()) {
      if (b.exists(row)) store_bits<c.input>(b.out(token, row), 0);
    }
  }

 private:
  static constexpr bool normed = c.norm_blocks > 0 && c.norm.normed;
  static constexpr int heads = normed ? lesser(c.block_heads, c.norm.size / c.head_dim) : 1;
  static constexpr int segments = c.block_heads / heads;
  static constexpr int count = c.aligned ? 4 : 1;
  static constexpr int pieces = heads * c.part_rows() / count;

  PLAIT_INLINE Output(u32 token, u32 segment)
      : token_(static_cast<int>(token)), first_(static_cast<int>(segment) * pieces * count) {}

  // Every block sends its sums to every block, so all add them in one order.
  static PLAIT_INLINE void write_in_cluster(const Block<c>& b) {
    Shared<c>& s = b.shared;
    const auto rank = static_cast<int>(grid_across() % c.norm_blocks);
    wait_for_cluster();
#pragma unroll 1
    for (int t = uniform_warp_id(); t < b.tokens(); t += c.warps) {
      Output segment(t, 0);
      const float own = segment.gate(b);
      if (lane_id() < c.norm_blocks) {
        send_pair(address_in_block(s.squares[t][rank], lane_id()), own, 0,
                  address_in_block(&s.squares_sent, lane_id()));
      }
      segment.for_rows(
          b, [&](float(&y)[count], int row) { Floats<count>::of(y).write(&s.x[t][row]); });
    }
#pragma unroll 1
    for (int t = uniform_warp_id(); t < b.tokens(); t += c.warps) {
      Output segment(t, 0);
      segment.read(b);
      s.squares_sent.wait(0);
      float squares = 0;
#pragma unroll
      for (const auto& sent : s.squares[t]) squares += sent[0];
      segment.store(b, squares);
    }
  }

  template <class Visit>
  PLAIT_INLINE void for_rows(const Block<c>& b, Visit visit) {
    for_turns<pieces, warp_size>(lane_id(), [&](int turn, int piece) {
      if (b.exists(first_ + piece * count)) visit(y_[turn], first_ + piece * count);
    });
  }

  PLAIT_INLINE void read(const Block<c>& b) {
    for_rows(b, [&](float(&y)[count], int row) {
      const auto found = Floats<count>::read(&b.shared.x[token_][row]);
#pragma unroll
      for (int i = 0; i < count; ++i) y[i] = found[i];
    });
  }

  // Applies all but the norm's scale, and returns the sum of squares for that.
  PLAIT_INLINE float gate(const Block<c>& b) {
    read(b);
    if constexpr (c.norm_blocks == 0) return 0;
    const Shared<c>& s = b.shared;
    constexpr norm::Rule rule = c.norm.rule();
    float squares = 0;
    for_rows(b, [&](float(&y)[count], int row) {
      const auto z = Elements<only_if(c.norm.gated, c.input), count>::read(
          &s.z[token_][row * size_of(c.input)]);
      const auto weights =
          Elements<c.norm.weight, count>::read(&s.norm_weights[row * size_of(c.norm.weight)]);
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const auto [value, factor] = rule.split(y[i], rule.gate(z[i]));
        squares = fmaf(value, value, squares);
        y[i] = value * factor * (normed ? weights[i] : 1);
      }
    });
    return normed ? team_sum<warp_size>(squares) : 0;
  }

  PLAIT_INLINE void store(const Block<c>& b, float squares) {
    const float scale = normed ? norm::inverse_rms(squares, c.norm.size, b.p.weights.eps) : 1;
    for_rows(b, [&](float(&y)[count], int row) {
#pragma unroll
      for (float& value : y) value *= scale;
      Elements<c.input, count>::of(y).store(b.out(b.first_token + token_, row));
    });
  }

  int token_, first_;
  float y_[ceil_div(pieces, warp_size)][count];
};

}  // namespace plait::pool::step
