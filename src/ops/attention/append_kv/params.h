// What host and device share: the kernel's Config and Params, and where a token goes.
#pragma once

#include "ops/attention/cache.h"

namespace plait::append {

using attention::no_page;

struct Config {
  DType input, cache;
  PLAIT_FIELDS(input, cache)

  static constexpr int threads() { return 128; }
  static constexpr int blocks_per_sm() { return 1; }
};

struct Params {
  View<4> k, v;  ///< [sequence, token, head, channel]
  attention::Cache cache;
  attention::Batch batch;  ///< With slots, it has only the number of tokens to a sequence.
  Indices slots;
  i64 pad_slot_id;
  i64 rows;  ///< Tokens in all.
  int head_dim;
  bool aligned;  ///< All rows, to eight elements.
  bool dependent;
  attention::Factor k_scale, v_scale;
};

/// A token in the inputs, and its place in the cache.
struct Route {
  int sequence, token, page, token_in_page;
};

/// A token with nowhere to go has `no_page`.
PLAIT_INLINE Route route_of(const Params& p, i64 row) {
  const attention::Batch& batch = p.batch;
  const int page_size = p.cache.page_size.value;
  const bool ragged = batch.packing.offsets.view.data != nullptr;
  Route route{ragged ? batch.packing.sequence_at(row) : static_cast<int>(row / batch.tokens),
              static_cast<int>(row % batch.tokens), no_page, 0};
  if (p.slots.view.data != nullptr) {
    const i64 slot = live_slot(p.slots(route.sequence, route.token), i64{p.cache.pages} * page_size,
                               p.pad_slot_id);
    if (slot == no_slot) return route;
    route.page = static_cast<int>(slot / page_size);
    route.token_in_page = static_cast<int>(slot % page_size);
  } else if (batch.packing.sequences > 0) {
    // Unlike attention, this does not clamp a length: that would overwrite the table's last keys.
    const attention::Sequence s = batch.sequence(ragged, route.sequence);
    const int token = route.token - s.first_token;
    const i64 position = greater<i64>(batch.lengths(s.index), 0) - s.tokens + token;
    if (token < 0 || token >= s.tokens || position < 0 || position >= batch.capacity) return route;
    route.page =
        live_page(p.cache, batch.page_table(s.index, static_cast<int>(position) / page_size));
    route.token_in_page = static_cast<int>(position) % page_size;
  }
  return route;
}

}  // namespace plait::append
