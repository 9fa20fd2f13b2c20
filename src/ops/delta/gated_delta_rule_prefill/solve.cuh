// The solvers: a warpgroup that makes a chunk's T and M (chunked.cuh), and the scales of q and k. A
// warp has 16 tokens as rows.
//
// Bound by latency: the scanners keep shared memory and the tensor cores busy, so each trip to
// either takes hundreds of cycles.
#pragma once

#include "ops/delta/gated_delta_rule_prefill/gates.cuh"
#include "ops/delta/gated_delta_rule_prefill/invert.cuh"

namespace plait::delta_prefill {

template <Config c, class Mma>
class Solver {
  using Inverter = Triangle<c.inverse_parts()>;

 public:
  PLAIT_INLINE Solver(const Params& p, RingMemory<c>& memory, const Solved<c>& solved,
                      Inverter& triangle, int index)
      : p_(p),
        cursor_(memory),
        evicted_(memory),
        solved_(solved),
        triangle_(triangle),
        index_(index) {}

  PLAIT_INLINE void run(const Segment& segment) {
    triangle_.init();
    prefill::for_chunks<c>(p_, segment, [&](int /*token*/, int length) {
      if (c.solvers == 1 || chunk_ % c.solvers == index_) {
        // The stage's last chunk may have been the other solver's. A wait for this one must not
        // start before that was filled, since a barrier tells only odd laps from even ones.
        if (c.stages % c.solvers != 0 && cursor_.lap() > 0) cursor_->done.wait(cursor_.lap() - 1);
        prefill::receive<c, Mma>(cursor_, length);
        solve();
        Mma::share_writes();
        cursor_->mixed.arrive();
      }
      cursor_.next();
      if (chunk_++ >= c.solved_places()) evicted_.next();
    });
  }

 private:
  PLAIT_INLINE Gates& gates() const { return cursor_->gates[0]; }
  PLAIT_INLINE void sync() const { sync_threads_as<warpgroup_size>(2 + static_cast<int>(index_)); }

  template <class Left>
  PLAIT_INLINE void against_keys(Accumulator& to, Left left) const {
    Mma::template multiply<Lie::transposed, false>(to, left(0), cursor_.B(0));
#pragma unroll
    for (int i = 1; i < c.panels(); ++i)
      Mma::template multiply<Lie::transposed>(to, left(i), cursor_.B(i));
  }

  // For each of the lane's two rows.
  struct Rows {
    float sum[2], key_scale[2], query_scale[2];
  };

  // Element (row, row) of a block on the diagonal, for the lane's upper or lower row.
  static PLAIT_INLINE float diagonal_of(const float (&pair)[2]) {
    return __shfl_sync(whole_warp, selected(lane_id() / 4 % 2 == 0, pair[0], pair[1]),
                       (lane_id() & ~3) | lane_id() / 8);
  }

  PLAIT_INLINE float key_scale(const Accumulator& keys, int half) const {
    if (!c.gates.l2_norm) return 1;
    float pair[2] = {keys.value[3L * half][0], keys.value[3L * half][1]};
    // With plain conditions, the compiler would index the matrix in local memory.
#pragma unroll
    for (int i = 2; i < 8; ++i)
      pair[i % 2] = selected(i / 2 == own_, keys.value[i / 2 * 4 + 3 * half][i % 2], pair[i % 2]);
    const float squares = diagonal_of(pair);
    // A key of zeros writes nothing, but its scale of 1,000 could overflow fp16 on the way.
    return squares == 0 ? 0 : delta::unit_scale(c.gates, squares);
  }

  // The warp's queries times themselves.
  PLAIT_INLINE Block query_squares() const {
    Block squares{};
#pragma unroll
    for (int step = 0; c.gates.l2_norm && !c.summary && step < 4 * c.panels(); ++step) {
      u32 q[4];
      load_block<false>(q, detail::own_block<Lie::upright>(cursor_.C(step / 4), step % 4));
      multiply_add<c.input>(squares.value[0], squares.value[1], q, q[0], q[2]);
      multiply_add<c.input>(squares.value[2], squares.value[3], q, q[1], q[3]);
    }
    return squares;
  }

  // Sets K * K^T and Q * K^T, and publishes the factors that go with the warp's own tokens.
  PLAIT_INLINE Rows multiply(Accumulator& keys, Accumulator& scores) const {
    Gates& to = gates();
    Rows rows;
    float beta[2];
    const float log_decay = to.log_decay;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows.sum[half] = to.keys[Fragment::row(half) / 2].sum[Fragment::row(half) % 2];
      beta[half] = to.keys[Fragment::row(half) / 2].strength[Fragment::row(half) % 2];
    }
    const Block queries = query_squares();
    Mma::begin();
    against_keys(keys, [&](int i) { return cursor_.B(i); });
    if (!c.summary) against_keys(scores, [&](int i) { return cursor_.C(i); });
    Mma::commit();
    Mma::template wait<0>();
    Mma::pin(keys);
    if (!c.summary) Mma::pin(scores);
    __syncwarp();

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = Fragment::row(half);
      rows.key_scale[half] = key_scale(keys, half);
      rows.query_scale[half] =
          p_.gates.scale * delta::unit_scale(c.gates, diagonal_of(queries.value[3L * half]));
      const float strength = beta[half] * rows.key_scale[half];
      const float entry = power_of_2(rows.sum[half]);
      const float exit = power_of_2(log_decay - rows.sum[half]);
      if (lane_id() % 4 == 0) {
        if (c.gates.l2_norm) to.keys[token / 2].strength[token % 2] = strength;
        to.recall[token] = entry * rows.key_scale[half];
        to.exit[token] = exit * strength;
        if (!c.summary) to.readout[token] = entry * rows.query_scale[half];
      }
    }
    return rows;
  }

  // Stores N, and returns M.
  PLAIT_INLINE Packed weigh(const Rows& rows, const Accumulator& keys, const Accumulator& scores) {
    Gates::Keys columns[Fragment::pairs / 2];
#pragma unroll
    for (int i = 0; i < Fragment::pairs / 2; ++i)
      columns[i] = gates().keys[Fragment::column(2 * i) / 2];
    const int last_visible = here(Fragment::row(0) - Fragment::column(0));
    Packed M;
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      Block N;
#pragma unroll
      for (int i = 4 * block; i < 4 * block + 4; ++i) {
        float mixed[2];
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const bool visible = (i / 2 - i % 2) * 8 + j <= last_visible;
          const float weight =
              columns[i / 2].strength[j] *
              power_of_2(selected(visible, rows.sum[i % 2] - columns[i / 2].sum[j], -infinity()));
          N.value[i % 4][j] = keys.value[i][j] * -rows.key_scale[i % 2] * weight;
          if (!c.summary) mixed[j] = scores.value[i][j] * rows.query_scale[i % 2] * weight;
        }
        if (!c.summary) M.word[i] = narrow<c.input>(mixed[0], mixed[1]);
      }
      triangle_.store(own_, block, N);
    }
    return M;
  }

  PLAIT_INLINE void store_T(const HalfRow& diagonal) const {
    Chunk parts[T_parts];
    diagonal.narrow<c.input>(parts);
#pragma unroll
    for (int part = 0; part < T_parts; ++part)
      store_shared_chunk(detail::own_block<Lie::upright>(solved_.matrix(chunk_, part), own_),
                         parts[part]);
  }

  PLAIT_INLINE void store_T(int column, const Block& block) const {
    u32 words[T_parts][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto pair = Parts<c.input, T_parts>::of(block.value[i][0], block.value[i][1]);
#pragma unroll
      for (int part = 0; part < T_parts; ++part) words[part][i] = pair.part[part];
    }
#pragma unroll
    for (int part = 0; part < T_parts; ++part)
      Mma::template store_block<Lie::upright>(solved_.matrix(chunk_, part), column, words[part]);
  }

  PLAIT_INLINE void solve() {
    own_ = here(own_);  // Or what follows from it would be worked out before the loop, and spilled.
    Accumulator keys;
    Accumulator scores;
    const Rows rows = multiply(keys, scores);
    sync();  // Every warp is also done with the last chunk's triangle.
    const Packed M = weigh(rows, keys, scores);
    const HalfRow diagonal = triangle_.invert_diagonal(own_);
    if (chunk_ >= c.solved_places()) evicted_->done.wait(evicted_.lap());
    cursor_->stocked.wait(cursor_.lap());
    store_T(diagonal);
    if (!c.summary) store_packed<Lie::upright, Mma>(solved_.matrix(chunk_, M_panel), M);
    sync();
    triangle_.invert_row(
        own_, [&](int distance, const Block& block) { store_T((own_ - distance) & 3, block); });
  }

  const Params& p_;
  Cursor<c> cursor_;
  Cursor<c> evicted_;  // At the chunk whose T and M this one's replace.
  const Solved<c>& solved_;
  Inverter& triangle_;
  u32 index_, chunk_ = 0;
  int own_ = uniform_warp_id() % 4;
};

}  // namespace plait::delta_prefill
