// slot[destination] = slot[source], or zeros, byte for byte.
//
// Bound by memory. A few blocks own one layer of one request, and stride through each of its parts.
#pragma once

#include "ops/pool/pool_copy/copy.h"

namespace plait::pool::copy {

template <Config c>
PLAIT_INLINE void simple(const Params& p) {
  run_verb(p, [&](int request, int layer, int block) {
    for_parts(p, request, layer, [&](const states::Pool& part, auto to, auto from) {
      states::with_unit(part, [&]<int unit>() {
        constexpr int batch = 4;
        const i64 apart = i64{p.blocks} * c.threads();
        for (i64 first = block * c.threads() + thread_id(); first < part.units;
             first += batch * apart) {
          Chunk chunks[batch];
#pragma unroll
          for (int i = 0; i < batch; ++i) {
            const i64 index = first + i * apart;
            chunks[i] = load_chunk<unit>(from(index), index < part.units && !p.clears ? unit : 0);
          }
#pragma unroll
          for (int i = 0; i < batch; ++i) {
            const i64 index = first + i * apart;
            store_chunk<unit>(to(index), chunks[i], index < part.units ? unit : 0);
          }
        }
      });
    });
  });
}

}  // namespace plait::pool::copy
