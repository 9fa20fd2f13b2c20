// (I - N)^-1 for a strictly lower triangular N of 64 x 64, by a warpgroup, in blocks of 16.
//
// It is substitution throughout: the inverse of two inverted blocks X and Y with the corner C
// between them has the corner Y * C * X. A series in N would be shorter, but with repeated keys its
// terms reach thousands and cancel. Factors are fp16, whatever the inputs, and sums are fp32.
#pragma once

#include "device/mma.cuh"

namespace plait::delta_prefill {

/// 16 x 16. A lane has a pair of each quarter, down the rows first.
struct Block {
  float value[4][2];
};

struct PackedBlock {
  u32 word[4];

  static PLAIT_INLINE PackedBlock of(const Block& block) {
    PackedBlock packed;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      packed.word[i] = narrow<DType::float16>(block.value[i][0], block.value[i][1]);
    return packed;
  }
};

/// The blocks of N under the diagonal, and on it their inverses, in shared memory.
class Triangle {
 public:
  PLAIT_INLINE void store(int row, int column, const PackedBlock& block) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words_[index(row, column)][i][lane_id()] = block.word[i];
  }

  /// to += left * the stored block
  PLAIT_INLINE void multiply(Block& to, const PackedBlock& left, int row, int column) const {
    u32 right[4];
    load_block<true>(right, shared_address(words_[index(row, column)]) + lane_id() * 16);
    multiply_add<DType::float16>(to.value[0], to.value[1], left.word, right[0], right[1]);
    multiply_add<DType::float16>(to.value[2], to.value[3], left.word, right[2], right[3]);
  }

 private:
  static PLAIT_INLINE int index(int row, int column) { return row * (row + 1) / 2 + column; }

  alignas(16) u32 words_[10][4][warp_size];
};

/// The inverse for one block of N's diagonal.
PLAIT_INLINE Block invert_diagonal(const Block& N) {
  // The two quarters on the diagonal go side by side.
  struct Twins {
    float value[2][2];
  };
  struct PackedTwins {
    u32 word[2];
  };
  const auto packed = [](const Twins& twins) {
    return PackedTwins{{narrow<DType::float16>(twins.value[0][0], twins.value[0][1]),
                        narrow<DType::float16>(twins.value[1][0], twins.value[1][1])}};
  };
  // sum + left * right^T. With both a matrix and its transpose kept, no product needs another form.
  const auto product = [](Twins sum, const PackedTwins& left, const PackedTwins& right) {
    const u32 diagonal[4] = {left.word[0], 0, 0, left.word[1]};
    multiply_add<DType::float16>(sum.value[0], sum.value[1], diagonal, right.word[0],
                                 right.word[1]);
    return sum;
  };
  const int row = lane_id() / 4;
  const int column = lane_id() % 4 * 2;
  const PackedBlock rounded = PackedBlock::of(N);

  Twins inverse;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const bool in_corner = i % 2 == 0 && row == column + 1;
    inverse.value[i / 2][i % 2] =
        in_corner ? N.value[i / 2 * 3L][0] : static_cast<float>(row == column + i % 2);
  }
  PackedTwins X = packed(inverse);
  PackedTwins X_transposed{{transposed_block(X.word[0]), transposed_block(X.word[1])}};
#pragma unroll
  for (int size = 2; size < 8; size *= 2) {
    const bool in_corner = row / size % 2 == 1 && row / size == column / size + 1;
    const PackedTwins corners{{in_corner ? rounded.word[0] : 0, in_corner ? rounded.word[3] : 0}};
    const PackedTwins partial = packed(product({}, X_transposed, corners));
    const PackedTwins added = packed(product({}, partial, X));
    inverse = product(inverse, X, partial);
    X = packed(inverse);
    const bool mirrored = column / size % 2 == 1 && column / size == row / size + 1;
    if (mirrored) X_transposed = added;
  }
  const PackedTwins partial =
      packed(product({}, {{X_transposed.word[0], 0}}, {{rounded.word[1], 0}}));
  const Twins corner = product({}, {{X.word[1], 0}}, partial);
  return {{{inverse.value[0][0], inverse.value[0][1]},
           {corner.value[0][0], corner.value[0][1]},
           {},
           {inverse.value[1][0], inverse.value[1][1]}}};
}

/// Calls `emit(column, block)` for each block of the inverse's row `row` left of the diagonal, from
/// the right. `own` is the one on it.
template <class Emit>
PLAIT_INLINE void invert_row(const Triangle& triangle, int row, const PackedBlock& own, Emit emit) {
  PackedBlock found[4] = {own};
#pragma unroll
  for (int distance = 1; distance < 4; ++distance) {
    if (distance > row) break;
    const int column = row - distance;
    Block sum{};
#pragma unroll
    for (int i = 0; i < distance; ++i) triangle.multiply(sum, found[i], row - i, column);
    Block block{};
    triangle.multiply(block, PackedBlock::of(sum), column, column);
    found[distance] = PackedBlock::of(block);
    emit(column, block);
  }
}

}  // namespace plait::delta_prefill
