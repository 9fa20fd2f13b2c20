// The solvers: a warpgroup that makes a chunk's T and M (chunked.cuh), and the scales of q and k.
//
// A warp has 16 tokens as rows, and takes the earlier tokens in blocks of 16.
#pragma once

#include "ops/delta/gated_delta_rule_prefill/gates.cuh"
#include "ops/delta/gated_delta_rule_prefill/invert.cuh"

namespace plait::delta_prefill {

template <Config c, class Mma>
class Solver {
 public:
  PLAIT_INLINE Solver(const Params& p, RingMemory<c>& memory, Triangle& triangle, int index)
      : p_(p), cursor_(memory), triangle_(triangle), index_(index) {}

  PLAIT_INLINE void run(const Segment& segment) {
    int turn = 0;
    prefill::for_chunks<c>(p_, segment, [&](int /*token*/, int length) {
      if (c.solvers == 1 || turn++ % c.solvers == index_) {
        // The stage's last chunk may have been the other solver's. A wait for this one must not
        // start before that was filled, since a barrier tells only odd laps from even ones.
        if (c.solvers > 1 && cursor_.lap() > 0) cursor_->done.wait(cursor_.lap() - 1);
        prefill::receive<c, Mma>(cursor_, length);
        solve();
        Mma::share_writes();
        cursor_->mixed.arrive();
      }
      cursor_.next();
    });
  }

 private:
  static constexpr int T = 0, M = 1;

  // What each of the lane's two rows is multiplied by.
  struct Rows {
    float sum[2], solved[2], mixed[2];
  };

  PLAIT_INLINE Gates& gates() const { return cursor_->gates[0]; }
  PLAIT_INLINE void sync() const { sync_threads_as<warpgroup_size>(2 + index_); }

  template <class Left>
  PLAIT_INLINE void against_keys(Accumulator& to, Left left) const {
    Mma::template multiply<Lie::transposed, false>(to, left(0), cursor_.B(0));
#pragma unroll
    for (int i = 1; i < c.panels(); ++i)
      Mma::template multiply<Lie::transposed>(to, left(i), cursor_.B(i));
  }

  static PLAIT_INLINE Block block_of(const Accumulator& from, int block) {
    Block taken;
#pragma unroll
    for (int i = 0; i < 8; ++i) taken.value[i / 2][i % 2] = from.value[4 * block + i / 2][i % 2];
    return taken;
  }

  // With plain conditions, the compiler would index the matrix in local memory.
  PLAIT_INLINE Block own_block_of(const Accumulator& from) const {
    Block taken = block_of(from, 0);
#pragma unroll
    for (int i = 8; i < 32; ++i) {
      float& element = taken.value[i / 2 % 4][i % 2];
      element = selected(i / 8 == own_, from.value[i / 2][i % 2], element);
    }
    return taken;
  }

  // Element (row, row) of a block, for the lane's upper or lower row.
  static PLAIT_INLINE float diagonal_of(const Block& block, int half) {
    const float* pair = block.value[3L * half];
    return __shfl_sync(whole_warp, selected(lane_id() / 4 % 2 == 0, pair[0], pair[1]),
                       (lane_id() & ~3) | lane_id() / 8);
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

  // Publishes the scales that go with the warp's own tokens.
  PLAIT_INLINE Rows scale_rows(const Block& key_squares, const Block& query_squares) const {
    Rows rows;
    Gates& to = gates();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = Fragment::row(half);
      const float squares = diagonal_of(key_squares, half);
      // A key of zeros writes nothing, but its scale of 1,000 could overflow fp16 on the way.
      const float key = c.gates.l2_norm && squares == 0 ? 0 : delta::unit_scale(c.gates, squares);
      rows.sum[half] = to.keys[token / 2].sum[token % 2];
      rows.solved[half] = -to.beta[token] * key;
      rows.mixed[half] =
          p_.gates.scale * delta::unit_scale(c.gates, diagonal_of(query_squares, half));
      const float entry = power_of_2(rows.sum[half]);
      const float exit = power_of_2(to.log_decay - rows.sum[half]);
      if (lane_id() % 4 == 0) {
        if (c.gates.l2_norm) to.keys[token / 2].scale[token % 2] = key;
        to.recall[token] = entry * key;
        to.exit[token] = exit * key;
        if (!c.summary) to.readout[token] = entry * rows.mixed[half];
      }
    }
    return rows;
  }

  template <class Value>
  PLAIT_INLINE void store(int matrix, int block, Value value) const {
    u32 words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = narrow<c.input>(value(i, 0), value(i, 1));
    Mma::template store_block<Lie::upright>(cursor_.matrix(matrix), block, words);
  }

  // Stores a block of M, and returns that of N.
  template <bool on_diagonal>
  PLAIT_INLINE Block weigh(int block, const Rows& rows, Block keys, Block scores) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Gates::Keys columns = gates().keys[8 * block + Fragment::column(i) / 2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int before = Fragment::row(i) - Fragment::first_row() - (Fragment::column(i) + j);
        const float weight =
            power_of_2(rows.sum[i % 2] - columns.sum[j]) * (c.gates.l2_norm ? columns.scale[j] : 1);
        keys.value[i][j] =
            !on_diagonal || before > 0 ? keys.value[i][j] * weight * rows.solved[i % 2] : 0;
        scores.value[i][j] =
            !on_diagonal || before >= 0 ? scores.value[i][j] * weight * rows.mixed[i % 2] : 0;
      }
    }
    if (!c.summary) store(M, block, [&](int i, int j) { return scores.value[i][j]; });
    return keys;
  }

  PLAIT_INLINE void solve() {
    Accumulator keys;
    Accumulator scores;
    const Block queries = query_squares();
    Mma::begin();
    against_keys(keys, [&](int i) { return cursor_.B(i); });
    if constexpr (c.summary) {
      scores = {};
    } else {
      against_keys(scores, [&](int i) { return cursor_.C(i); });
    }
    Mma::commit();
    Mma::template wait<0>();
    Mma::pin(keys);
    if (!c.summary) Mma::pin(scores);

    const Block own_keys = own_block_of(keys);
    const Rows rows = scale_rows(own_keys, queries);
    sync();  // It also keeps the triangle from being written while the last chunk's is being read.

    const Block N = weigh<true>(own_, rows, own_keys, own_block_of(scores));
#pragma unroll
    for (int block = 0; block < 3; ++block) {
      if (block >= own_) break;
      triangle_.store(own_, block,
                      PackedBlock::of(weigh<false>(block, rows, block_of(keys, block),
                                                   block_of(scores, block))));
    }
    const auto emit = [&](int block, const Block& inverse) {
      store(T, block, [&](int i, int j) {
        return inverse.value[i][j] * Pair::at(&gates().beta[16L * block], i).value[j];
      });
    };
    const Block inverse = invert_diagonal(N);
    const PackedBlock packed = PackedBlock::of(inverse);
    triangle_.store(own_, own_, packed);
    emit(own_, inverse);
    sync();
    invert_row(triangle_, own_, packed, emit);

    // Nothing else ever writes these zeros.
    for (int block = own_ + 1; cursor_.lap() == 0 && block < 4; ++block) {
      for (int matrix = 0; matrix < c.matrices(); ++matrix)
        store(matrix, block, [](int /*i*/, int /*j*/) { return 0.0F; });
    }
  }

  const Params& p_;
  Cursor<c> cursor_;
  Triangle& triangle_;
  int index_;
  int own_ = uniform_warp_id() % 4;
};

}  // namespace plait::delta_prefill
