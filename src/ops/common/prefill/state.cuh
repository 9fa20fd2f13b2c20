// A unit's state in a warpgroup's accumulators, and its moves to and from global memory.
#pragma once

#include "device/mma.cuh"
#include "ops/common/prefill/unit.cuh"

namespace plait::prefill {

template <auto c>
struct StateAccumulator {
  Accumulator panels[c.panels()] = {};  ///< Rows are channels; each panel has 64 of dstate.

  /// Calls `visit(pair, panel, the pair's index in it)`.
  template <class Visit>
  PLAIT_INLINE void for_pairs(Visit visit) {
#pragma unroll
    for (int panel = 0; panel < c.panels(); ++panel) {
      Fragment::for_pairs([&](int i) { visit(panels[panel].value[i], panel, i); });
    }
  }

  PLAIT_INLINE void scale(float factor) {
    for_pairs([&](float(&pair)[2], int /*panel*/, int /*i*/) {
      pair[0] *= factor;
      pair[1] *= factor;
    });
  }

  template <class Mma>
  PLAIT_INLINE void pin() {
#pragma unroll
    for (Accumulator& panel : panels) Mma::pin(panel);
  }

  PLAIT_INLINE void load(char* slot, const Pool& pool, const Unit<c>& unit) {
    for_stored_pairs<c.initial>(slot, pool, unit, [](float(&pair)[2], char* from, i64 stride) {
      load_pair<c.initial, c.paired>(from, pair, stride);
    });
  }

  PLAIT_INLINE void store(char* slot, const Pool& pool, const Unit<c>& unit) {
    for_stored_pairs<c.kept>(slot, pool, unit, [](float(&pair)[2], char* to, i64 stride) {
      store_pair<c.kept, c.paired>(to, pair, stride);
    });
  }

 private:
  template <DType dtype, class Visit>
  PLAIT_INLINE void for_stored_pairs(char* slot, const Pool& pool, const Unit<c>& unit,
                                     Visit visit) {
    const i64* stride = pool.view.stride;
    // Pinned, or every column's offset would be kept in registers all through the chunks.
    const i64 along = c.paired ? size_of(dtype) : pin_register(stride[3]);
    char* first = slot + unit.head * stride[1] + (unit.channel + Fragment::row(0)) * stride[2] +
                  Fragment::column(0) * along;
    for_pairs([&](float(&pair)[2], int panel, int i) {
      const int n = panel * tile_size + i / 2 * 8;
      if (n < c.dstate && (unit.channels == tile_size || Fragment::row(i) < unit.channels)) {
        visit(pair, first + stride[2] * (i % 2) * 8 + n * along, along);
      }
    });
  }
};

}  // namespace plait::prefill
