// A block's shared memory.
#pragma once

#include "ops/attention/mainloop.cuh"
#include "ops/attention/sparse_attention/unit.cuh"

namespace plait::sparse {

/// Producers are never so many slices ahead of a consumer that still reads its masks.
inline constexpr int mask_slots = 8;

template <Config c>
struct Shared {
  static constexpr int key_bytes = c.slice * c.padded_keys() * 2;
  static constexpr int value_bytes = c.slice * c.padded_values() * 2;

  struct Rings {
    char keys[c.stages][key_bytes], values[c.stages][value_bytes];
  };

  /// A bit for each run of a window, and how many are set in the words before.
  struct Bitmap {
    u32 words[window_runs / 32];
    int before[window_runs / 32];
  };

  struct Operands {
    char queries[c.warpgroups][64 * c.padded_keys() * 2];
    union {
      Bitmap bitmap;  ///< Until the union is listed.
      Rings rings;
    };
  };

  union {
    Operands operands;
    float outputs[c.rows()][c.output_stride()];  ///< After the last slice.
  };
  SoftmaxStats stats[c.rows()];
  /// For each key of a slice, a bit for each token that sees it. The keys of a lane's scores lie
  /// together.
  alignas(16) u16 key_masks[mask_slots][c.slice];
  attention::StageBarriers<c.stages> key_barriers, value_barriers;
  int visible[max_tile_tokens];  ///< As RunBatch::visible_tokens.
  int warp_totals[c.threads() / warp_size];
  u8 touched[c.threads()];  ///< Never read. Writing it keeps loads that only warm a cache.

  /// The union's runs, and for each a bit for each token that selected it. Their size is `top_k`'s.
  PLAIT_INLINE int* runs() {
    static_assert(sizeof(Shared) <= c.fixed_shared_bytes());
    return reinterpret_cast<int*>(reinterpret_cast<char*>(this) + c.fixed_shared_bytes());
  }
  PLAIT_INLINE u16* run_masks(const Params& p) {
    return reinterpret_cast<u16*>(runs() + p.list_capacity);
  }

  static PLAIT_INLINE int mask_place(int key) {
    return key % 8 / 2 * (c.slice / 4) + key / 8 * 2 + key % 2;
  }
};

}  // namespace plait::sparse
