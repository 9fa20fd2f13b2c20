// A unit's state in a warpgroup's accumulators, and its moves to and from global memory.
#pragma once

#include "device/mma.cuh"
#include "ops/mamba/ssd_prefill/unit.cuh"

namespace plait::ssd {

template <Config c>
struct Carry {
  Accumulator panels[c.panels()] = {};  ///< Rows are channels; each panel has 64 of dstate.

  PLAIT_INLINE void scale(float factor) {
    for_pairs([&](float(&pair)[2], int /*panel*/, int /*i*/) {
      pair[0] *= factor;
      pair[1] *= factor;
    });
  }

  PLAIT_INLINE void load(char* slot, const Pool& pool, const Unit<c>& unit) {
    for_stored_pairs<c.initial>(slot, pool, unit, [](float(&pair)[2], char* from) {
      load_pair<c.initial, c.paired>(from, pair);
    });
  }

  PLAIT_INLINE void store(char* slot, const Pool& pool, const Unit<c>& unit) {
    for_stored_pairs<c.kept>(slot, pool, unit, [](float(&pair)[2], char* to) {
      store_pair<c.kept, c.paired>(to, pair);
    });
  }

  /// A summary is the registers as they lie, then the log2 of the decay over its tokens.
  PLAIT_INLINE void store_summary(char* summary, float log_decay) {
    for_quads(summary, [](Quad& stored, float(&a)[2], float(&b)[2]) {
      stored = {a[0], a[1], b[0], b[1]};
    });
    if (thread_id() % warpgroup_size == 0) log_decay_of(summary) = log_decay;
  }

  /// Moves the state past a summary's tokens.
  PLAIT_INLINE void advance(char* summary) {
    const float decay = power_of_2(log_decay_of(summary));
    for_quads(summary, [&](const Quad& stored, float(&a)[2], float(&b)[2]) {
      const Quad added = stored;
      a[0] = a[0] * decay + added.value[0];
      a[1] = a[1] * decay + added.value[1];
      b[0] = b[0] * decay + added.value[2];
      b[1] = b[1] * decay + added.value[3];
    });
  }

 private:
  struct alignas(16) Quad {
    float value[4];
  };

  static PLAIT_INLINE float& log_decay_of(char* summary) {
    return *reinterpret_cast<float*>(summary + c.summary_bytes() - 128);
  }

  template <class Visit>
  PLAIT_INLINE void for_pairs(Visit visit) {
#pragma unroll
    for (int panel = 0; panel < c.panels(); ++panel) {
      Fragment::for_pairs([&](int i) { visit(panels[panel].value[i], panel, i); });
    }
  }

  template <class Visit>
  PLAIT_INLINE void for_quads(char* summary, Visit visit) {
    Quad* mine = reinterpret_cast<Quad*>(summary) + thread_id() % warpgroup_size;
    for_pairs([&](float(&pair)[2], int panel, int i) {
      const i64 quad = (panel * Fragment::pairs + i) / 2;
      if (i % 2 == 0) visit(mine[quad * warpgroup_size], pair, panels[panel].value[i + 1]);
    });
  }

  template <DType dtype, class Visit>
  PLAIT_INLINE void for_stored_pairs(char* slot, const Pool& pool, const Unit<c>& unit,
                                     Visit visit) {
    const i64* stride = pool.view.stride;
    char* first = slot + unit.head * stride[1] + (unit.channel + Fragment::row(0)) * stride[2] +
                  Fragment::column(0) * size_of(dtype);
    for_pairs([&](float(&pair)[2], int panel, int i) {
      const int n = panel * tile + i / 2 * 8;
      if (n < c.dstate && (unit.channels == tile || Fragment::row(i) < unit.channels)) {
        visit(pair, first + stride[2] * (i % 2) * 8 + i64{n} * size_of(dtype));
      }
    });
  }
};

}  // namespace plait::ssd
