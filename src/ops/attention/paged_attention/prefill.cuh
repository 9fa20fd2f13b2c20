// out = softmax(scale * q . K) V, over the keys that each row sees, for calls with long queries.
//
// A row is one query head of one token. A tile is 128 or 192 rows of one KV head of one sequence,
// and takes its keys in slices of 80 to 128. Bound by the tensor cores, so they must never wait.
// The kernel is persistent, with one block on each multiprocessor:
//
//   scheduler --tasks--> all the others
//   K loader, V loader --TMA--> stages --(wideners, for 8 bits)--> consumer warpgroups
//
// Each consumer warpgroup owns 64 rows (mainloop.cuh). Decodes in the same call are tiles of a few
// rows. Tiles that were split by keys (prefill_schedule.h) are finished by merge.cuh.
#pragma once

#include "ops/attention/paged_attention/output.cuh"
#include "ops/attention/paged_attention/prefill_consumer.cuh"
#include "ops/attention/paged_attention/prefill_producers.cuh"
#include "ops/attention/paged_attention/start.cuh"

namespace plait::attention {

template <Config c>
PLAIT_INLINE void init_barriers(PrefillShared<c>& shared) {
  for (int i = 0; i < PrefillShared<c>::queued; ++i) {
    shared.queue.full[i].init(1);
    shared.queue.empty[i].init(warp_size * TaskReader<c>::warps);
  }
  for (RingState<c>& ring : shared.rings) {
    for (int stage = 0; stage < c.stages; ++stage) {
      if (c.wideners() > 0) ring.landed[stage].init(warp_size);
      ring.barriers.full[stage].init(warp_size * greater(c.wideners(), 1));
      ring.barriers.empty[stage].init(c.warps);
    }
  }
  shared.stale_values_landed.init(warp_size);
  fence_barrier_init();
}

template <Config c>
PLAIT_INLINE void prefill(const Params& p) {
  static_assert(sizeof(PrefillShared<c>) <= c.shared_bytes());
  constexpr int equal_registers = 65536 / c.threads() / 8 * 8;
  constexpr int producer_registers = c.warps > 8 ? 32 : 40;
  constexpr int consumer_registers =
      (equal_registers * c.all_warps() - producer_registers * (c.all_warps() - c.warps)) / c.warps /
      8 * 8;

  auto& memory = shared<PrefillShared<c>>();
  if (thread_id() == c.threads() - 1) {
    prefetch_map(p.k_map);
    prefetch_map(p.v_map);
    init_barriers(memory);
  }
  wait_for_previous_kernel();
  StartFinder<c>(p).find(p, memory);

  const int warp = uniform_warp_id();
  if (warp < c.warps) {
    set_max_registers<equal_registers, consumer_registers>();
    PrefillConsumer<c>(p, memory, warp / 4).run();
    return;
  }
  set_max_registers<equal_registers, producer_registers>();
  const int producer = warp - c.warps;
  if (producer == 0) {
    Scheduler<c>(p, memory).run();
  } else if (producer <= 2) {
    Loader<c> loader(p, memory, producer == 2);
    TaskReader<c>(memory).for_each([&](const Task& task) { loader.load(task.piece); });
    release_next_kernel();
  } else if (producer == 3) {
    if (c.ragged) zero_unowned_rows<c, warp_size>(p, lane_id());
  } else if constexpr (c.wideners() > 0) {
    StageWidener<c> widener(memory, producer - c.producers);
    TaskReader<c>(memory).for_each([&](const Task& task) { widener.widen(task.piece); });
  }
}

}  // namespace plait::attention
