// cache[page, token] = round(x / scale), for x in k and v.
//
// Bound by latency in decode, and by memory in prefill. A thread owns eight channels of one head of
// one token, in both k and v, and requests them before it looks their page up.
#pragma once

#include "device/grid.cuh"
#include "device/memory.cuh"
#include "ops/attention/append_kv/params.h"

namespace plait::append {

template <Config c>
PLAIT_INLINE Chunk quantise(const Chunk& chunk, float scale) {
  float values[8];
  widen<c.input>(chunk, values);
#pragma unroll
  for (float& value : values) value /= scale;
  return narrow<c.cache>(values);
}

template <Config c>
PLAIT_INLINE void simple(const Params& p) {
  const int across = p.head_dim / 8;
  const i64 item = (i64{grid_item()} * gridDim.x + grid_across()) * Config::threads() + thread_id();
  const i64 row = item / (i64{p.cache.heads} * across);
  const int in_row = static_cast<int>(item - row * p.cache.heads * across);
  const int head = in_row / across;
  const int channel = in_row % across * 8;
  wait_for_previous_kernel();
  if (p.dependent) release_next_kernel();
  if (row >= p.rows) return;

  // Packed inputs have no stride between sequences, so this needs no search.
  const i64 sequence = row / p.batch.tokens;
  const i64 token = row % p.batch.tokens;
  const Chunk k = load_elements<c.input, 8>(p.k.at(sequence, token, head, channel), p.aligned);
  const Chunk v = load_elements<c.input, 8>(p.v.at(sequence, token, head, channel), p.aligned);
  const float k_scale = p.k_scale(0, head);
  const float v_scale = p.v_scale(0, head);
  const Route route = route_of(p, row);
  if (route.page == no_page) return;
  store_elements<c.cache, 8>(p.cache.k.at(route.page, route.token_in_page, head, channel),
                             quantise<c>(k, k_scale), p.aligned);
  store_elements<c.cache, 8>(p.cache.v.at(route.page, route.token_in_page, head, channel),
                             quantise<c>(v, v_scale), p.aligned);
}

}  // namespace plait::append
