// The consumer warps. A team has a warp for each head of a tile and each run of its rows; the
// teams take turns at the slices, never waiting for each other, and add their results up at the
// end.
#pragma once

#include "ops/attention/paged_attention/output.cuh"
#include "ops/attention/paged_attention/softmax.cuh"

namespace plait::attention {

template <Config c>
class Consumer {
 public:
  static constexpr int threads = warp_size * c.warps;

  PLAIT_INLINE Consumer(const Params& p, Shared<c>& shared, int warp)
      : p_(p), shared_(shared), warp_(warp) {}

  PLAIT_INLINE void attend(const Piece& piece) {
    const QueryTile& tile = piece.header.tile;
    if (!c.single && tile.rows == 0) return;
    // Fewer rows make more teams, so a decode beside a prefill chunk still uses every warp.
    team_size_ = c.least_team();
#pragma unroll
    for (int warps = c.least_team() / c.heads; warps < c.row_warps; warps *= 2) {
      if (!c.ragged || tile.rows > warps * c.rows) team_size_ *= 2;
    }
    const int teams = c.warps >> count_ones(team_size_ - 1);
    const int team = warp_ >> count_ones(team_size_ - 1);
    const int first_row = member() / c.heads * c.rows;

#pragma unroll 1
    for (int i = warp_; i < team_size_ * Rows<c>::of_lane; i += c.warps) stage_rows(piece, i);
    sync_threads<1, threads>();
    OnlineSoftmax<c> softmax(piece, shared_, member());
    if (frees_queries_early) sync_threads<1, threads>();
    const bool split = piece.header.parts > 1;

    constexpr bool wide = c.wideners() > 0;
    PipelineState<(wide ? c.wide_stages() : c.stages)> pipe(taken_ + team);
    taken_ += piece.slices.end - piece.slices.first;
#pragma unroll 1
    for (int slice = piece.slices.first + team; slice < piece.slices.end; slice += teams) {
      (wide ? shared_.widened.full : shared_.stored.full)[pipe.stage].wait(pipe.phase);
      Barrier& empty = (wide ? shared_.widened.empty : shared_.stored.empty)[pipe.stage];
      if (c.warpgroups || c.row_warps <= 2 || first_row < tile.rows) {
        const char* stage = shared_.stages[wide ? c.stages + 2 * pipe.stage : pipe.stage];
        softmax.take(
            p_, piece, slice * c.slice, shared_address(stage),
            [&] {
              if (c.separate_kv()) empty.arrive(teams);
            },
            [&] {
              if (c.separate_kv()) shared_.values.full[pipe.stage].wait(pipe.phase);
            });
      }
      (c.separate_kv() ? shared_.values.empty[pipe.stage] : empty).arrive(teams);
      pipe.advance(teams);
    }
    finish(softmax, split);
  }

 private:
  using Row = typename Shared<c>::Row;
  static constexpr int most_teams = c.warps / (c.ragged ? c.least_team() : c.heads * c.row_warps);

  /// A warp's outputs take the queries' place. Where the merge is already watching for them, the
  /// warps agree that the queries are in registers before their slices, and not after.
  static constexpr bool frees_queries_early = c.polled && !c.shared_queries;

  /// That share a row, when the teams add up.
  static constexpr int row_lanes = greater(warp_size * most_teams / c.exchange_rows(), 8);

  PLAIT_INLINE int member() const { return warp_ & (team_size_ - 1); }

  static PLAIT_INLINE int block() { return static_cast<int>(grid_across()); }

  // Prepares the block's `index`-th eight rows. Those past the tile's last repeat it, and go
  // nowhere.
  PLAIT_INLINE void stage_rows(const Piece& piece, int index) const {
    const PartHeader& header = piece.header;
    const u32 lane = reread_thread_id() % warp_size;
    const u32 in_block = index * 8 + lane / 4;
    const int head = static_cast<int>(in_block / c.rows % c.heads);
    const int row = static_cast<int>(in_block / c.rows / c.heads * c.rows + in_block % c.rows);
    const auto [sequence, token, query_head] =
        place_of(c, header.tile, head, lesser(row, header.tile.rows - 1));
    const int kv_head = header.tile.first_head + head;

    const QueryRows<c> queries(p_.q.at(sequence, token, query_head), p_.aligned);
    const u32 sink = load_bits<c.sinks>(p_.sinks.at(query_head));
    const u32 mask = read_draft_mask(c, p_, piece.sequence, token - header.tile.first_token);
    const Scales scales = scales_of(p_, sequence, kv_head);
    const PartRow part = part_row(c, p_, slot_of(block(), header.part), head, row);
    Row staged{p_.out.at(sequence, token, query_head), p_.lse.at(sequence, token, query_head)};
    if (header.parts > 1) {
      staged = {reinterpret_cast<char*>(part.values), reinterpret_cast<char*>(part.stats)};
    }
    if (row >= header.tile.rows) staged = {};

    staged.logit_scale = queries.stage(scales.logit, shared_address(shared_.queries), index);
    staged.output_scale = scales.output;
    staged.sink = header.part == 0 ? widen<c.sinks>(sink) : -infinity();  // Once for the whole row.
    staged.mask = mask;
    if (lane % 4 == 0) shared_.rows[in_block] = staged;
  }

  PLAIT_INLINE void finish(const OnlineSoftmax<c>& softmax, bool split) {
    softmax.store_stats(shared_.stats[warp_]);
    if (!frees_queries_early) sync_threads<1, threads>();
    if (c.polled && split) shared_.announced.wait(0);
#pragma unroll
    for (int band = 0; band < Rows<c>::bands; ++band) {
#pragma unroll
      for (int first_channel = 0; first_channel < c.head_dim; first_channel += c.columns) {
        softmax.store_outputs(band, first_channel, shared_.warp_outputs[warp_]);
        sync_threads<1, threads>();
        const u32 thread = reread_thread_id();
#pragma unroll 1
        for (u32 row = thread / row_lanes; row < team_size_ * c.exchange_rows();
             row += threads / row_lanes) {
          add_up(row / c.exchange_rows(), 16 * band, row % c.exchange_rows(), first_channel,
                 thread % row_lanes, split);
        }
        sync_threads<1, threads>();
      }
    }
  }

  // Takes one lane's channels of a row from each team's outputs, in a fixed order, and writes them.
  PLAIT_INLINE void add_up(u32 member, int band_row, u32 row, int first_channel, u32 lane,
                           bool split) const {
    const Row to = shared_.rows[member * c.rows + band_row + row];
    const auto warp_of = [&](int team) { return team * team_size_ + member; };
    const auto exists = [&](int team) { return team * team_size_ < c.warps; };
    SoftmaxStats stats[most_teams + 1];
#pragma unroll
    for (int team = 0; team < most_teams; ++team) {
      stats[team] = exists(team) ? shared_.stats[warp_of(team)][band_row + row]
                                 : SoftmaxStats{empty_shift, 0};
    }
    stats[most_teams] =
        c.sinks == DType::none ? SoftmaxStats{empty_shift, 0} : SoftmaxStats::of_sink(to.sink);
    const SoftmaxStats total = sum_of(stats);
    const float scale = (split ? 1 : total.reciprocal()) * to.output_scale;

    constexpr int step = row_lanes * Channels::count;
    const int column = static_cast<int>(lane) * Channels::count;
    const auto for_channels = [&](auto visit) {
#pragma unroll
      for (int i = 0; i * step < c.columns; ++i) {
        const int width = lesser(c.columns, c.head_dim - first_channel);
        if ((i + 1) * step <= width || i * step + column < width) visit(i, i * step + column);
      }
    };
    Channels sums[ceil_div(c.columns, step)] = {};
#pragma unroll
    for (int team = 0; team < most_teams; ++team) {
      if (!exists(team)) break;
      const float factor = total.factor_for(stats[team]) * scale;
      for_channels([&](int i, int at) {
        sums[i].add(Channels::at(&shared_.warp_outputs[warp_of(team)][row][at]), factor);
      });
    }

    if (to.values == nullptr) return;
    const auto store = [&]<DType dtype>(bool aligned) {
      for_channels([&](int i, i64 at) {
        store_channels<dtype>(to.values + (first_channel + at) * size_of(dtype), sums[i], aligned);
      });
    };
    const bool first = first_channel == 0 && lane == 0 && to.stats != nullptr;
    if (split) {
      store.template operator()<DType::float32>(true);
      if (first) store_pair<DType::float32, true>(to.stats, {total.shift, total.sum});
    } else {
      p_.aligned ? store.template operator()<c.output>(true)
                 : store.template operator()<c.output>(false);
      if (first) store_float<DType::float32>(to.stats, total.log_sum_exp());
    }
  }

  const Params& p_;
  Shared<c>& shared_;
  int warp_;
  u32 taken_ = 0;
  int team_size_ = 0;
};

}  // namespace plait::attention
