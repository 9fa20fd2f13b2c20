// What host and device share: the kernels' compile-time Config and their run-time Params.
#pragma once

#include "ops/attention/runs.h"

namespace plait::sparse {

using attention::no_page;
using attention::Sequence;

struct Config {
  // From the call. An absent tensor has DType::none.
  DType query, cache, output, gate;
  int head_dim, value_dim;
  int group;      ///< Query heads to a KV head.
  int alignment;  ///< Of the cache's rows, in bytes: 16 or one element.
};

struct Params {
  attention::RunBatch batch;
  View<3> runs;   ///< [sequence, token, rank]
  int run_bytes;  ///< 4 or 8.
  int top_k;
  attention::Cache cache;
  View<4> q, gate, out;  ///< [sequence, token, head, channel]
  attention::Factor q_scale, k_scale, v_scale;
  float softmax_scale;
  bool aligned;  ///< The rows of q, gate and out, to eight elements.

  /// A sequence's lists, as [token, rank].
  PLAIT_INLINE Indices runs_of(int sequence) const {
    return {{runs.at(sequence), {runs.stride[1], runs.stride[2]}}, run_bytes};
  }

  /// Turns q . k, in the stored types, into a logit.
  PLAIT_INLINE float logit_scale(int sequence, int kv_head) const {
    return softmax_scale * q_scale(sequence, kv_head) * k_scale(sequence, kv_head);
  }
};

}  // namespace plait::sparse
