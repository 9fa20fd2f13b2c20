// The warps that attend. A team has a warp for each head of a tile and each run of its rows; the
// teams take turns at the slices, never waiting for each other, and add their results up at the end.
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
    if (!c.single && tile.rows == 0) return;
    // Fewer rows make more teams, so a decode beside a prefill chunk still uses every warp.
    team_size_ = c.heads;
#pragma unroll
    for (int warps = 1; warps < c.row_warps; warps *= 2) {
      if (!c.ragged || tile.rows > warps * c.rows) team_size_ *= 2;
    }
    const int teams = c.warps >> count_ones(team_size_ - 1);
    const int team = warp_id() >> count_ones(team_size_ - 1);
    const int first_row = member() / c.heads * c.rows;

    const Row row = read_row(piece.label);
    RunningSoftmax<c> softmax(p_, piece, member() % c.heads, first_row, shared_.desks[warp_id()]);
    if (thread_id() < c.block_rows()) shared_.rows[thread_id()] = row;
    if (piece.label.parts > 1 && thread_id() == 0) p_.labels[slot(piece.label)] = piece.label;
    const bool split = piece.label.parts > 1;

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
    finish(softmax, split);
  }

 private:
  using Row = typename Shared<c>::Row;
  using Desk = float (*)[c.desk_width()];
  static constexpr int most_teams = c.warps / c.heads / (c.ragged ? 1 : c.row_warps);

  PLAIT_INLINE int member() const { return warp_id() & (team_size_ - 1); }
  PLAIT_INLINE Desk desk(int warp) const { return reinterpret_cast<Desk>(shared_.desks[warp]); }

  static PLAIT_INLINE int slot(const Label& label) {
    return slot_of(static_cast<int>(grid_across()), label.part);
  }

  // The block's rows lie in the order of a team's warps. Each thread sees to one. Only a tile's first
  // part has the sinks.
  PLAIT_INLINE Row read_row(const Label& label) const {
    static_assert(c.block_rows() <= threads);
    const u32 thread = thread_id_here();
    const int head = static_cast<int>(thread / c.rows % c.heads);
    const int row = static_cast<int>(thread / c.rows / c.heads * c.rows + thread % c.rows);
    if (row >= label.tile.rows) return {nullptr, nullptr, -infinity(), 1, 1};
    const auto [sequence, token, query_head] = place_of(c, label.tile, head, row);
    const bool sunk = c.sinks != DType::none && label.part == 0;
    Row read{p_.out.at(sequence, token, query_head), p_.lse.at(sequence, token, query_head),
             sunk ? load_float<c.sinks>(p_.sinks.at(query_head)) : -infinity(),
             p_.v_scale(sequence, label.tile.first_head + head),
             p_.out_scale(sequence, label.tile.first_head + head)};
    if (label.parts > 1) {
      const PartRow part = part_row(c, p_, slot(label), head, row);
      read.values = reinterpret_cast<char*>(part.values);
      read.weight = reinterpret_cast<char*>(part.weight);
    }
    return read;
  }

  // The teams agree on each row's level first, so that their outputs then only need adding.
  PLAIT_INLINE void finish(const RunningSoftmax<c>& softmax, bool split) {
    softmax.publish_weights(shared_.weights[warp_id()]);
    sync_threads<1, threads>();
    float factors[Rows<c>::of_lane];
#pragma unroll
    for (int r = 0; r < Rows<c>::of_lane; ++r) factors[r] = settle(8 * r + static_cast<int>(thread_id_here() % warp_size / 4), split);
#pragma unroll
    for (int band = 0; band < Rows<c>::bands; ++band) {
#pragma unroll
      for (int first_channel = 0; first_channel < c.head_dim; first_channel += c.columns) {
        softmax.publish_outputs(band, first_channel, factors, desk(warp_id()));
        sync_threads<1, threads>();
        add_up(16 * band, first_channel, split);
        sync_threads<1, threads>();
      }
    }
  }

  // Writes the weight of one of the warp's rows, and returns what its outputs are to be multiplied by.
  PLAIT_INLINE float settle(int row, bool split) const {
    const Row& to = shared_.rows[member() * c.rows + row];
    Weight weights[most_teams + 1];
#pragma unroll
    for (int team = 0; team < most_teams; ++team) {
      const int warp = team * team_size_ + member();
      weights[team] = team * team_size_ < c.warps ? shared_.weights[warp][row] : Weight{no_level, 0};
    }
    weights[most_teams] = Weight::of_sink(to.sink);
    const Weight total = sum_of(weights);
    if (warp_id() < team_size_ && lane_id() % 4 == 0 && to.weight != nullptr) {
      if (split) {
        *reinterpret_cast<Weight*>(to.weight) = total;
      } else {
        *reinterpret_cast<float*>(to.weight) = total.log_sum_exp();
      }
    }
    return total.factor_for(shared_.weights[warp_id()][row]) * (split ? 1 : total.reciprocal()) *
           quotient(to.v_scale, to.out_scale);
  }

  // A thread takes four channels of a row from each team's desks, in a fixed order.
  PLAIT_INLINE void add_up(int band_row, int first_channel, bool split) const {
    constexpr u32 across = c.columns / Channels::count;
    const u32 items = team_size_ * c.exchange_rows() * across;
    const u32 thread = thread_id_here();
#pragma unroll 2
    for (u32 first = 0; first < items; first += threads) {
      const u32 item = first + thread;
      if (c.exchange_rows() * across * c.heads % threads != 0 && item >= items) break;
      const u32 column = item % across * Channels::count;
      const u32 row = item / across % c.exchange_rows();
      const int warp = static_cast<int>(item / across / c.exchange_rows());
      char* to = shared_.rows[warp * c.rows + band_row + row].values;
      Channels sum = Channels::at(&desk(warp)[row][column]);
#pragma unroll
      for (int team = 1; team < most_teams; ++team) {
        if (team * team_size_ < c.warps) sum.add(Channels::at(&desk(team * team_size_ + warp)[row][column]), 1);
      }
      const i64 channel = first_channel + column;
      if (to == nullptr || (c.head_dim % c.columns != 0 && channel >= c.head_dim)) continue;
      if (split) {
        store_channels<DType::float32>(to + channel * 4, sum, true);
      } else {
        store_channels<c.output>(to + channel * size_of(c.output), sum, p_.aligned);
      }
    }
  }

  const Params& p_;
  Shared<c>& shared_;
  u32 taken_ = 0;
  int team_size_ = 0;
};

}  // namespace plait::attention
