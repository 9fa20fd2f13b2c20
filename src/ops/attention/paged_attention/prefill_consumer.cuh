// What a consumer warpgroup of the prefill kernel does around the main loop: it fetches its 64 rows
// of q, masks the slices at a tile's ends, and writes the results straight from its registers.
#pragma once

#include "ops/attention/paged_attention/logits.cuh"
#include "ops/attention/paged_attention/prefill_shared.cuh"

namespace plait::attention {

template <Config c>
class PrefillConsumer {
 public:
  PLAIT_INLINE PrefillConsumer(const Params& p, PrefillShared<c>& shared, int warpgroup)
      : p_(p),
        warpgroup_(warpgroup),
        queries_{shared_address(shared.queries[warpgroup])},
        loop_(warpgroup),
        tasks_(shared),
        source_{{shared.stages[0], shared.rings[0].barriers},
                {shared.stages[1], shared.rings[1].barriers}} {}

  PLAIT_INLINE void run() {
    request_queries(tasks_.front());
    tasks_.for_each([&](const Task& task) {
      const int rows = uniform(task.rows());
      const int first = uniform(task.piece.slices.first);
      const int slices = uniform(task.piece.slices.end) - first;
      if (rows <= 64 * warpgroup_) {
        request_queries(tasks_.second());
        return Loop::skip(source_, slices);
      }
      float scales[2];
      prepare_queries(task.scales.logit, scales);
      const float log2_scales[] = {log2_scale_of<c>(p_, scales[0]),
                                   log2_scale_of<c>(p_, scales[1])};
      const Keys unmasked{uniform(task.piece.mask.all.first), uniform(task.piece.mask.all.end)};
      const auto mask = [&](int slice, Scores& scores) {
        if constexpr (c.capped) {
          scores.for_each(
              [&](int r, int /*key*/, float& score) { score = capped<c>(p_, score * scales[r]); });
        }
        const int first_key = (first + slice) * c.slice;
        if (!unmasked.cover(first_key, c.slice)) hide_keys(task.piece, first_key, scores);
      };
      const bool take_turns = rows > c.tile_rows() - 64;
      write(task, loop_.attend(queries_, source_, slices, log2_scales, take_turns, mask, [&] {
        sync_warpgroup();
        request_queries(tasks_.second());
      }));
    });
  }

 private:
  using Loop = Mainloop<MainloopShape{c.operand(), c.head_dim, c.head_dim, c.slice, c.warps / 4,
                                      c.head_dim == 256 && c.threads() > 384}>;
  using Scores = typename Loop::Scores;

  PLAIT_INLINE void sync_warpgroup() const { sync_threads_as<warpgroup_size>(1 + warpgroup_); }

  // The tile's row that this lane has as its `r`.
  static PLAIT_INLINE int row_of(int r) {
    const u32 thread = reread_thread_id();
    return static_cast<int>(thread / warp_size * 16 + thread % warp_size / 4) + 8 * r;
  }

  // Each warp fetches its own rows, and each eight channels go where they belong once converted.
  // Rows past the tile's last repeat it.
  PLAIT_INLINE void request_queries(const Task& task) const {
    if (uniform(task.rows()) <= 64 * warpgroup_) return;
    constexpr int bytes = 8 * size_of(c.query);
    const QueryTile tile = task.piece.header.tile;
    const u32 thread = reread_thread_id();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = static_cast<int>(thread / warp_size * 16 + thread % warp_size / 8) + 4 * i;
      const auto [sequence, token, head] = place_of(c, tile, 0, lesser(row, tile.rows - 1));
      const char* from = p_.q.at(sequence, token, head) + thread % 8 * i64{bytes};
#pragma unroll
      for (int line = 0; line < c.head_dim / 64; ++line) {
        const u32 to = queries_.at(row % 64, thread % 8) + line * Loop::Queries::line_stride;
        if constexpr (bytes == 16) {
          copy_chunk<16>(to, from + line * 8L * bytes, 16, from);
        } else {
          copy_words<2>(to, from + line * 8L * bytes);
        }
      }
    }
    commit_copies();
  }

  // Sets what turns each row's products into logits, which is positive whatever `scale` is.
  PLAIT_INLINE void prepare_queries(float scale, float (&scales)[2]) const {
    wait_for_own_copies();
    float factors[] = {1, 1};
    if (c.query != c.operand() || __any_sync(whole_warp, scale < 0)) {
      __syncwarp();
#pragma unroll
      for (int r = 0; r < 2; ++r) factors[r] = convert_row(row_of(r) % 64, scale < 0);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) scales[r] = logit_scale_of(scale, factors[r]);
    fence_proxy_async();
    sync_warpgroup();
  }

  // Returns the row's `range_factor`.
  PLAIT_INLINE float convert_row(int row, bool negate) const {
    constexpr int count = c.head_dim / 32;
    const auto address = [&](int i) {
      return queries_.at(row, reread_thread_id() % 4 * 2 + i % 2) +
             i / 2 * Loop::Queries::line_stride;
    };
    u32 pairs[4 * count];
#pragma unroll
    for (int i = 0; i < count; ++i)
      unpack_pairs<c.query>(load_shared_chunk(address(i)), &pairs[4 * i]);
    const float factor = range_factor<c>(pairs);
#pragma unroll
    for (int i = 0; i < count; ++i)
      store_shared_chunk(address(i), to_operand<c>(&pairs[4 * i], negate ? -factor : factor));
    return factor;
  }

  PLAIT_INLINE void hide_keys(const Piece& piece, int first_key, Scores& scores) const {
    const Sequence s = piece.sequence;
    const int first_column = static_cast<int>(reread_thread_id() % 4 * 2);
    // A bit for each of this lane's keys that comes before `key`.
    const auto before = [&](int key) {
      const int column = clamped(key, first_key, first_key + c.slice) - first_key;
      const int count = column / 8 * 2 + clamped(column % 8 - first_column, 0, 2);
      return static_cast<u32>((u64{1} << count) - 1);
    };
    u32 seen[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const QueryTile& tile = piece.header.tile;
      const int token = token_of(c, tile.first_row + lesser(row_of(r), tile.rows - 1));
      const RowMask mask = row_mask_of(c, p_, s, token, read_draft_mask(c, p_, s, token));
      seen[r] = before(mask.run.end) & ~before(mask.run.first);
#pragma unroll 1
      for (u32 drafts = c.tree ? mask.drafts : 0; drafts != 0; drafts &= drafts - 1) {
        const int key = mask.run.end + bit_width(drafts & -drafts) - 1;
        seen[r] |= before(key + 1) & ~before(key);
      }
    }
    if (c.tree) __syncwarp();
    scores.for_each([&](int r, int key, float& score) {
      if ((seen[r] >> (key / 8 * 2 + key % 2) & 1) == 0) score = -infinity();
    });
  }

  PLAIT_INLINE void write(const Task& task, const typename Loop::Result& result) const {
    const PartHeader header = task.piece.header;
    const bool split = uniform(header.parts) > 1;
    const bool first_lane = reread_thread_id() % 4 == 0;
    float factors[2];
    char* rows[2];  // Null for one past the tile's last.
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const bool live = row_of(r) < header.tile.rows;
      const auto [sequence, token, head] = place_of(c, header.tile, 0, row_of(r));
      SoftmaxStats total = result.stats[r];
      factors[r] = task.scales.output;
      if constexpr (c.sinks != DType::none) {  // Once for the whole row.
        const float sink = load_float<c.sinks>(p_.sinks.at(head));
        total = sum_of({total, SoftmaxStats::of_sink(header.part == 0 ? sink : -infinity())});
        factors[r] *= total.factor_for(result.stats[r]);
      }
      if (split) {
        const PartRow part =
            part_row(c, p_, slot_of(static_cast<int>(grid_across()), header.part), 0, row_of(r));
        rows[r] = reinterpret_cast<char*>(part.values);
        if (live && first_lane) *part.stats = total;
      } else {
        rows[r] = p_.out.at(sequence, token, head);
        factors[r] *= total.reciprocal();
        if (live && first_lane && p_.lse.data != nullptr)
          store_float<DType::float32>(p_.lse.at(sequence, token, head), total.log_sum_exp());
      }
      if (!live) rows[r] = nullptr;
    }

    if (split) {
      store_pairs<DType::float32>(result.outputs, factors, rows);
    } else if constexpr (size_of(c.output) == 1) {
      store_pairs<c.output>(result.outputs, factors, rows);
    } else {
      for_output_chunks<c.output>(result.outputs, factors,
                                  [&](int r, int channel, const Chunk& chunk) {
                                    if (rows[r] != nullptr)
                                      store_chunk<16>(rows[r] + 2L * channel, chunk);
                                  });
    }
  }

  template <DType dtype>
  static PLAIT_INLINE void store_pairs(const typename Loop::Outputs& outputs,
                                       const float (&factors)[2], char* const (&rows)[2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (rows[r] == nullptr) continue;
      char* to = rows[r] + reread_thread_id() % 4 * 2L * size_of(dtype);
#pragma unroll
      for (int n = 0; n < c.head_dim / 8; ++n) {
        const float pair[] = {outputs.value[n][r][0] * factors[r],
                              outputs.value[n][r][1] * factors[r]};
        store_elements<dtype, 2>(to + n * 8L * size_of(dtype), narrow<dtype>(pair), true);
      }
    }
    __syncwarp();
  }

  const Params& p_;
  int warpgroup_;
  typename Loop::Queries queries_;
  Loop loop_;
  TaskReader<c> tasks_;
  KvReader<StageReader<c.stages, PrefillShared<c>::stage_bytes>> source_;
};

}  // namespace plait::attention
