// base = base * decay + values^T * vectors, over a log's live entries (log.h)
//
// A warp folds one tile on tensor cores, eight entries at a time. A product's columns are picked so
// that each lane gets elements of its own chunks.
#pragma once

#include "device/tf32.cuh"
#include "ops/common/step/encode.cuh"
#include "ops/common/step/log.cuh"

namespace plait::step {

template <auto c>
class Fold {
  static constexpr int rounds = ceil_div(c.log, 8);
  using Row = float[c.chunks_per_lane()][c.chunk()];

 public:
  /// `index` counts the block's tiles. The log must have a live entry.
  PLAIT_INLINE Fold(const Log<c>& log, int index) : log_(log), first_row_(index * c.tile_rows()) {
    float later[2 * rounds] = {};
#pragma unroll
    for (int entry = c.log - 1; entry >= 0; --entry) {
      if (StateTile<c>::member() == entry % 4) later[entry / 4] = decay_;
      const float own = log.decay(entry, index);
      decay_ *= log.cursor().has(entry) ? own : 1;
    }
#pragma unroll
    for (int i = 0; i < 2 * rounds; ++i) {
      // A dead entry may hold NaN, which no weight cancels, so a live one stands in for it.
      const int entry = 4 * i + StateTile<c>::member();
      const bool live = log.cursor().has(entry);
      entries_[i] = live ? entry : log.cursor().span - 1;
#pragma unroll
      for (int r = 0; r < c.rows; ++r) {
        const float value = log.value(entries_[i], index, first_row_ + StateTile<c>::row(r));
        weights_[r][i] = live ? later[i] * value : 0;
      }
    }
  }

  /// Folds into `tile`, and stores it.
  PLAIT_INLINE void into(const Params& p, const Block<c>& block, i64 slot,
                         StateTile<c>& tile) const {
    const Place place = block.place(first_row_);
    if constexpr (c.state == DType::bfloat16 && !c.multiplies_as_stored()) {
      // With a zero that it cannot see, ptxas does not keep the whole tile as it was
      // widened for matvec.cuh, which would spill.
      StateTile<c>::for_each([&](int r, int k) {
#pragma unroll
        for (u32& word : tile.bits[r][k].word) word ^= static_cast<u32>(p.batch) >> 31;
      });
    }
    Row rows[c.rows];
#pragma unroll
    for (int k = 0; k < c.chunks_per_lane(); ++k) {
      add_chunks(tile, k, rows);
#pragma unroll
      for (int r = 0; c.rounds_plainly() && r < c.rows; ++r)
        tile.bits[r][k] = narrow<c.state>(rows[r][k]);
    }
    const u64 seed = seed_of<c>(p);
#pragma unroll
    for (int r = 0; !c.rounds_plainly() && r < c.rows; ++r)
      encode_row<c>(rows[r], place, r, seed, tile);
    tile.store(lines_at<c>(p.state.at(slot), p.state.stride + 1, place), place);
    tile.store_scales(p.scales.at(slot), p.scales.stride + 1, place);
  }

 private:
  PLAIT_INLINE void add_chunks(const StateTile<c>& tile, int k, Row (&rows)[c.rows]) const {
#pragma unroll
    for (int r = 0; r < c.rows; ++r) tile.widen(r, k, rows[r][k]);
    const int own = StateTile<c>::team() / 2 * c.chunk() + StateTile<c>::team() % 2;
#pragma unroll
    for (int pair = 0; pair < c.chunk(); pair += 2) {
      const int column = own + k * c.lanes * c.chunk() + pair;
      Tf32Product added[c.rows];
#pragma unroll
      for (int i = 0; i < 2 * rounds; i += 2) {
        const Tf32Pair<c.vectors_fit_tf32()> vectors(log_.decayed(entries_[i], column),
                                                     log_.decayed(entries_[i + 1], column));
#pragma unroll
        for (int r = 0; r < c.rows; ++r)
          added[r].add(Tf32Pair<false>(weights_[r][i], weights_[r][i + 1]), vectors);
      }
#pragma unroll
      for (int i = 0; i < 2 * c.rows; ++i) {
        const int n = pair + i % 2;
        float decay = decay_;
        if constexpr (c.per_channel_log)
          decay = log_.later_decay(-1, StateTile<c>::chunk(k) * c.chunk() + n);
        rows[i / 2][k][n] = fmaf(rows[i / 2][k][n], decay, added[i / 2][i % 2]);
      }
    }
  }

  const Log<c>& log_;
  int first_row_;
  float decay_ = 1;  ///< Over all the entries.
  /// The lane has every fourth entry.
  int entries_[2 * rounds];
  float weights_[c.rows][2 * rounds];
};

}  // namespace plait::step
