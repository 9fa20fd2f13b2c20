// A solver is a warpgroup that makes a chunk's T and M (chunked.cuh), and the scales of q and k. A
// warp has 16 tokens as rows.
//
// Bound by latency: the scanners keep shared memory and the tensor cores busy, so each trip to
// either takes hundreds of cycles.
#pragma once

#include "ops/delta/gated_delta_rule_prefill/exchange.cuh"
#include "ops/delta/gated_delta_rule_prefill/invert.cuh"

namespace plait::delta_prefill {

template <Config c, class Mma>
class Solver {
 public:
  PLAIT_INLINE Solver(const Params& p, RingMemory<c>& memory, Solved<c>& solved,
                      ClusterExchange<c>& exchange, Triangle<1>& triangle, int index)
      : p_(p),
        memory_(memory),
        solved_(solved),
        exchange_(exchange),
        triangle_(triangle),
        chunk_(index + exchange.rank()) {}

  PLAIT_INLINE void run(const Segment& segment) {
    triangle_.init();
    for (const u32 chunks = count_chunks<c>(p_, segment); chunk_ < chunks; chunk_ += c.turns()) {
      const Stage<c> stage = current_stage();
      // The stage's last chunk may have been the other solver's. A wait for this one must not start
      // before that was filled, since a barrier tells only odd phases from even ones.
      if (c.stages % c.solvers != 0 && stage.phase() > 0) stage->empty.wait(stage.phase() - 1);
      prefill::wait_for_BC<c, Mma>(stage, p_.checkpoints > 0 || chunk_ + 1 == chunks);
      solve();
      Mma::fence_proxy_async();
      stage->matrices_full.arrive();
    }
  }

 private:
  // Past 1, beta * |k|^2 makes I - beta * k * k^T reflect the state along k, and not only shrink
  // it. With repeated keys that amplifies the inverse's roundings, so such a chunk is solved to
  // twice the digits.
  static constexpr float reflecting = 1.05F;

  /// K * K^T and Q * K^T, and D * beta with the scale of each column's k.
  struct Products {
    Accumulator keys, scores, weights;
  };

  PLAIT_INLINE Stage<c> current_stage() const { return Stage<c>(memory_, chunk_); }
  PLAIT_INLINE Gates& gates() const { return current_stage()->gates[0]; }
  PLAIT_INLINE int barrier() const { return 2 + static_cast<int>(chunk_ % c.solvers); }
  PLAIT_INLINE void sync() const { sync_threads_as<warpgroup_size>(barrier()); }

  // Until `store_factors`, the scales of k and q have the places of the factors that they go into.
  PLAIT_INLINE float* key_scales() const { return gates().k_factor; }
  PLAIT_INLINE float* query_scales() const { return gates().q_factor; }
  PLAIT_INLINE float key_scale(u32 token) const {
    return c.gates.l2_norm ? key_scales()[token] : 1;
  }
  PLAIT_INLINE float query_scale(u32 token) const {
    return c.gates.l2_norm && !c.summary ? query_scales()[token] : p_.gates.scale;
  }

  template <class Left>
  PLAIT_INLINE void against_keys(Accumulator& to, Left left) const {
    Mma::begin();
    Mma::template multiply<Major::column, false>(to, left(0), current_stage().B(0));
#pragma unroll
    for (int i = 1; i < c.panels(); ++i)
      Mma::template multiply<Major::column>(to, left(i), current_stage().B(i));
    Mma::commit();
  }

  static PLAIT_INLINE bool on_diagonal() { return lane_id() % 4 == lane_id() / 8; }

  // Element (row, row) for the lane's upper or lower row, if it is `on_diagonal`.
  PLAIT_INLINE float diagonal_of(const Accumulator& matrix, int half) const {
    float pair[2] = {matrix.value[3L * half][0], matrix.value[3L * half][1]};
    // With plain conditions, the compiler would index the matrix in local memory.
#pragma unroll
    for (int i = 2; i < 8; ++i)
      pair[i % 2] = selected(i / 2 == own_, matrix.value[i / 2 * 4 + 3 * half][i % 2], pair[i % 2]);
    return selected(lane_id() / 4 % 2 == 0, pair[0], pair[1]);
  }

  // The queries go through registers: that gives their norms, and the product holds the tensor
  // cores for less time.
  PLAIT_INLINE void start_scores(Accumulator& scores) const {
    Packed queries[c.panels()];
    float squares[2][2] = {};
#pragma unroll
    for (int panel = 0; panel < c.panels(); ++panel) {
      queries[panel] = load_packed<Major::row>(current_stage().C(panel));
      Mma::pin(queries[panel]);
#pragma unroll
      for (int i = 0; c.gates.l2_norm && i < 2 * Fragment::pairs; ++i) {
        const float q = widen<c.input>(queries[panel].word[i / 2], i % 2);
        squares[i / 2 % 2][i % 2] = fmaf(q, q, squares[i / 2 % 2][i % 2]);
      }
    }
    against_keys(scores, [&](int i) -> const Packed& { return queries[i]; });
#pragma unroll
    for (int half = 0; c.gates.l2_norm && half < 2; ++half) {
      const float total = team_sum<4>(squares[half][0] + squares[half][1]);
      if (on_diagonal())
        query_scales()[Fragment::row(half)] = p_.gates.scale * delta::unit_scale(c.gates, total);
    }
  }

  // Returns whether one of the lane's tokens is `reflecting`.
  PLAIT_INLINE bool scale_keys(const Accumulator& keys) const {
    bool reflects = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = Fragment::row(half);
      float& place = gates().tokens[row / 2].beta[row % 2];
      const float beta = on_diagonal() ? place : 0;
      const float squares = diagonal_of(keys, half);
      // A key of zeros writes nothing, but its scale of 1,000 could overflow fp16 on the way.
      const float scale = squares == 0 ? 0 : delta::unit_scale(c.gates, squares);
      if (c.gates.l2_norm && on_diagonal()) {
        key_scales()[row] = scale;
        place = beta * scale;
      }
      reflects |= beta * (c.gates.l2_norm ? 1 : squares) > reflecting;
    }
    return reflects;
  }

  // Zero above the diagonal.
  PLAIT_INLINE Accumulator weights() const {
    float rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half)
      rows[half] = gates().tokens[Fragment::row(half) / 2].sum[Fragment::row(half) % 2];
    const int last_visible = pin_register(Fragment::row(0) - Fragment::column(0));
    Accumulator found;
    Fragment::for_pairs([&](int i) {
      const Gates::Tokens columns = gates().tokens[Fragment::column(i) / 2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const bool visible = (i / 2 - i % 2) * 8 + j <= last_visible;
        found.value[i][j] =
            columns.beta[j] *
            power_of_2(selected(visible, rows[i % 2] - columns.sum[j], -infinity()));
      }
    });
    Mma::pin(found);
    return found;
  }

  // Stores N, and returns M.
  template <int parts>
  PLAIT_INLINE Packed weigh(const Products& products, Triangle<parts>& triangle) const {
    const float key_rows[2] = {-key_scale(Fragment::row(0)), -key_scale(Fragment::row(1))};
    const float query_rows[2] = {query_scale(Fragment::row(0)), query_scale(Fragment::row(1))};
    Packed M;
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      Block N;
#pragma unroll
      for (int i = 4 * block; i < 4 * block + 4; ++i) {
        const auto weighed = [&](const Accumulator& matrix, const float(&rows)[2], int j) {
          return matrix.value[i][j] * products.weights.value[i][j] * rows[i % 2];
        };
        N.value[i % 4][0] = weighed(products.keys, key_rows, 0);
        N.value[i % 4][1] = weighed(products.keys, key_rows, 1);
        if (!c.summary)
          M.word[i] = narrow<c.input>(weighed(products.scores, query_rows, 0),
                                      weighed(products.scores, query_rows, 1));
      }
      triangle.store(own_, block, N);
    }
    return M;
  }

  // The scanners' factors for one token.
  struct Factors {
    float k_factor, q_factor, to_end;
  };

  PLAIT_INLINE Factors factors() const {
    const u32 token = reread_thread_id() % tile_size;
    const Gates::Tokens& pair = gates().tokens[token / 2];
    const float from_start = power_of_2(pair.sum[token % 2]);
    const float to_end = power_of_2(gates().log_decay - pair.sum[token % 2]);
    return {from_start * key_scale(token), from_start * query_scale(token),
            to_end * pair.beta[token % 2]};
  }

  PLAIT_INLINE void store_factors(const Factors& factors) const {
    if (own_ >= 2) return;
    const u32 token = reread_thread_id() % tile_size;
    gates().k_factor[token] = factors.k_factor;
    gates().q_factor[token] = factors.q_factor;
    gates().to_end[token] = factors.to_end;
  }

  PLAIT_INLINE void wait_for_empty_buffer() const {
    if (chunk_ < c.solved_buffers()) return;
    const Stage<c> evicted(memory_, chunk_ - c.solved_buffers());
    evicted->empty.wait(evicted.phase());
    if constexpr (c.clustered) exchange_.wait_for_empty_buffer(chunk_ - c.solved_buffers());
  }

  PLAIT_INLINE void store(const HalfRow& diagonal, const Packed& M) const {
    Chunk parts[T_parts];
    diagonal.narrow<c.input>(parts);
#pragma unroll
    for (int part = 0; part < T_parts; ++part)
      store_shared_chunk(detail::own_block<Major::row>(solved_.matrix(chunk_, part), own_),
                         parts[part]);
    if (!c.summary) store_packed<Major::row, Mma>(solved_.matrix(chunk_, M_panel), M);
  }

  PLAIT_INLINE void store(int column, const Block& block) const {
    u32 words[T_parts][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto pair = Parts<c.input, T_parts>::of(block.value[i][0], block.value[i][1]);
#pragma unroll
      for (int part = 0; part < T_parts; ++part) words[part][i] = pair.part[part];
    }
#pragma unroll
    for (int part = 0; part < T_parts; ++part)
      Mma::template store_block<Major::row>(solved_.matrix(chunk_, part), column, words[part]);
  }

  // A triangle of two parts has no memory of its own, and borrows T's.
  template <int parts>
  PLAIT_INLINE void invert(const Products& products, Triangle<parts>& triangle) const {
    constexpr bool borrowed = parts > 1;
    if (borrowed) {
      wait_for_empty_buffer();
      triangle.init();
    }
    const Packed M = weigh(products, triangle);
    const HalfRow diagonal = triangle.invert_diagonal(own_);
    const Factors found = factors();
    if (!borrowed) {
      wait_for_empty_buffer();
      store(diagonal, M);
    }
    sync();
    store_factors(found);
    Block row[3];
    triangle.invert_row(own_, row);
    if (borrowed) {
      sync();
      store(diagonal, M);
    }
#pragma unroll
    for (int i = 0; i < 3; ++i) store((own_ - 1 - i) & 3, row[i]);
  }

  PLAIT_INLINE void solve() {
    // With few registers, what follows from it would be worked out before the loop, and spilled.
    if (c.threads() > 384) own_ = pin_register(own_);
    Products products;
    against_keys(products.keys, [&](int i) { return current_stage().B(i); });
    if constexpr (!c.summary) start_scores(products.scores);
    Mma::template wait<0>();
    Mma::pin(products.keys);
    if (!c.summary) Mma::pin(products.scores);

    const bool own_reflects = scale_keys(products.keys);
    // After this, every warp is also done with the last chunk's triangle.
    const bool reflects = sync_threads_and_vote<warpgroup_size>(barrier(), own_reflects);
    products.weights = weights();
    // The inverse needs a few more digits than the inputs have.
    if (c.input == DType::float16 || reflects) {
      static_assert(sizeof(Triangle<2>) <= sizeof(solved_.panels[0]));
      return invert(products,
                    *reinterpret_cast<Triangle<2>*>(solved_.panels[chunk_ % c.solved_buffers()]));
    }
    invert(products, triangle_);
  }

  const Params& p_;
  RingMemory<c>& memory_;
  Solved<c>& solved_;
  ClusterExchange<c>& exchange_;
  Triangle<1>& triangle_;
  u32 chunk_;
  int own_ = uniform_warp_id() % 4;
};

}  // namespace plait::delta_prefill
