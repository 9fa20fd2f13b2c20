// The recurrence on a tile of 16 rows (logged.cuh). A product has four probes as its columns, each
// in two parts. Lane l then has rows l / 4 and l / 4 + 8, for token l % 4 of every four.
#pragma once

#include "device/parts.cuh"
#include "ops/pool/layer_step/block.cuh"

namespace plait::pool::step {

template <auto c>
class Tile {
 public:
  /// Every probe meets the state and the log.
  PLAIT_INLINE void multiply(const Shared<c>& s, int tile) {
    row_ = tile * tile_rows + lane_id() / 4;
    head_ = Block<c>::head_of(tile * tile_rows);
    multiply_state(s);

    const int entry = lane_id() % 8 + lane_id() / 16 * 8;
    const int first = tile * tile_rows + lane_id() / 8 % 2 * 8;
    u32 values[c.value_parts()][4];
#pragma unroll
    for (int part = 0; part < c.value_parts(); ++part)
      ldmatrix<true>(values[part], shared_address(&s.values[part][entry][first]));
#pragma unroll
    for (int i = 0; i < products; ++i) {
      const auto weights =
          Elements<bf16, 4>::read(s.probing.log_weights[head_][column(i)][quad_lane()]);
      float logged[2][2] = {};
#pragma unroll
      for (const auto& part : values)
        multiply_add<bf16>(logged[0], logged[1], part, weights.word[0], weights.word[1]);
      const float weight = s.probing.state_weights[head_][(4 * i + quad_lane()) % c.probes()];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if constexpr (c.scaled()) sums_[i][r] *= s.row_scales[row_ + 8 * r];
        sums_[i][r] = fmaf(sums_[i][r], weight, logged[r][0] + logged[r][1]);
      }
    }
  }

  /// Adds this step's own tokens.
  PLAIT_INLINE void solve(const Block<c>& b) {
    u32 paths[quads];
#pragma unroll
    for (int quad = 0; quad < quads; ++quad) paths[quad] = b.drafts.path(c.tree, token(quad));
    if constexpr (c.delta_rule) {
      solve_delta_rule(b.shared, paths);
    } else {
      solve_mamba(b.shared, paths);
    }
  }

  /// Puts y in place of x, and appends the values to the log. `entries` has this lane's.
  template <int count>
  PLAIT_INLINE void write(const Block<c>& b, char* const (&entries)[count]) const {
    // Lanes of neighbouring rows trade, so that each stores a word.
    const bool odd = (row_ & 1) != 0;
    const u32 kept = (b.exists(row_) ? 0xffffU : 0) | (b.exists(row_ + 8) ? 0xffff0000U : 0);
#pragma unroll
    for (int quad = 0; quad < quads; ++quad) {
      const bool live = b.has_token(4 * quad + quad_lane());
#pragma unroll
      for (int part = 0; part < c.value_parts(); ++part) {
        const u32 own = values_[quad].part[part] & kept;
        const u32 pair =
            __byte_perm(own, __shfl_xor_sync(whole_warp, own, 4), odd ? 0x3276 : 0x5410);
        if (live)
          store_bits<DType::int32>(
              entries[quad] + b.layout().value_at(part) + 2L * (row_ + (odd ? 7 : 0)), pair);
      }
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (live) b.shared.x[token(quad)][row_ + 8 * r] = sums_[quad][r];
      }
    }
  }

 private:
  static constexpr int products = ceil_div(c.probes(), 4);
  static constexpr int quads = c.token_quads();
  using Value = Parts<bf16, c.value_parts()>;

  static PLAIT_INLINE int quad_lane() { return lane_id() % 4; }
  static PLAIT_INLINE int token(int quad) { return c.tokens == 1 ? 0 : 4 * quad + quad_lane(); }
  /// The part of a probe that this lane gives to a product. If there are few, they repeat.
  static PLAIT_INLINE int column(int product) {
    return (8 * product + lane_id() / 4) % (2 * c.probes());
  }

  // Rows are multiplied 64 bytes at a time, of which each lane of a quad has a chunk.
  PLAIT_INLINE void multiply_state(const Shared<c>& s) {
    using Probe = Elements<bf16, c.probe_piece() / 2>;
    float sums[products][2][2] = {};
    int high[products][2][2] = {};
    int low[products][2][2] = {};
#pragma unroll
    for (int step = 0; step < c.row_bytes() / 64; ++step) {
      const auto chunk = [&](int r) {
        return Floats<4>::read(&s.state[row_ + 8 * r][64 * step + 16 * quad_lane()]);
      };
      const Floats<4> rows[2] = {chunk(0), chunk(1)};
      u32 a[2][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32* word = rows[i % 2].word;
        const int half = i / 2;
        if constexpr (c.state == DType::float32) {
          const auto parts = Parts<bf16, 2>::of(rows[i % 2][2 * half], rows[i % 2][2 * half + 1]);
          a[0][i] = parts.part[0];
          a[1][i] = parts.part[1];
        } else if constexpr (c.state == DType::int16) {
          a[0][i] = __byte_perm(word[2L * half], word[2 * half + 1], 0x7531);
          a[1][i] = __byte_perm(word[2L * half], word[2 * half + 1], 0x6420);
        } else {
          a[0][i] = word[half];
          a[1][i] = word[2 + half];
        }
      }
#pragma unroll
      for (int i = 0; i < products; ++i) {
        const Probe probe = Probe::read(
            &s.probing.parts[c.planes ? head_ : 0][step][column(i)][c.probe_piece() * quad_lane()]);
        const u32* first = probe.word;
        const u32* second = probe.word + Probe::words - 2;
        if constexpr (c.state == DType::int16) {
          multiply_add_bytes<true>(high[i][0], high[i][1], a[0], first[0], first[1]);
          multiply_add_bytes<false>(low[i][0], low[i][1], a[1], first[0], first[1]);
        } else if constexpr (c.scaled()) {
          multiply_add_bytes<true>(low[i][0], low[i][1], a[0], first[0], first[1]);
          multiply_add_bytes<true>(low[i][0], low[i][1], a[1], second[0], second[1]);
        } else {
          multiply_add<c.product_dtype()>(sums[i][0], sums[i][1], a[0], first[0], first[1]);
          multiply_add<c.product_dtype()>(sums[i][0], sums[i][1], a[1], second[0], second[1]);
        }
      }
    }
    const auto joined = [](const int(&pair)[2]) {
      return static_cast<float>(256 * pair[0] + pair[1]);
    };
#pragma unroll
    for (int i = 0; i < 2 * products; ++i) {
      float& sum = sums_[i / 2][i % 2];
      sum = c.scaled() ? joined(low[i / 2][i % 2]) : sums[i / 2][i % 2][0] + sums[i / 2][i % 2][1];
      if (c.state == DType::int16) sum = fmaf(joined(high[i / 2][i % 2]), 256, sum);
    }
  }

  // If token `from` is on `path`. A select, so that a rejected draft's NaN goes nowhere else.
  static PLAIT_INLINE void add_fresh(float (&sums)[2], u32 path, int from, float weight,
                                     const float (&fresh)[2]) {
    if (c.tokens > 1 && (path >> from & 1) == 0) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) sums[r] = fmaf(fresh[r], weight, sums[r]);
  }

  PLAIT_INLINE float fresh_weight(const Shared<c>& s, int probe, int from) const {
    constexpr int count = lesser(c.tokens, 4);
    return Floats<count>::read(&s.probing.fresh_weights[head_][probe][from / 4 * 4])[from % 4];
  }

  PLAIT_INLINE void solve_mamba(const Shared<c>& s, const u32 (&paths)[quads]) {
#pragma unroll
    for (int from = 0; from < c.tokens; ++from) {
      const float x[2] = {s.x[from][row_], s.x[from][row_ + 8]};
#pragma unroll
      for (int quad = from / 4; quad < quads; ++quad)
        add_fresh(sums_[quad], paths[quad], from, fresh_weight(s, token(quad), from), x);
    }
#pragma unroll
    for (int quad = 0; quad < quads; ++quad) {
      const float x[2] = {s.x[token(quad)][row_], s.x[token(quad)][row_ + 8]};
      values_[quad] = Value::of(x[0], x[1]);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if constexpr (c.D != DType::none)
          sums_[quad][r] = fmaf(s.D[row_ + 8 * r], x[r], sums_[quad][r]);
      }
    }
  }

  // Each token's value needs those before it. Its lane works it out, and passes it to the others.
  PLAIT_INLINE void solve_delta_rule(const Shared<c>& s, const u32 (&paths)[quads]) {
    float recalled[quads][2];
#pragma unroll
    for (int i = 0; i < 2 * quads; ++i) {
      recalled[i / 2][i % 2] = c.tokens == 1 ? __shfl_xor_sync(whole_warp, sums_[0][i % 2], 1)
                                             : sums_[(quads + i / 2) % products][i % 2];
    }
#pragma unroll
    for (int quad = 0; quad < quads; ++quad) {
      const float unit = s.probing.units[c.tokens + token(quad)];
      const float rate = s.gates[head_].rate[token(quad)] * unit;
      const float x[2] = {s.x[token(quad)][row_], s.x[token(quad)][row_ + 8]};
#pragma unroll
      for (int from = 4 * quad; from < lesser(4 * quad + 4, c.tokens); ++from) {
        const Value value = Value::of(rate * fmaf(-unit, recalled[quad][0], x[0]),
                                      rate * fmaf(-unit, recalled[quad][1], x[1]));
        if (from % 4 == 0 || from % 4 == quad_lane()) values_[quad] = value;
        float fresh[2] = {};
#pragma unroll
        for (int part = 0; part < c.value_parts(); ++part) {
          const u32 word = c.tokens == 1 ? value.part[part]
                                         : __shfl_sync(whole_warp, value.part[part], from % 4, 4);
#pragma unroll
          for (int r = 0; r < 2; ++r)
            fresh[r] = part == 0 ? widen<bf16>(word, r) : fresh[r] + widen<bf16>(word, r);
        }
#pragma unroll
        for (int later = quad; later < quads; ++later) {
          const int t = token(later);
          add_fresh(sums_[later], paths[later], from, fresh_weight(s, t, from), fresh);
          add_fresh(recalled[later], paths[later], from, fresh_weight(s, c.tokens + t, from),
                    fresh);
        }
      }
#pragma unroll
      for (float& y : sums_[quad]) y *= s.probing.units[token(quad)];
    }
  }

  int row_;
  u32 head_;
  float sums_[products][2];  ///< The queries' come first, and become y.
  Value values_[quads];
};

/// A warp takes a few tiles at a time, so that their latencies overlap.
template <auto c>
PLAIT_INLINE void run_rows(const Block<c>& b) {
  constexpr int together =
      lesser(ceil_div(c.block_tiles(), c.warps), c.tokens == 1 ? 4 : (c.tokens == 4 ? 2 : 1));
  char* entries[c.token_quads()];
#pragma unroll
  for (int quad = 0; quad < c.token_quads(); ++quad) {
    const int token = 4 * quad + lane_id() % 4;
    entries[quad] = b.appended(b.has_token(token) ? token : 0, 2 * b.logged_row(0));
  }
#pragma unroll 1
  for (int first = together * uniform_warp_id(); first < c.block_tiles();
       first += together * c.warps) {
    const auto exists = [&](int i) {
      return c.block_tiles() % together == 0 || first + i < c.block_tiles();
    };
    Tile<c> tiles[together];
#pragma unroll
    for (int i = 0; i < together; ++i) tiles[i].multiply(b.shared, exists(i) ? first + i : first);
#pragma unroll
    for (Tile<c>& tile : tiles) tile.solve(b);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < together; ++i) {
      if (exists(i)) tiles[i].write(b, entries);
    }
  }
}

}  // namespace plait::pool::step
