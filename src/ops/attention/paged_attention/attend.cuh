// The warps that attend. A team has a warp for each head of a tile and each run of its rows; the
// teams take turns at the slices, never waiting for each other, and add their results up at the
// end.
#pragma once

#include "ops/attention/paged_attention/output.cuh"
#include "ops/attention/paged_attention/softmax.cuh"

namespace plait::attention {

template <Config c>
class Attender {
 public:
  static constexpr int threads = warp_size * c.warps;

  PLAIT_INLINE Attender(const Params& p, Shared<c>& shared) : p_(p), shared_(shared) {}

  PLAIT_INLINE void attend(const Piece& piece) {
    const Tile& tile = piece.label.tile;
    // Fewer rows make more teams, so a decode beside a prefill chunk still uses every warp.
    int team_size = c.heads;
#pragma unroll
    for (int warps = 1; warps < c.row_warps; warps *= 2) {
      if (tile.rows > warps * c.rows) team_size *= 2;
    }
    const int teams = c.warps >> count_ones(team_size - 1);
    const int team = warp_id() >> count_ones(team_size - 1);
    const int member = warp_id() & (team_size - 1);
    const int first_row = member / c.heads * c.rows;

    const typename Shared<c>::Row row = read_row(piece.label);
    RunningSoftmax<c> softmax(p_, piece, member % c.heads, first_row, shared_.desks[warp_id()]);
    if (thread_id() < c.block_rows()) shared_.rows[thread_id()] = row;

    Turn<c> turn(taken_ + team);
    taken_ += piece.slices.end - piece.slices.first;
#pragma unroll 1
    for (int slice = piece.slices.first + team; slice < piece.slices.end; slice += teams) {
      shared_.filled[turn.stage].wait(turn.round);
      if (c.row_warps <= 2 || first_row < tile.rows) {
        softmax.take(p_, piece, slice * c.slice, shared_address(shared_.stages[turn.stage]));
      }
      shared_.emptied[turn.stage].arrive(teams);
      turn.advance(teams);
    }
    finish(piece.label, softmax, team_size);
  }

 private:
  using Desk = float (*)[c.columns + 8];

  PLAIT_INLINE Desk desk(int warp) const { return reinterpret_cast<Desk>(shared_.desks[warp]); }

  // Each thread reads for one of the block's rows. Only a tile's first part has the sinks.
  PLAIT_INLINE typename Shared<c>::Row read_row(const Label& label) const {
    static_assert(c.block_rows() <= threads);
    const int head = thread_id() / c.tile_rows() % c.heads;
    const Place place = place_of(c, label.tile, head, thread_id() % c.tile_rows());
    const bool sunk = c.sinks != DType::none && label.part == 0;
    return {sunk ? load_float<c.sinks>(p_.sinks.at(place.head)) : -infinity(),
            output_scale(p_, place.sequence, label.tile.first_head + head)};
  }

  PLAIT_INLINE void finish(const Label& label, const RunningSoftmax<c>& softmax, int team_size) {
    const int slot = slot_of(static_cast<int>(grid_across()), label.part);
    if (label.parts > 1 && thread_id() == 0) p_.labels[slot] = label;
    softmax.publish_weights(shared_.weights[warp_id()]);
    __syncwarp();  // The desk's queries have been read.
#pragma unroll
    for (int band = 0; band < Rows<c>::bands; ++band) {
#pragma unroll
      for (int first_channel = 0; first_channel < c.head_dim; first_channel += c.columns) {
        softmax.publish_outputs(band, first_channel, desk(warp_id()));
        sync_threads<1, threads>();
        add_up(label, slot, team_size, 16 * band, first_channel);
        sync_threads<1, threads>();
      }
    }
  }

  // A thread takes eight channels of one row from each team's desks, in a fixed order.
  PLAIT_INLINE void add_up(const Label& label, int slot, int team_size, int band_row,
                           int first_channel) const {
    constexpr u32 across = c.columns / Partial::channels;
#pragma unroll 1
    for (u32 item = thread_id(); item < team_size * c.exchange_rows() * across; item += threads) {
      const int column = static_cast<int>(item % across) * Partial::channels;
      const int desk_row = static_cast<int>(item / across % c.exchange_rows());
      const int member = static_cast<int>(item / across / c.exchange_rows());
      const int head = member % c.heads;
      const int row = member / c.heads * c.rows + band_row + desk_row;
      const int channel = first_channel + column;
      if (row >= label.tile.rows || channel >= c.head_dim) continue;

      const auto [sink, scale] = shared_.rows[head * c.tile_rows() + row];
      Partial sum = Partial::of_sink(sink);
#pragma unroll
      for (int team = 0; team < c.warps / c.heads; ++team) {
        const int warp = team * team_size + member;
        if (team * team_size >= c.warps) break;
        sum.add(load_partial(&shared_.weights[warp][band_row + desk_row],
                             &desk(warp)[desk_row][column]));
      }
      sum.multiply(scale);
      if (label.parts > 1) {
        store_partial(part_row(c, p_, slot, head, row), channel, sum);
      } else {
        write_output<c>(p_, place_of(c, label.tile, head, row), channel, sum);
      }
    }
  }

  const Params& p_;
  Shared<c>& shared_;
  u32 taken_ = 0;
};

}  // namespace plait::attention
