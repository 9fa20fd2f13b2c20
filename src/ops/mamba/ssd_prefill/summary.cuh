// A segment's summary in the workspace: a unit's registers as they lie, then the log2 of the decay
// over the segment's tokens.
#pragma once

#include "ops/common/prefill/state.cuh"
#include "ops/mamba/ssd_prefill/params.h"

namespace plait::ssd {

template <Config c>
class Summary {
 public:
  explicit PLAIT_INLINE Summary(char* memory) : memory_(memory) {}

  PLAIT_INLINE void store(prefill::StateAccumulator<c>& state, float log_decay) const {
    for_quads(state, [](Quad& stored, float(&a)[2], float(&b)[2]) {
      stored = {a[0], a[1], b[0], b[1]};
    });
    if (thread_id() % warpgroup_size == 0) this->log_decay() = log_decay;
  }

  /// Moves the state past the segment's tokens.
  PLAIT_INLINE void advance(prefill::StateAccumulator<c>& state) const {
    const float decay = power_of_2(log_decay());
    for_quads(state, [&](const Quad& stored, float(&a)[2], float(&b)[2]) {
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

  PLAIT_INLINE float& log_decay() const {
    return *reinterpret_cast<float*>(memory_ + c.summary_bytes() - 128);
  }

  template <class Visit>
  PLAIT_INLINE void for_quads(prefill::StateAccumulator<c>& state, Visit visit) const {
    Quad* mine = reinterpret_cast<Quad*>(memory_) + thread_id() % warpgroup_size;
    state.for_pairs([&](float(&pair)[2], int panel, int i) {
      const i64 quad = (panel * Fragment::pairs + i) / 2;
      if (i % 2 == 0) visit(mine[quad * warpgroup_size], pair, state.panels[panel].value[i + 1]);
    });
  }

  char* memory_;
};

}  // namespace plait::ssd
