// (I - N)^-1 for a strictly lower triangular N of 64 x 64, by a warpgroup. A warp has 16 rows.
//
// It is substitution throughout. A series in N would be shorter, but with repeated keys its terms
// reach thousands and cancel. The blocks of 16 x 16 on the diagonal are inverted in fp32. The
// others follow on tensor cores, whose factors are `parts` fp16 numbers.
//
// It is a chain of short steps, so it has no branches, which would keep other work out of the gaps.
#pragma once

#include "device/grid.cuh"
#include "device/memory.cuh"
#include "device/parts.cuh"

namespace plait::delta_prefill {

/// 16 x 16. A lane has a pair of each quarter, down the rows first.
struct Block {
  float value[4][2];
};

/// 16 x 16 again. Lane l has row l % 16, from column l / 16 * 8 on.
struct HalfRow {
  float value[8];

  template <DType dtype, int parts>
  PLAIT_INLINE void narrow(Chunk (&to)[parts]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto pair = Parts<dtype, parts>::of(value[2L * i], value[2 * i + 1]);
#pragma unroll
      for (int part = 0; part < parts; ++part) to[part].word[i] = pair.part[part];
    }
  }
};

/// A warp's 16 x 16 of N on the diagonal, in shared memory.
class DiagonalBlock {
 public:
  /// What is not under the diagonal is ignored.
  PLAIT_INLINE void store(const Block& N) {
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const float* pair = N.value[i + i / 2];
      quarters_[i][lane_id()] = {{pair[0], pair[1]}};
    }
  }

  /// (I - N)^-1
  PLAIT_INLINE HalfRow invert() const {
    __syncwarp();
    const u32 row = reread_thread_id() % 16;
    float x[16];
#pragma unroll
    for (int j = 0; j < 16; ++j) x[j] = static_cast<float>(j == row);
#pragma unroll
    for (int i = 15; i > 0; --i) {
#pragma unroll
      for (int first = (i - 1) / 4 * 4; first >= 0; first -= 4) {
        const Chunk N = load_shared_chunk(
            shared_address(&quarters_[i / 8 + first / 8][i % 8 * 4 + first % 8 / 2]));
#pragma unroll
        for (int j = lesser(first + 3, i - 1); j >= first; --j)
          x[j] = fmaf(x[i], widen<DType::float32>(N.word[j - first], 0), x[j]);
      }
    }
    HalfRow inverse;
#pragma unroll
    for (int j = 0; j < 8; ++j) inverse.value[j] = selected(lane_id() < 16, x[j], x[8 + j]);
    return inverse;
  }

 private:
  struct alignas(8) Pair {
    float value[2];
  };
  alignas(16) Pair quarters_[3][warp_size];  // Those that are not above the diagonal.
};

/// It lives in shared memory.
template <int parts>
class Triangle {
 public:
  /// By a warpgroup, before anything else.
  PLAIT_INLINE void init() {
#pragma unroll
    for (auto& part : below_[zeros].words) part[warp_id() % 4][lane_id()] = 0;
  }

  /// One block of N, by the warp that has `row`. What is not under the diagonal is ignored.
  PLAIT_INLINE void store(int row, int column, const Block& N) {
    const Packed packed = Packed::of(N);
#pragma unroll
    for (int i = 0; i < 4 * parts; ++i) {
      if (column < 3 && column < row)
        below_[index(row, column)].words[i / 4][i % 4][lane_id()] = packed.pair[i % 4].part[i / 4];
    }
    if (column == row) diagonal_[row].N.store(N);
  }

  /// Replaces the warp's block on the diagonal by its inverse, and returns that too.
  PLAIT_INLINE HalfRow invert_diagonal(int own) {
    const HalfRow inverse = diagonal_[own].N.invert();
    Chunk rounded[parts];
    inverse.narrow<DType::float16>(rounded);
    __syncwarp();
#pragma unroll
    for (int part = 0; part < parts; ++part)
      store_shared_chunk(diagonal_[own].inverse.address(part), rounded[part]);
    return inverse;
  }

  /// Once every warp has inverted its diagonal: the blocks of the inverse left of the warp's own,
  /// nearest first. Those left of column 0 are zero.
  PLAIT_INLINE void invert_row(int own, Block (&row)[3]) const {
    Packed found[4] = {diagonal_[own].inverse.template load<false>()};
#pragma unroll
    for (int distance = 1; distance < 4; ++distance) {
      const int column = own - distance;
      Block sum{};
#pragma unroll
      for (int i = 0; i < distance; ++i)
        multiply(sum, found[i], below_[column < 0 ? zeros : index(own - i, column)]);
      row[distance - 1] = {};
      multiply(row[distance - 1], Packed::of(sum), diagonal_[greater(column, 0)].inverse);
      found[distance] = Packed::of(row[distance - 1]);
    }
  }

 private:
  struct Packed {
    Parts<DType::float16, parts> pair[4];

    static PLAIT_INLINE Packed of(const Block& block) {
      Packed packed;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        packed.pair[i] = Parts<DType::float16, parts>::of(block.value[i][0], block.value[i][1]);
      return packed;
    }
  };

  struct Stored {
    alignas(16) u32 words[parts][4][warp_size];

    PLAIT_INLINE u32 address(int part) const {
      return shared_address(words[part]) + lane_id() * 16;
    }

    template <bool transpose>
    PLAIT_INLINE Packed load() const {
      Packed packed;
      ldmatrix<transpose>(packed.pair, [&](int part) { return address(part); });
      return packed;
    }
  };

  union Diagonal {
    DiagonalBlock N;
    Stored inverse;
  };

  static constexpr int zeros = 6;

  static PLAIT_INLINE int index(int row, int column) { return row * (row - 1) / 2 + column; }

  static PLAIT_INLINE void multiply(Block& to, const Packed& left, const Stored& stored) {
    const Packed right = stored.template load<true>();
    multiply_add(to.value[0], to.value[1], left.pair, right.pair[0], right.pair[1]);
    multiply_add(to.value[2], to.value[3], left.pair, right.pair[2], right.pair[3]);
  }

  Stored below_[zeros + 1];
  Diagonal diagonal_[4];
};

}  // namespace plait::delta_prefill
