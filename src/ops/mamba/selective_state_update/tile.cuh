// A warp's tile of state in registers, and its walk through a sequence's tokens.
#pragma once

#include "device/reduce.cuh"
#include "ops/mamba/selective_state_update/operands.cuh"

namespace plait::ssu {

/// Where a tile's rows lie in global memory.
struct Rows {
  char* first;
  i64 stride;
};

/// `strides` are those of the state's heads and rows.
template <Config c>
PLAIT_INLINE Rows rows_at(char* state, const i64* strides, const Place& place) {
  const i64 stride = c.dense ? c.row_bytes() : strides[1];
  return {state + place.head * strides[0] + place.channel * stride, stride};
}

/// The tile as it is stored. A lane holds chunk `chunk(k)` of row `row(r)`.
template <Config c>
struct Tile {
  Chunk bits[c.rows][c.chunks_per_lane()];

  static PLAIT_INLINE int team() { return lane_id() / c.lanes; }
  static PLAIT_INLINE int row(int r) { return r * c.teams() + team(); }
  static PLAIT_INLINE int turn(int k) {
    return c.skewed ? static_cast<int>(static_cast<u32>(k + team()) % c.chunks_per_lane()) : k;
  }
  static PLAIT_INLINE int chunk(int k) { return turn(k) * c.lanes + lane_id() % c.lanes; }

  /// The bytes from the tile's start to this lane's share of it.
  static PLAIT_INLINE i64 share(i64 row_stride) {
    return team() * row_stride + lane_id() % c.lanes * 16L;
  }

  /// Calls `visit(r, k, offset, bytes)` for each of this lane's chunks. `offset` counts from its
  /// share. `bytes` is the part of the chunk that lies inside the head, and may be 0 or less.
  template <class Visit>
  static PLAIT_INLINE void for_chunks(const Place& place, i64 row_stride, Visit visit) {
    constexpr bool whole_rows = c.padded_dstate() == c.dstate;
#pragma unroll
    for (int r = 0; r < c.rows; ++r) {
      const bool live = place.rows == c.tile_rows() || row(r) < place.rows;
#pragma unroll
      for (int k = 0; k < c.chunks_per_lane(); ++k) {
        const int bytes = whole_rows ? 16 : c.row_bytes() - chunk(k) * 16;
        visit(r, k, row_stride * r * c.teams() + 16L * turn(k) * c.lanes, live ? bytes : 0);
      }
    }
  }

  PLAIT_INLINE void load(const char* my_share, i64 row_stride, const Place& place) {
    for_chunks(place, row_stride, [&](int r, int k, i64 offset, int bytes) {
      bits[r][k] = load_chunk<c.alignment, true>(my_share + offset, bytes);
    });
  }

  PLAIT_INLINE void store(const Rows& to, const Place& place) const {
    for_chunks(place, to.stride, [&](int r, int k, i64 offset, int bytes) {
      store_chunk<c.alignment, true>(to.first + share(to.stride) + offset, bits[r][k], bytes);
    });
  }

  PLAIT_INLINE void load_shared(const char* buffer, const Place& place) {
    for_chunks(place, c.row_bytes(), [&](int r, int k, i64 offset, int bytes) {
      bits[r][k] = bytes > 0
                       ? *reinterpret_cast<const Chunk*>(buffer + share(c.row_bytes()) + offset)
                       : Chunk{};
    });
  }

  PLAIT_INLINE void store_shared(char* buffer, const Place& place) const {
    for_chunks(place, c.row_bytes(), [&](int r, int k, i64 offset, int bytes) {
      if (bytes > 0) *reinterpret_cast<Chunk*>(buffer + share(c.row_bytes()) + offset) = bits[r][k];
    });
  }
};

/// The tile in fp32, which it stays in from token to token.
template <Config c>
class RunningState {
 public:
  PLAIT_INLINE RunningState(const Params& p, const Place& place, const Tile<c>& tile) {
    if (c.tokens > 1) restart(tile);
    if constexpr (!c.tied) {
      Tile<c>::for_chunks(place, 0, [&](int r, int k, i64 /*offset*/, int bytes) {
        const int channel = place.channel + Tile<c>::row(r);
#pragma unroll
        for (int i = 0; i < width; ++i) {
          const char* address = p.A.at(place.head, channel, Tile<c>::chunk(k) * width + i);
          A_[r][k][i] = i * size_of(c.state) < bytes ? widen<c.A>(load_bits<c.A>(address)) : 0;
        }
      });
    }
  }

  PLAIT_INLINE void restart(const Tile<c>& tile) {
    for_each([&](int r, int k) { widen<c.state>(tile.bits[r][k], state_[r][k]); });
  }

  /// Takes one token, and adds this lane's part of s . C to `sums`. Returns the rounded result.
  PLAIT_INLINE Tile<c> advance(const Tile<c>& source, const Operands<c>& operands, int token,
                               int first_row, float (&sums)[c.rows]) {
    Tile<c> rounded;
    for_each([&](int r, int k) {
      // A lone token goes chunk by chunk, so that the tile is never in fp32 all at once.
      if (c.tokens == 1) widen<c.state>(source.bits[r][k], state_[r][k]);
      const auto& row = operands.rows[token][first_row + Tile<c>::row(r)];
#pragma unroll
      for (int i = 0; i < width; ++i) {
        const float B = operands.B[token][i / 4][Tile<c>::chunk(k)].value[i % 4];
        const float C = operands.C[token][i / 4][Tile<c>::chunk(k)].value[i % 4];
        float decay = row.decay;
        if constexpr (!c.tied) decay = mamba::decay_of(A_[r][k][i], row.decay);
        state_[r][k][i] = mamba::advance(state_[r][k][i], decay, row.input, B);
        sums[r] = fmaf(state_[r][k][i], C, sums[r]);
      }
      rounded.bits[r][k] = narrow<c.state>(state_[r][k]);
      if (c.tokens == 1) finish_here(rounded.bits[r][k], sums[r]);
    });
    return rounded;
  }

 private:
  static constexpr int width = chunk_elements<c.state>;

  // Keeps the compiler from putting this chunk's work off until its results are used.
  static PLAIT_INLINE void finish_here(Chunk& chunk, float& sum) {
    u32* word = chunk.word;
    asm volatile("" : "+r"(word[0]), "+r"(word[1]), "+r"(word[2]), "+r"(word[3]), "+f"(sum));
  }

  template <class Visit>
  static PLAIT_INLINE void for_each(Visit visit) {
#pragma unroll
    for (int k = 0; k < c.chunks_per_lane(); ++k) {
#pragma unroll
      for (int r = 0; r < c.rows; ++r) visit(r, k);
    }
  }

  float state_[c.rows][c.chunks_per_lane()][width];
  float A_[c.tied ? 1 : c.rows][c.chunks_per_lane()][width];
};

/// Runs a sequence's tokens over the tile that starts at the block's row `first_row`. Writes the
/// outputs, and calls `store(tile, rows)` for each state to keep.
template <Config c, class Store>
PLAIT_INLINE void walk_tokens(const Params& p, const Block<c>& block, const Operands<c>& operands,
                              const Tokens& tokens, int first_row, const Tile<c>& source,
                              Store store) {
  const Place place = block.place(first_row);
  const auto keep = [&](const Tile<c>& tile, char* base, const i64* strides) {
    if (base != nullptr) store(tile, rows_at<c>(base, strides, place));
  };
  if (c.redirected && tokens.count == 0) keep(source, operands.routes[0].slot, p.state.stride + 1);

  RunningState<c> state(p, place, source);
#pragma unroll 1
  for (int token = 0; token < lesser(tokens.count, c.tokens); ++token) {
    const Route& route = operands.routes[token];
    if (c.tree && route.parent != token - 1) {
      // Replaying the ancestors is cheaper than reading a snapshot back, and does not round.
      state.restart(source);
      for (u32 left = ancestors_of(operands.routes, token); left != 0; left &= left - 1) {
        float unused[c.rows] = {};
        state.advance(source, operands, __ffs(static_cast<int>(left)) - 1, first_row, unused);
      }
    }
    float sums[c.rows] = {};
    const Tile<c> rounded = state.advance(source, operands, token, first_row, sums);
    keep(rounded, route.slot, p.state.stride + 1);
    if (c.snapshots) keep(rounded, route.snapshot, p.snapshots.stride + 2);

    team_sums<c.lanes>(sums, [&](int r, float sum) {
      const int row = Tile<c>::row(r);
      if (place.rows != c.tile_rows() && row >= place.rows) return;
      store_float<c.input>(operands.outputs[token][first_row + row],
                           operands.rows[token][first_row + row].readout(sum));
    });
  }
}

}  // namespace plait::ssu
