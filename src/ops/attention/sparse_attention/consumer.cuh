// The consumer warps. Each attends with 16 rows, and then finishes some of its warpgroup's.
#pragma once

#include "ops/attention/paged_attention/queries.cuh"
#include "ops/attention/sparse_attention/shared.cuh"
#include "ops/attention/warp_mainloop.cuh"

namespace plait::sparse {

template <Config c>
class Consumer {
  // As for one warpgroup, since taking turns gains nothing here.
  static constexpr attention::MainloopShape shape{c.operand(), round_up(c.head_dim, 32),
                                                  c.padded_values(), c.slice, 1};
  using Mainloop = attention::Mainloop<shape>;

 public:
  static constexpr int warps = 4 * c.warpgroups;
  using Result = typename Mainloop::Result;

  PLAIT_INLINE Consumer(const Params& p, Shared<c>& shared, const Unit& unit, int warp)
      : p_(p),
        shared_(shared),
        unit_(unit),
        warp_(warp),
        source_{{shared_address(shared.operands.rings.keys), shared.key_barriers},
                {shared_address(shared.operands.rings.values), shared.value_barriers}} {}

  PLAIT_INLINE Result attend(int slices) {
    const int rows = uniform(unit_.tile.tokens) * c.group;
    if ((c.wgmma ? warp_ / 4 * 64 : warp_ * 16) >= rows) {
      Mainloop::skip(source_, slices);
      return {};
    }
    const SwizzledMatrix<64> queries{shared_address(shared_.operands.queries[warp_ / 4])};
    float scales[2];
    stage_queries(queries, rows, scales);
    u32 bits[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) bits[r] = row_of(r) < rows ? 1U << row_of(r) / c.group : 0;

    const auto mask = [&](int slice, typename Mainloop::Scores& scores) {
      const u32 masks =
          shared_address(shared_.key_masks[slice % mask_slots]) + lane_id() % 4 * (c.slice / 2);
      Chunk pairs[c.slice / 32];
#pragma unroll
      for (int i = 0; i < c.slice / 32; ++i) pairs[i] = load_shared_chunk(masks + 16 * i);
      scores.for_each([&](int r, int key, float& score) {
        const u32 seen = pairs[key / 32].word[key / 8 % 4] & bits[r] << key % 2 * 16;
        score = seen != 0 ? score : -infinity();
      });
    };
    if constexpr (c.wgmma) {
      sync_threads_as<warpgroup_size>(queries_barrier + warp_ / 4);
      return Mainloop(0).attend(queries, source_, slices, scales, false, mask, [] {});
    } else {
      __syncwarp();
      return attention::attend_by_warp<shape>(queries, source_, slices, scales, mask);
    }
  }

  /// A value that is not finite reaches its channel in every row, so one row tells.
  static PLAIT_INLINE bool is_finite(const Result& result) {
    float zeros[2] = {};
#pragma unroll
    for (const auto& eight : result.outputs.value) {
      zeros[0] = fmaf(eight[0][0], 0, zeros[0]);
      zeros[1] = fmaf(eight[0][1], 0, zeros[1]);
    }
    return zeros[0] + zeros[1] == 0;
  }

  /// Puts rows `first` to `end` of a part in the workspace, and those of a whole tile in shared
  /// memory, where no warp may still need the operands.
  PLAIT_INLINE void store(const Result& result, int first, int end) const {
    const bool split = unit_.parts.value > 1;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = row_of(r);
      if (row < first || row >= end) continue;
      const i64 part = part_row<c>(p_, unit_.slot, row);
      struct alignas(8) Pair {
        float low, high;
      };
      auto* to =
          reinterpret_cast<Pair*>(split ? p_.parts + part * c.value_dim : shared_.outputs[row]);
#pragma unroll
      for (int i = 0; i < c.value_dim / 8; ++i) {
        to[4L * i + lane_id() % 4] = {result.outputs.value[i][r][0], result.outputs.value[i][r][1]};
      }
      if (lane_id() % 4 == 0) (split ? p_.stats[part] : shared_.stats[row]) = result.stats[r];
    }
  }

  /// From shared memory to the output. A warp takes one of its warpgroup's rows at a time.
  PLAIT_INLINE void write_rows(int first, int end) const {
    constexpr int batch = 4;
    const i64 channel = 8L * lane_id();
    first = greater(first, warp_ / 4 * 64);
    end = lesser(end, warp_ / 4 * 64 + 64);
    if (first >= end || channel >= c.value_dim) return;
    const float scale = p_.v_scale(unit_.tile.sequence.index, unit_.kv_head);
    const auto request = [&](int row, Chunk(&gates)[batch]) {
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        gates[i] = load_gate<c>(p_, unit_, lesser(row + 4 * i, end - 1), channel);
      }
    };
    Chunk ahead[batch];
    request(first + warp_ % 4, ahead);
#pragma unroll 1
    for (int start = first + warp_ % 4; start < end; start += 4 * batch) {
      Chunk gates[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) gates[i] = ahead[i];
      request(start + 4 * batch, ahead);
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const int row = start + 4 * i;
        if (row >= end) break;
        const Partial all{shared_.stats[row], *reinterpret_cast<const Partial::Channels*>(
                                                  &shared_.outputs[row][channel])};
        store_elements<c.output, 8>(unit_.row_in<c>(p_.out, row) + 2 * channel,
                                    gated_output<c>(all, scale, gates[i]), p_.aligned);
      }
    }
  }

 private:
  static constexpr int queries_barrier = 2;  // And the next.

  // Threads read the stages and their masks, so each one releases them.
  template <int bytes>
  struct Reader {
    u32 first;
    attention::StageBarriers<c.stages>& barriers;
    attention::RingCursor<c.stages> cursor{};

    PLAIT_INLINE u32 wait() const {
      barriers.full[cursor.stage].wait(cursor.phase);
      // Copies that arrive by themselves have had no fence.
      if constexpr (c.wgmma) fence_proxy_async();
      return first + cursor.stage * bytes;
    }

    PLAIT_INLINE void release() {
      barriers.empty[cursor.stage].arrive();
      cursor.advance();
    }
  };

  // Has paged_attention's staging lay rows out as for wgmma.
  static constexpr attention::Config query_layout() {
    attention::Config layout{};
    layout.query = c.query;
    layout.cache = c.operand();
    layout.head_dim = c.head_dim;
    layout.warpgroups = true;
    return layout;
  }

  // A warpgroup's warps all multiply anyway, so they take turns at its rows and share the writing.
  PLAIT_INLINE int row_at(int place) const {
    return c.wgmma ? warp_ / 4 * 64 + 4 * place + warp_ % 4 : 16 * warp_ + place;
  }

  PLAIT_INLINE int row_of(int r) const { return row_at(8 * r + lane_id() / 4); }

  // For rows that are operands as they lie. Those past the tile's last are masked, whatever they
  // hold.
  PLAIT_INLINE void copy_queries(SwizzledMatrix<64> queries, int rows) const {
#pragma unroll 1
    for (int place = 0; place < 16 && row_at(place) < rows; ++place) {
      const char* row = unit_.row_in<c>(p_.q, row_at(place));
      if (lane_id() >= shape.key_dim / 8) continue;
      copy_chunk<16>(queries.at(warp_ % 4 * 16 + place, lane_id()), row + 16L * lane_id(),
                     2 * c.head_dim - 16 * lane_id(), row);
    }
    commit_copies();
    wait_for_own_copies();
    if constexpr (c.wgmma) fence_proxy_async();
  }

  // Rows past the tile's last repeat it.
  PLAIT_INLINE void stage_queries(SwizzledMatrix<64> queries, int rows, float (&scales)[2]) const {
    const float scale = p_.logit_scale(unit_.tile.sequence.index, unit_.kv_head) * log2_e;
    if (c.query == c.operand() && p_.aligned && uniform(scale) > 0) {
      scales[0] = scales[1] = scale;
      return copy_queries(queries, rows);
    }
    using Rows = attention::QueryRows<query_layout()>;
    const Rows eights[2] = {{unit_.row_in<c>(p_.q, lesser(row_of(0), rows - 1)), p_.aligned},
                            {unit_.row_in<c>(p_.q, lesser(row_of(1), rows - 1)), p_.aligned}};
#pragma unroll
    for (int r = 0; r < 2; ++r)
      scales[r] = eights[r].stage(scale, queries.address, warp_ % 4 * 2 + r);
  }

  const Params& p_;
  Shared<c>& shared_;
  const Unit& unit_;
  int warp_;
  attention::KvReader<Reader<Shared<c>::key_bytes>, Reader<Shared<c>::value_bytes>> source_;
};

}  // namespace plait::sparse
