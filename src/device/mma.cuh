// Products of 64 x 64 matrices on tensor cores, by a warpgroup of four warps.
//
// Warp w holds rows 16w to 16w + 15 of each matrix in registers; the right operand is a panel. The
// register layout is the same for Hopper's wgmma and for mma.sync, so one kernel body serves both.
#pragma once

#include "device/panel.cuh"
#include "device/warp_mma.cuh"

namespace plait {

inline constexpr int warpgroup_size = 128;

/// A lane holds 16 pairs of neighbouring columns.
struct Fragment {
  static constexpr int pairs = 16;

  static PLAIT_INLINE int first_row() { return warp_id() % 4 * 16; }
  static PLAIT_INLINE int row(int pair) { return first_row() + lane_id() / 4 + pair % 2 * 8; }
  static PLAIT_INLINE int column(int pair) { return pair / 2 * 8 + lane_id() % 4 * 2; }

  template <class Visit>
  static PLAIT_INLINE void for_pairs(Visit visit) {
#pragma unroll
    for (int pair = 0; pair < pairs; ++pair) visit(pair);
  }
};

struct Accumulator {
  float value[Fragment::pairs][2];
};

/// A matrix of 16-bit elements: a left operand, or a result on its way out.
struct Packed {
  u32 word[Fragment::pairs];
};

template <DType dtype>
PLAIT_INLINE Packed pack(const Accumulator& from) {
  Packed to;
  Fragment::for_pairs(
      [&](int i) { to.word[i] = narrow<dtype>(from.value[i][0], from.value[i][1]); });
  return to;
}

/// Whether a panel holds a matrix row-major or column-major.
enum class Major { row, column };

namespace detail {

// The address that this lane gives to ldmatrix or stmatrix, for a 16 x 16 block whose four 8 x 8
// parts are to come down its rows first, or across its columns first.
template <bool down_first>
PLAIT_INLINE u32 block_address(Panel panel, int row_block, int column_block) {
  const int down = lane_id() / (down_first ? 8 : 16) % 2;
  const int across = lane_id() / (down_first ? 16 : 8) % 2;
  return panel.at(down * 8 + lane_id() % 8, column_block * 2 + across) + row_block * 16 * 128;
}

// For the warp's rows, and columns 16 * step onwards.
template <Major major>
PLAIT_INLINE u32 own_block(Panel panel, int step) {
  const int warp = warp_id() % 4;
  return major == Major::row ? block_address<true>(panel, warp, step)
                             : block_address<false>(panel, step, warp);
}

}  // namespace detail

template <Major major>
PLAIT_INLINE Packed load_packed(Panel panel) {
  Packed to;
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    ldmatrix<major == Major::column>(&to.word[4L * step], detail::own_block<major>(panel, step));
  }
  return to;
}

template <Major major, class Mma>
PLAIT_INLINE void store_packed(Panel panel, const Packed& from) {
#pragma unroll
  for (int block = 0; block < 4; ++block)
    Mma::template store_block<major>(panel, block, &from.word[4L * block]);
}

/// Tensor cores of any architecture from sm_80. Products are complete when `multiply` returns.
template <DType dtype>
struct SynchronousMma {
  static constexpr bool asynchronous = false;

  /// to (+)= left * right
  template <Major major, bool accumulate = true>
  static PLAIT_INLINE void multiply(Accumulator& to, const Packed& left, Panel right) {
    if (!accumulate) to = {};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        u32 b[4];
        constexpr bool row_major = major == Major::row;
        ldmatrix<row_major>(
            b, detail::block_address<row_major>(right, row_major ? k : n, row_major ? n : k));
        multiply_add<dtype>(to.value[4L * n], to.value[4 * n + 1], &left.word[4L * k], b[0], b[1]);
        multiply_add<dtype>(to.value[4 * n + 2], to.value[4 * n + 3], &left.word[4L * k], b[2],
                            b[3]);
      }
    }
  }

  template <Major major, bool accumulate = true>
  static PLAIT_INLINE void multiply(Accumulator& to, Panel left, Panel right) {
    multiply<major, accumulate>(to, load_packed<Major::row>(left), right);
  }

  /// Stores columns `16 * block` onwards of the warp's rows: pairs `4 * block` onwards.
  template <Major major>
  static PLAIT_INLINE void store_block(Panel panel, int block, const u32* words) {
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int i = 4 * block + part;
      u32 word = words[part];
      u32 address = panel.at(Fragment::row(i), i / 2);
      if constexpr (major == Major::column) {
        word = transposed_block(word);
        address = panel.at(i / 2 * 8 + lane_id() / 4, Fragment::first_row() / 8 + i % 2);
      }
      asm volatile("st.shared.b32 [%0], %1;" ::"r"(address + lane_id() % 4 * 4), "r"(word)
                   : "memory");
    }
  }

  static PLAIT_INLINE void fence_proxy_async() {}
  static PLAIT_INLINE void begin() {}
  static PLAIT_INLINE void commit() {}
  template <int pending>
  static PLAIT_INLINE void wait() {}
  template <int from, int to>
  static PLAIT_INLINE void set_max_registers() {}
  template <class Matrix>
  static PLAIT_INLINE void pin(Matrix& /*matrix*/) {}
};

}  // namespace plait
