// Folds the log's older entries into a block's state (logged.cuh):
//
//   S = S * total + sum over e of (value[e] * later[e]) * key[e]^T
//
// A warp takes 8 rows at a time. The products are transposed, with the state's columns as their
// rows, so that lane l has chunk l / 4 of every 128 bytes of rows 2 (l % 4) and 2 (l % 4) + 1.
#pragma once

#include "device/parts.cuh"
#include "device/reduce.cuh"
#include "ops/pool/layer_step/block.cuh"

namespace plait::pool::step {

template <auto c>
class Fold {
 public:
  static PLAIT_INLINE void run(const Block<c>& b) {
    Fold fold(b);
    const int warp = uniform_warp_id();
    fold.fetch_low_plane(8 * warp);
    if constexpr (c.planes) rescale_columns(b);
    arrange_keys(b.shared);
#pragma unroll 1
    for (int first = 8 * warp; first < c.block_rows(); first += 8 * c.warps) fold.fold_rows(first);
  }

 private:
  static constexpr int size = size_of(c.state);
  static constexpr int width = 16 / size;  ///< A chunk's elements.
  static constexpr int lines = c.row_bytes() / 128;
  /// A scale needs its whole row.
  static constexpr int held = c.scaled() ? lines : 1;

  PLAIT_INLINE explicit Fold(const Block<c>& b) : b_(b) {}

  static PLAIT_INLINE int offset(int line) { return 128 * line + lane_id() / 4 * 16; }
  static PLAIT_INLINE int bytes_from(int line) {
    return c.dstate == c.columns() ? 16 : c.dstate * size - offset(line);
  }

  // The columns' new scales cannot wait for the new state, so they are estimated: each entry adds
  // its own mean square to the old one. The rows' scales make up for any error.
  static PLAIT_INLINE void rescale_columns(const Block<c>& b) {
    Shared<c>& s = b.shared;
    for_turns<c.block_heads * most_entries * 8, c.threads()>(thread_id(), [&](int /*turn*/, u32 i) {
      const u32 head = i / 8 / most_entries;
      const u32 e = i / 8 % most_entries;
      float squares = 0;
      for_turns<c.part_rows() / 8, 8>(i % 8, [&](int /*turn*/, int chunk) {
        const auto values =
            Elements<bf16, 8>::read(&s.values[0][e][head * c.part_rows() + 8 * chunk]);
#pragma unroll
        for (int j = 0; j < 8; ++j) squares = fmaf(values[j], values[j], squares);
      });
      const float later = s.gates[head].later[e];
      squares = team_sum<8>(squares) * (later * later * (1.0F / c.head_dim));
      if (i % 8 == 0) s.folding.energies[head][e] = squares;
    });
    __syncthreads();
    for_turns<c.block_heads * c.columns(), c.threads()>(thread_id(), [&](int /*turn*/, u32 i) {
      const u32 head = i / c.columns();
      const u32 n = i % c.columns();
      const auto energies = Floats<most_entries>::read(s.folding.energies[head]);
      const float old = s.column_factors[head][n] * s.gates[head].total;
      float mean_square = old * old;
#pragma unroll
      for (int e = 0; e < most_entries; ++e) {
        const float key = widen<bf16>(s.keys[0][e][n]);
        mean_square = fmaf(key * key, energies[e], mean_square);
      }
      const RowScale found = column_scale(mean_square);
      s.folding.inverses[head][n] = found.inverse;
      if (n < c.dstate) store_float<bf16>(b.scale(head, c.head_dim + n), found.scale);
    });
  }

  // Product i of a line has columns 2i and 2i + 1 of each chunk.
  static PLAIT_INLINE void arrange_keys(Shared<c>& s) {
    constexpr int count = c.columns() / 16;
    Chunk fragments[ceil_div(count, c.warps)][c.staged_parts()];
    for_turns<count, c.warps>(warp_id(), [&](int turn, u32 i) {
      const u32 n = (i / (width / 2) * 8 + lane_id() / 4) * width + i % (width / 2) * 2;
#pragma unroll
      for (int j = 0; j < 2 * c.staged_parts(); ++j) {
        const auto pair = [&](int e) {
          return Elements<bf16, 2>::read(&s.keys[j / 2][j % 2 * 8 + lane_id() % 4 * 2 + e][n])
              .word[0];
        };
        fragments[turn][j / 2].word[j % 2 * 2L] = __byte_perm(pair(0), pair(1), 0x5410);
        fragments[turn][j / 2].word[j % 2 * 2 + 1] = __byte_perm(pair(0), pair(1), 0x7632);
      }
    });
    __syncthreads();
    for_turns<count, c.warps>(warp_id(), [&](int turn, int i) {
#pragma unroll
      for (int part = 0; part < c.staged_parts(); ++part)
        s.key_fragments[part][i][lane_id()] = fragments[turn][part];
    });
    __syncthreads();
  }

  PLAIT_INLINE void fetch_low_plane(int first) {
    if (!c.planes || first >= c.block_rows()) return;
    const int row = first + lane_id() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 2 * held; ++i) {
      low_[i % 2][i / 2] = load_chunk<c.alignment, true>(
          address(b_.head_of(first), row, c.head_dim + i % 2) + i / 2 * 128L,
          b_.exists(row + i % 2) ? bytes_from(i / 2) : 0);
    }
  }

  PLAIT_INLINE void fold_rows(int first) {
    const Shared<c>& s = b_.shared;
    const u32 head = b_.head_of(first);
    const int row = first + lane_id() % 4 * 2;
    u32 logged[4];
    ldmatrix<true>(
        logged, shared_address(&s.values[lane_id() / 16 % c.value_parts()][lane_id() % 16][first]));
    Parts<bf16, c.derived_parts()> weighted[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto later = Floats<2>::read(&s.gates[head].later[8 * half + lane_id() % 4 * 2]);
      const auto value = [&](int i) {
        const float high = widen<bf16>(logged[half], i);
        return (c.value_parts() == 1 ? high : high + widen<bf16>(logged[2 + half], i)) * later[i];
      };
      weighted[half] = Parts<bf16, c.derived_parts()>::of(value(0), value(1));
    }

#pragma unroll
    for (int first_line = 0; first_line < lines; first_line += held) {
      float state[2][held][width];
#pragma unroll
      for (int i = 0; i < 2 * held; ++i)
        read_decayed(state[i % 2][i / 2], head, row, i % 2, first_line + i / 2);
      fetch_low_plane(first + 8 * c.warps);
#pragma unroll
      for (int i = 0; i < held * width; i += 2) {
        float sums[2][2];  // [column, row]
        const auto element = [&](int j) -> float& {
          return state[j % 2][i / width][i % width + j / 2];
        };
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[j / 2][j % 2] = element(j);
#pragma unroll
        for (int term = 2; term >= 0; --term) {
          if (term / 2 >= c.staged_parts() || term % 2 >= c.derived_parts()) continue;
          const Chunk keys = s.key_fragments[term / 2][(first_line * width + i) / 2][lane_id()];
          multiply_add<bf16>(sums[0], sums[1], keys.word, weighted[0].part[term % 2],
                             weighted[1].part[term % 2]);
        }
#pragma unroll
        for (int j = 0; j < 4; ++j) element(j) = sums[j / 2][j % 2];
      }
      float inverses[2] = {1, 1};
      if constexpr (c.scaled()) rescale_rows(state, head, row, inverses);
#pragma unroll
      for (int r = 0; r < 2; ++r) write(state[r], inverses[r], head, row, r, first_line);
    }
  }

  PLAIT_INLINE void read_decayed(float (&to)[width], u32 head, int row, int r, int line) const {
    const Shared<c>& s = b_.shared;
    const Chunk stored = *reinterpret_cast<const Chunk*>(&s.state[row + r][offset(line)]);
    float factor = s.gates[head].total;
    if constexpr (c.scaled()) factor *= s.row_scales[row + r] * (c.planes ? 1.0F / 256 : 1);
    if constexpr (c.planes) {
#pragma unroll
      for (int i = 0; i < width; ++i) {
        const int both = joined_bytes(stored.word[i / 4], low_[r][line].word[i / 4], i % 4);
        to[i] = fmaf(static_cast<float>(both), factor, -128 * factor);
      }
    } else {
      widen<c.state>(stored, to);
#pragma unroll
      for (float& value : to) value *= factor;
    }
    if constexpr (c.by_column()) multiply_columns(to, s.column_factors[head], line);
  }

  static PLAIT_INLINE void multiply_columns(float (&values)[width], const float* factors,
                                            int line) {
    const auto found = Floats<width>::read(factors + offset(line) / size);
#pragma unroll
    for (int i = 0; i < width; ++i) values[i] *= found[i];
  }

  // Writes both rows' new scales. Those of byte planes apply after the columns', which it applies.
  PLAIT_INLINE void rescale_rows(float (&state)[2][held][width], u32 head, int row,
                                 float (&inverses)[2]) const {
    float most[2][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * held; ++i) {
      float(&values)[width] = state[i % 2][i / 2];
      if constexpr (c.planes) multiply_columns(values, b_.shared.folding.inverses[head], i / 2);
#pragma unroll
      for (int j = 0; j < width; ++j)
        most[i % 2][j % 2] = max_or_nan(most[i % 2][j % 2], fabsf(values[j]));
    }
    // Every other quad takes each row.
    const bool second = (lane_id() & 4) != 0;
    const float rows[2] = {max_or_nan(most[0][0], most[0][1]), max_or_nan(most[1][0], most[1][1])};
    float own = max_or_nan(second ? rows[1] : rows[0],
                           __shfl_xor_sync(whole_warp, second ? rows[0] : rows[1], 4));
    own = max_or_nan(own, __shfl_xor_sync(whole_warp, own, 8));
    own = max_or_nan(own, __shfl_xor_sync(whole_warp, own, 16));
    const RowScale found = c.planes ? planes_scale(own) : RowScale::of(c.state, own);
    const int own_row = row + (second ? 1 : 0);
    if (lane_id() < 8 && b_.exists(own_row))
      store_float<c.scale_dtype()>(b_.scale(head, b_.channel_of(own_row)), found.scale);
    const float other = __shfl_xor_sync(whole_warp, found.inverse, 4);
    inverses[0] = second ? other : found.inverse;
    inverses[1] = second ? found.inverse : other;
  }

  // This lane's first chunk of `row`, then `further` rows on.
  PLAIT_INLINE char* address(u32 head, int row, int further) const {
    return b_.state_row(head, b_.channel_of(row)) + offset(0) + further * b_.row_stride();
  }

  // Writes row `row + r`, and uses `values` up.
  PLAIT_INLINE void write(float (&values)[held][width], float inverse, u32 head, int row, int r,
                          int first_line) const {
    constexpr bool at_random = c.philox_rounds > 0 && !c.planes;
    if (!b_.exists(row + r)) return;
#pragma unroll
    for (int i = 0; i < held; ++i) {
      const int line = first_line + i;
      const auto store = [&](int plane, const Chunk& chunk) {
        store_chunk<c.alignment, true>(address(head, row, plane * c.head_dim + r) + 128L * line,
                                       chunk, bytes_from(line));
      };
      if constexpr (at_random) round_at_random(values[i], inverse, row + r, line);
      if constexpr (c.scaled()) {
        Chunk planes[2];
        quantize(values[i], at_random ? 1 : inverse, planes);
        store(0, planes[0]);
        if constexpr (c.planes) store(1, planes[1]);
      } else {
        store(0, narrow<c.state>(values[i]));
      }
    }
  }

  PLAIT_INLINE void round_at_random(float (&values)[width], float inverse, int row,
                                    int line) const {
    const u32 first = b_.layer_row(row) * c.dstate + offset(line) / size;
#pragma unroll
    for (float& value : values) value *= inverse;
#pragma unroll
    for (int i = 0; i + 8 <= width; i += 8) {
      round_eight_at_random(c.state, values + i, first + i,
                            *reinterpret_cast<const u64*>(b_.p.seed), c.philox_rounds);
    }
  }

  // Floats near 1.5 * 2^23 end in their integer. A row that is not finite has its scale to say so.
  static PLAIT_INLINE void quantize(const float (&values)[width], float inverse, Chunk (&to)[2]) {
    const auto integer = [&](int i) {
      return bits_of(fmaf(values[i], inverse, 0x1.8p23F + (c.planes ? 128 : 0)));
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (c.state == DType::int16) {
        to[0].word[i] = __byte_perm(integer(2 * i), integer(2 * i + 1), 0x5410);
      } else {
        split_bytes({integer(4 * i), integer(4 * i + 1), integer(4 * i + 2), integer(4 * i + 3)},
                    to[c.planes ? 0 : 1].word[i], to[c.planes ? 1 : 0].word[i]);
      }
    }
  }

  const Block<c>& b_;
  Chunk low_[2][held] = {};
};

}  // namespace plait::pool::step
