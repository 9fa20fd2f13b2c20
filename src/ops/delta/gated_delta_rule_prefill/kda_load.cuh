// How a preparer finds its chunks, and loads them into the ring (kda.cuh).
#pragma once

#include "ops/delta/gated_delta_rule_prefill/kda_ring.cuh"

namespace plait::delta_prefill {

/// A place among the chunks that `walk` makes of a segment.
template <auto c>
class KdaCursor {
 public:
  PLAIT_INLINE KdaCursor(const Params& p, const Segment& segment)
      : position_(segment.begin), stop_(next_stop(p, segment, segment.begin)) {}

  PLAIT_INLINE void advance(const Params& p, const Segment& segment, int chunks) {
    position_ += chunks * kda_chunk;
    while (position_ >= stop_ && stop_ < segment.end) {
      position_ = stop_ + (position_ - stop_) / kda_chunk * kda_chunk;
      stop_ = next_stop(p, segment, stop_);
    }
  }

  PLAIT_INLINE int position() const { return position_; }
  /// Past the segment's end, none or less.
  PLAIT_INLINE int length() const { return lesser(stop_ - position_, kda_chunk); }

 private:
  static PLAIT_INLINE int next_stop(const Params& p, const Segment& segment, int position) {
    return prefill::next_stop<!c.summary>(p, segment.sequence, position, segment.end);
  }

  int position_, stop_;
};

/// Each call is by a whole warp. What a chunk or a head does not have is zero.
template <auto c>
class KdaLoader {
 public:
  PLAIT_INLINE KdaLoader(const Params& p, KdaRing<c>& ring) : p_(p), ring_(ring) {}

  /// Starts loading a chunk, once its stage is free.
  PLAIT_INLINE void request(KdaTurn<c> turn, u32 token, int length) const {
    Operands& to = ring_.operands[turn.stage];
    if constexpr (!c.dense_decays) prefetch_gates(token, length);
    ring_.wait_until_free(turn);
    if constexpr (c.bulk) {
      Barrier& loaded = ring_.controls[turn.stage].loaded;
      // A short chunk never goes by tensor map, whose box would take in a neighbour's rows.
      if (length == kda_chunk) {
        token = uniform(token);
        loaded.arrive();
        if (elect_one()) load_in_bulk(to, loaded, static_cast<int>(token));
      } else {
        copy(to, token, length);
        loaded.arrive_after_copies();
        if (lane_id() == 0) loaded.arrive();
      }
    } else {
      copy(to, token, length);
      commit_copies();
    }
  }

  /// Without TMA, it must be the warp that made the request.
  PLAIT_INLINE void wait(KdaTurn<c> turn) const {
    if constexpr (c.bulk) {
      ring_.controls[turn.stage].loaded.wait(turn.phase);
    } else {
      wait_for_own_copies();
      __syncwarp();
    }
  }

 private:
  using Operands = KdaOperands<c>;

  PLAIT_INLINE int group() const { return head_ / c.heads_per_group; }

  // Of v. A stage has those of the whole cluster.
  static PLAIT_INLINE int first_channel() {
    return prefill::Unit<c>(0).channel - cluster_rank<c>() * c.units * tile_size;
  }

  PLAIT_INLINE void load_in_bulk(Operands& to, Barrier& loaded, int token) const {
    loaded.arrive_expect_tx(sizeof(to) - (c.dense_decays ? 0 : sizeof(to.to_end)));
    const auto box = [&](const void* place, const TensorMap& map, int head, int channel) {
      tma_load(shared_address(place), map, token, head, channel, loaded);
    };
#pragma unroll
    for (int i = 0; i < c.panels(); ++i) {
      if constexpr (c.dense_decays) box(&to.to_end[i], p_.z_map, head_, i * tile_size);
      box(&to.from_start[i], p_.B_map, group(), i * tile_size);
      if constexpr (!c.summary)
        box(to.from_start[i].bytes[kda_chunk], p_.C_map, group(), i * tile_size);
    }
#pragma unroll
    for (int i = 0; i < c.units * c.cluster_blocks(); ++i)
      box(&to.v[i], p_.x_map, head_, first_channel() + i * tile_size);
  }

  PLAIT_INLINE void copy(Operands& to, u32 token, int length) const {
    constexpr bool whole_keys = c.dstate % tile_size == 0;
    constexpr bool whole_values = c.head_dim == c.covered_units() * tile_size;
    if constexpr (c.dense_decays) {
      const View<4>& gates = p_.gates.decay;
      copy_rows<16, whole_keys>(to.to_end, 0,
                                {gates.at(0, token, head_), gates.stride[1], length, c.dstate});
    }
#pragma unroll
    for (int kind = 0; kind < Operands::kinds; ++kind) {
      const View<3>& view = kind == 0 ? p_.B : p_.C;
      copy_rows<c.alignment, whole_keys>(
          to.from_start, kda_chunk * kind,
          {view.at(token, group()), view.stride[0], length, c.dstate});
    }
    copy_rows<c.alignment, whole_values>(to.v, 0,
                                         {p_.x.at(token, head_) + 2L * first_channel(),
                                          p_.x.stride[0], length, c.head_dim - first_channel()});
  }

  // `whole` says that the columns fill every strip.
  template <int alignment, bool whole, class Strip, int strips>
  static PLAIT_INLINE void copy_rows(Strip (&to)[strips], int first_row,
                                     const GlobalPanel& global) {
    const int row = lane_id() / 8;
    const int chunk = lane_id() % 8;
    const char* from = global.first + row * global.row_stride + 16L * chunk;
#pragma unroll(alignment == 16 && !c.bulk ? 4 : 1)
    for (int i = 0; i < 4; ++i, from += 4 * global.row_stride) {
      const u32 address = to[0].panel().at(row + i % 2 * 4, chunk) + (first_row + i / 2 * 8) * 128;
#pragma unroll
      for (int strip = 0; strip < strips; ++strip) {
        const bool exists =
            row + 4 * i < global.rows && (whole || 8 * chunk + strip * tile_size < global.columns);
        const char* own = from + 128L * strip;
        copy_chunk<alignment>(address + strip * sizeof(Strip), own, exists ? 16 : 0, own);
      }
    }
  }

  // To L2, for gates that the preparer reads itself. A lane takes every other line of a token.
  PLAIT_INLINE void prefetch_gates(u32 token, int length) const {
    constexpr int bytes = c.dstate * size_of(c.gates.decay);
    if (p_.gates.decay.stride[3] != size_of(c.gates.decay) || lane_id() / 2 >= length) return;
    const char* row = p_.gates.decay.at(0, token + lane_id() / 2, head_);
#pragma unroll
    for (int offset = 0; offset < bytes; offset += 256)
      prefetch_line(row + lesser(offset + lane_id() % 2 * 128, bytes - 1));
  }

  const Params& p_;
  KdaRing<c>& ring_;
  int head_ = prefill::Unit<c>(0).head;
};

}  // namespace plait::delta_prefill
