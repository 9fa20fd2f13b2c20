// scores[token, run] = sum over heads of relu(q[token, head] . k[run])
//
// A block has a tile of up to 64 tokens in shared memory, and every so-many-th 32 runs of theirs go
// to each warp. A warp reads its keys straight into the right operands of mma.sync, since a sum may
// take its channels in any order. The 16 rows of a product are two heads of eight tokens, so a lane
// adds up its token's heads by itself.
//
// Bound by memory for a few tokens, and by the tensor cores for many. A score's bits do not depend
// on the tile.
#pragma once

#include "device/bulk_copy.cuh"
#include "device/memory.cuh"
#include "device/warp_mma.cuh"
#include "ops/attention/find_tile.cuh"
#include "ops/attention/select_runs/params.h"

namespace plait::selection {

template <Config c>
class Scorer {
 public:
  PLAIT_INLINE Scorer(const Params& p, const attention::TokenTile& tile) : p_(p), tile_(tile) {}

  /// Lays each token out as [pair of heads, step, lane % 4] of left operands.
  PLAIT_INLINE void stage_queries() const {
    constexpr u32 across = 4 * loads;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < tile_.tokens * c.head_pairs() * across; i += c.threads()) {
      const int chunk = static_cast<int>(i % across);
      const int pair = static_cast<int>(i / across % c.head_pairs());
      const int token = static_cast<int>(i / across / c.head_pairs());
      u32 words[2][2 * chunk_steps];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const char* from =
            p_.q.at(tile_.sequence.index, tile_.token(token), 2 * pair + h) + 16L * chunk;
        const int bytes = 2 * pair + h < c.heads ? row_bytes - 16 * chunk : 0;
        to_operands(
            p_.aligned ? load_chunk<8 * element>(from, bytes) : load_chunk<element>(from, bytes),
            words[h]);
      }
#pragma unroll
      for (int s = 0; s < chunk_steps; ++s) {
        *operand(token, pair, chunk / 4 * chunk_steps + s, chunk % 4) = {
            words[0][2 * s], words[1][2 * s], words[0][2 * s + 1], words[1][2 * s + 1]};
      }
    }
  }

  /// Each lane gives the row of one of the warp's runs, or null.
  PLAIT_INLINE void request_keys(const char* my_row) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      // So that a lane's scores are two sets of four neighbours.
      const int column = lane_id() / 4;
      const int run = n / 2 * 16 + column / 2 * 4 + n % 2 * 2 + column % 2;
      const i64 row = __shfl_sync(whole_warp, reinterpret_cast<i64>(my_row), run);
#pragma unroll
      for (int i = 0; i < loads; ++i) {
        const int offset = 64 * i + lane_id() % 4 * 16;
        const int bytes = row == 0 ? 0 : 64 * (i + 1) <= row_bytes ? 16 : row_bytes - offset;
        // NOLINTNEXTLINE(performance-no-int-to-ptr): lanes can exchange only numbers.
        const char* from = reinterpret_cast<const char*>(row) + offset;
        chunks_[n][i] = c.alignment == 16
                            ? load_chunk_of_line(from, bytes, cache_policy(c.streaming))
                            : load_chunk<c.alignment>(from, bytes);
      }
    }
  }

  PLAIT_INLINE void score(int first_run) const {
    u32 keys[4][2 * steps];
#pragma unroll
    for (int i = 0; i < 4 * loads; ++i) {
      to_operands(chunks_[i / loads][i % loads], &keys[i / loads][i % loads * 2 * chunk_steps]);
    }
    const i64 before = p_.batch.ragged() ? 0 : i64{tile_.sequence.index} * p_.batch.tokens;
    float* to = p_.scores +
                (before + tile_.token(lane_id() / 4) - p_.tiling.begin) * p_.score_stride +
                first_run + lane_id() % 4 * 4L;
#pragma unroll 1
    for (int first = 0; first < tile_.tokens; first += 8, to += 8 * p_.score_stride) {
      const int token = first + lane_id() / 4;
      float scores[2][4] = {};
#pragma unroll 2
      for (int pair = 0; pair < c.head_pairs(); ++pair) {
        float products[4][2][2] = {};
#pragma unroll
        for (int step = 0; step < steps; ++step) {
          const Chunk left = *operand(lesser(token, tile_.tokens - 1), pair, step, lane_id() % 4);
#pragma unroll
          for (int n = 0; n < 4; ++n) {
            multiply_add<c.operand()>(products[n][0], products[n][1], left.word, keys[n][2 * step],
                                      keys[n][2 * step + 1]);
          }
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          scores[i / 4][i % 4] +=
              fmaxf(products[i / 2][0][i % 2], 0) + fmaxf(products[i / 2][1][i % 2], 0);
        }
      }
      if (token >= tile_.tokens) continue;
      *reinterpret_cast<Chunk*>(to) = narrow<DType::float32>(scores[0]);
      *reinterpret_cast<Chunk*>(to + 16) = narrow<DType::float32>(scores[1]);
    }
  }

 private:
  static constexpr int element = size_of(c.dtype);
  static constexpr int row_bytes = c.head_dim * element;
  static constexpr int steps = c.padded_dim() / 16;
  /// A lane's chunks of a row, and the steps that each has its operands of.
  static constexpr int loads = c.padded_dim() * element / 64;
  static constexpr int chunk_steps = steps / loads;

  static PLAIT_INLINE Chunk* operand(int token, int pair, int step, int quarter) {
    return reinterpret_cast<Chunk*>(&shared<char>() + i64{token} * c.token_bytes()) +
           ((pair * steps + step) * 4 + quarter);
  }

  static PLAIT_INLINE void to_operands(const Chunk& chunk, u32* words) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (element == 2) {
        words[i] = chunk.word[i];
      } else {
        bytes_to_float16<c.dtype, false, c.native_fp8>(chunk.word[i], words[2L * i],
                                                       words[2 * i + 1]);
      }
    }
  }

  const Params& p_;
  const attention::TokenTile& tile_;
  Chunk chunks_[4][loads];
};

template <Config c>
PLAIT_INLINE void score(const Params& p) {
  wait_for_previous_kernel();
  release_next_kernel();
  // In a prompt, the last tiles have the most runs.
  auto tile = find_tile(p.batch, p.batch.ragged(), p.tiling,
                        [](int tiles) { return tiles - 1 - grid_item(); });
  if (tile.tokens == 0) return;
  const int block_start = static_cast<int>(grid_across()) * c.warps * warp_runs;
  const int stride = static_cast<int>(gridDim.x) * c.warps * warp_runs;
  // An entry is read before the length is known, and used only within that.
  const auto read_entry = [&](int first) {
    const int run = first + lane_id();
    if (run >= p.batch.complete_runs(p.batch.capacity)) return Indices::Raw{};
    return p.batch.page_table.read(tile.sequence.index, p.page_size.quotient(run));
  };
  int first = block_start + warp_id() * warp_runs;
  Indices::Raw entry = read_entry(first);
  issue_loads_now();
  tile.wait_for_length(p.batch);

  int visible = 0;
#pragma unroll 1
  for (int i = lane_id(); i < tile.tokens; i += warp_size) {
    visible = greater(visible, p.batch.visible_tokens(tile.sequence, tile.first + i));
  }
  const int runs = p.batch.complete_runs(__reduce_max_sync(whole_warp, visible));
  if (runs <= p.top_k || block_start >= runs) return;

  Scorer<c> scorer(p, tile);
  const auto request = [&] {
    const int run = first + lane_id();
    scorer.request_keys(run < runs ? p.key(p.batch.page_table.value(entry), run) : nullptr);
    entry = read_entry(first + stride);
  };
  request();
  scorer.stage_queries();
  __syncthreads();
#pragma unroll 1
  while (first < runs) {
    scorer.score(first);
    first += stride;
    if (first < runs) request();
  }
}

}  // namespace plait::selection
