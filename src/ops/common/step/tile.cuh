// A warp's tile of state in registers, as it is stored.
#pragma once

#include "device/bulk_copy.cuh"
#include "ops/common/step/operands.cuh"

namespace plait::step {

/// Where a tile lies in global memory. `stride` is from one contiguous line to the next.
struct Lines {
  char* first;
  i64 stride;
};

/// `strides` are those of the state's heads, rows and columns.
template <auto c>
PLAIT_INLINE Lines lines_at(char* state, const i64* strides, const Place& place) {
  const i64 stride = c.dense ? c.line_bytes() : strides[c.transposed ? 2 : 1];
  const i64 row_stride = c.transposed ? size_of(c.state) : stride;
  return {state + place.head * strides[0] + place.channel * row_stride, stride};
}

/// A lane holds chunk `chunk(k)` of row `row(r)`. If the state is transposed, a lane's rows are a
/// chunk's worth of neighbours: it moves squares, and transposes them in its registers. With a log,
/// whose tiles have no room for squares, it moves elements.
template <auto c>
struct StateTile {
  static constexpr bool squares = c.transposed && c.log == 0;
  static constexpr bool scattered = c.transposed && !squares;
  static_assert(!squares || (c.rows == c.chunk() && c.stages == 0));
  /// Between a team's lanes. Neighbouring lanes have neighbouring bytes in either order.
  static constexpr int apart = squares ? c.teams() : 1;

  Chunk bits[c.rows][c.chunks_per_lane()];
  float scales[c.scaled ? c.rows : 1];

  static PLAIT_INLINE int team() { return squares ? lane_id() % apart : lane_id() / c.lanes; }
  static PLAIT_INLINE int member() { return lane_id() / apart % c.lanes; }
  static PLAIT_INLINE int row(int r) {
    return squares ? team() * c.rows + r : r * c.teams() + team();
  }
  static PLAIT_INLINE int turn(int k) {
    return c.skewed ? static_cast<int>(static_cast<u32>(k + team()) % c.chunks_per_lane()) : k;
  }
  static PLAIT_INLINE int chunk(int k) { return turn(k) * c.lanes + member(); }

  /// The bytes from the tile's start to this lane's share of it.
  static PLAIT_INLINE i64 share(i64 stride) {
    if (scattered) return stride * member() * c.chunk() + team() * i64{size_of(c.state)};
    return squares ? stride * member() * c.rows + team() * 16L : team() * stride + member() * 16L;
  }

  /// From the lane's share.
  static PLAIT_INLINE i64 offset_of(int r, int k, i64 stride) {
    if (scattered) return stride * k * c.lanes * c.chunk() + i64{r} * c.teams() * size_of(c.state);
    return squares ? stride * (k * c.lanes * c.rows + r)
                   : stride * r * c.teams() + 16L * turn(k) * c.lanes;
  }

  /// Calls `visit(r, k)` for each of this lane's chunks.
  template <class Visit>
  static PLAIT_INLINE void for_each(Visit visit) {
#pragma unroll
    for (int k = 0; k < c.chunks_per_lane(); ++k) {
#pragma unroll
      for (int r = 0; r < c.rows; ++r) visit(r, k);
    }
  }

  /// Calls `visit(r, k, offset, bytes)` for each of this lane's chunks. `offset` counts from its
  /// share. `bytes` is the part of the chunk that lies inside the head, and may be 0 or less.
  template <class Visit>
  static PLAIT_INLINE void for_chunks(const Place& place, i64 stride, Visit visit) {
    constexpr bool whole_rows = c.padded_dstate() == c.dstate;
    constexpr bool cut_squares =
        squares && (c.head_dim % c.chunk() != 0 || c.dstate % c.chunk() != 0);
#pragma unroll
    for (int r = 0; r < c.rows; ++r) {
      const bool live = place.rows == c.tile_rows() || row(squares ? 0 : r) < place.rows;
#pragma unroll
      for (int k = 0; k < c.chunks_per_lane(); ++k) {
        int bytes = whole_rows ? 16 : c.row_bytes() - chunk(k) * 16;
        if constexpr (cut_squares) {
          // As it lies in memory, this chunk is of one column, and has the lane's rows.
          const bool in_head = chunk(k) * c.chunk() + r < c.dstate;
          bytes = in_head ? (place.rows - row(0)) * size_of(c.state) : 0;
        }
        visit(r, k, offset_of(r, k, stride), live ? bytes : 0);
      }
    }
  }

  /// Call `arrange` before using the tile. Loading as evict_last is up to 2% faster, but would pin
  /// states in L2 at every other kernel's expense.
  PLAIT_INLINE void load(const char* my_share, i64 stride, const Place& place) {
    for_chunks(place, stride, [&](int r, int k, i64 offset, int bytes) {
      const char* at = my_share + offset;
      if constexpr (scattered) {
        bits[r][k] = gather_chunk<c.state>(at, stride, bytes);
      } else if constexpr (c.log > 0 && c.alignment == 16) {
        bits[r][k] = load_chunk_of_line(at, bytes);
      } else {
        bits[r][k] = load_chunk<c.alignment, true>(at, bytes);
      }
    });
  }

  /// From the order in memory to the order by rows, or back.
  PLAIT_INLINE void arrange() {
    if constexpr (squares) {
#pragma unroll
      for (int k = 0; k < c.chunks_per_lane(); ++k) {
        transpose<c.state>([&](int r) -> Chunk& { return bits[r][k]; });
      }
    }
  }

  PLAIT_INLINE void store(const Lines& to, const Place& place) const {
    StateTile stored = *this;
    stored.arrange();
    for_chunks(place, to.stride, [&](int r, int k, i64 offset, int bytes) {
      char* at = to.first + share(to.stride) + offset;
      if (scattered) return scatter_chunk<c.state>(at, to.stride, stored.bits[r][k], bytes);
      store_chunk<c.alignment, true>(at, stored.bits[r][k], bytes);
    });
  }

  PLAIT_INLINE void widen(int r, int k, float (&values)[c.chunk()]) const {
    plait::widen<c.state>(bits[r][k], values);
#pragma unroll
    for (int i = 0; c.scaled && i < c.chunk(); ++i) values[i] = __fmul_rn(values[i], scales[r]);
  }

  /// `strides` are those of the scales' heads and rows.
  PLAIT_INLINE void load_scales(const char* from, const i64* strides, const Place& place) {
#pragma unroll
    for (int r = 0; c.scaled && r < c.rows; ++r) {
      scales[r] =
          row(r) < place.rows ? load_float<DType::float32>(from + scale_at(strides, place, r)) : 0;
    }
  }

  PLAIT_INLINE void store_scales(char* to, const i64* strides, const Place& place) const {
#pragma unroll
    for (int r = 0; c.scaled && r < c.rows; ++r) {
      if (member() == 0 && row(r) < place.rows)
        store_float<DType::float32>(to + scale_at(strides, place, r), scales[r]);
    }
  }

  static PLAIT_INLINE i64 scale_at(const i64* strides, const Place& place, int r) {
    return place.head * strides[0] + (place.channel + row(r)) * strides[1];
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

/// Where one of a warp's tiles comes from.
template <auto c>
class TileSource {
 public:
  PLAIT_INLINE TileSource(const Params& p, const Block<c>& block, int turn = 0)
      : place_(block.place((warp_id() * c.tiles + turn) * c.tile_rows())) {
    const Lines in_slot_0 = lines_at<c>(p.state.data, p.state.stride + 1, place_);
    share_ = in_slot_0.first + StateTile<c>::share(in_slot_0.stride);
    stride_ = in_slot_0.stride;
  }

  /// Finishes the arithmetic that does not need the slot.
  PLAIT_INLINE void set_addresses() { share_ = pin_register(share_); }

  PLAIT_INLINE void request(const Params& p, i64 slot, StateTile<c>& tile) const {
    const char* share = share_ + slot * p.state.stride[0];
    if constexpr (c.l2_prefetch) {
      if (lane_id() == 0 && place_.rows > 0) bulk_prefetch(share, place_.rows * c.row_bytes());
      issue_loads_now();  // After the loads, it would fetch the tile a second time.
    }
    tile.load(share, stride_, place_);
    tile.load_scales(p.scales.at(slot), p.scales.stride + 1, place_);
  }

 private:
  Place place_;
  const char* share_;
  i64 stride_;
};

}  // namespace plait::step
