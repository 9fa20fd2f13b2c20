// The CPU back end. It follows the kernels' schedule: threads take blocks' shares, and then merge
// the tiles that were split. The vector loop is in cpu_slice_simd.cpp.
#include <algorithm>
#include <utility>

#include "cpu/numbers.h"
#include "ops/attention/paged_attention/cpu_slice.h"
#include "ops/attention/paged_attention/operation.h"
#include "ops/attention/paged_attention/schedule.h"
#include "runtime/threads.h"

namespace plait::attention {
namespace {

void write_output(const Config& c, const Params& p, const Place& place, int channel,
                  const Partial& partial) {
  const auto [sequence, token, head] = place;
  cpu::narrow(c.output, partial.output().values, Channels::count,
              p.out.at(sequence, token, head, channel), size_of(c.output));
  if (channel == 0 && p.lse.data != nullptr) {
    *reinterpret_cast<float*>(p.lse.at(sequence, token, head)) = partial.stats.log_sum_exp();
  }
}

using Rows = CpuSlice::Rows;

class Worker {
 public:
  Worker(const Schedule& plan, const Params& p)
      : c_(plan.config), p_(p), attend_slice_(PLAIT_PICK_ISA(plan, attend_slice)) {
    slice_.dtype = c_.cache;
    slice_.head_dim = slice_.value_dim = c_.head_dim;
    slice_.soft_cap = c_.capped ? p.soft_cap * log2_e : 0;
  }

  void attend(const Piece& piece, int block) {
    start(piece);
    Rows ahead = request(piece, piece.slices.first);
    for (int slice = piece.slices.first; slice < piece.slices.end; ++slice) {
      slice_.stored = std::exchange(ahead, request(piece, slice + 1));
      set_visible(piece, slice * c_.slice);
      attend_slice_(slice_);
    }
    finish(piece.header, block);
  }

 private:
  void start(const Piece& piece) {
    const QueryTile& tile = piece.header.tile;
    const float scale = scales_of(p_, tile.sequence, tile.first_head).logit * log2_e;
    slice_.rows = tile.rows;
    for (int row = 0; row < tile.rows; ++row) {
      const auto [sequence, token, head] = place_of(c_, tile, 0, row);
      float* q = slice_.q[row];
      cpu::widen(c_.query, p_.q.at(sequence, token, head), size_of(c_.query), c_.head_dim, q);
      std::transform(q, q + c_.head_dim, q, [&](float value) { return value * scale; });
      std::fill_n(slice_.outputs[row], c_.head_dim, 0.0F);
      slice_.stats[row] = {empty_shift, 0};
      const int draft = token - tile.first_token;
      masks_[row] = row_mask_of(c_, p_, piece.sequence, draft,
                                read_draft_mask(c_, p_, piece.sequence, draft));
    }
  }

  // Finds a slice's rows and starts fetching them: they lie too far apart for the processor to
  // guess.
  Rows request(const Piece& piece, int slice) const {
    const Cache& cache = p_.cache;
    const QueryTile& tile = piece.header.tile;
    Rows rows{};
    for (int i = 0; slice < piece.slices.end && i < CpuSlice::keys; ++i) {
      const int key = slice * CpuSlice::keys + i;
      if (!piece.mask.any.cover(key, 1)) continue;
      const int page =
          live_page(cache, p_.batch.page_table(tile.sequence, cache.page_size.quotient(key)));
      if (page == no_page) continue;
      rows.k[i] = cache.k.at(page, cache.page_size.remainder(key), tile.first_head);
      rows.v[i] = cache.v.at(page, cache.page_size.remainder(key), tile.first_head);
      for (int offset = 0; offset < c_.row_bytes(); offset += 64) {
        __builtin_prefetch(rows.k[i] + offset, 0, 2);
        __builtin_prefetch(rows.v[i] + offset, 0, 2);
      }
    }
    return rows;
  }

  void set_visible(const Piece& piece, int first_key) {
    const QueryTile& tile = piece.header.tile;
    const bool whole = piece.mask.all.cover(first_key, c_.slice);
    for (int row = 0; row < tile.rows; ++row) {
      slice_.visible[row] = whole ? ~0U : 0;
      for (int i = 0; !whole && i < c_.slice; ++i) {
        if (masks_[row].sees(c_, first_key + i)) slice_.visible[row] |= 1U << i;
      }
    }
  }

  void finish(const PartHeader& header, int block) const {
    const float scale = scales_of(p_, header.tile.sequence, header.tile.first_head).output;
    if (header.parts > 1) p_.headers[header_of(block, header.part)] = header;
    for (int row = 0; row < header.tile.rows; ++row) {
      const Place place = place_of(c_, header.tile, 0, row);
      const PartRow part = part_row(c_, p_, slot_of(block, header.part), 0, row);
      float sink = -infinity();
      if (c_.sinks != DType::none && header.part == 0) {
        cpu::widen(c_.sinks, p_.sinks.at(place.head), 0, 1, &sink);
      }
      const SoftmaxStats total = sum_of({slice_.stats[row], SoftmaxStats::of_sink(sink)});
      const float factor = total.factor_for(slice_.stats[row]) * scale;
      if (header.parts > 1) *part.stats = total;
      for (int channel = 0; channel < c_.head_dim; channel += Channels::count) {
        const Channels channels = Channels::at(&slice_.outputs[row][channel]).times(factor);
        if (header.parts == 1) {
          write_output(c_, p_, place, channel, {total, channels});
        } else {
          std::copy_n(channels.values, Channels::count, part.values + channel);
        }
      }
    }
  }

  const Config& c_;
  const Params& p_;
  void (*attend_slice_)(CpuSlice&);
  std::array<RowMask, CpuSlice::max_rows> masks_{};
  CpuSlice slice_;
};

// Finishes the rows that fall to one header.
void merge(const Config& c, const Params& p, int index) {
  const PartHeader& header = p.headers[index];
  if (header.parts == 0) return;
  for (int row = header.part; row < header.tile.rows; row += header.parts) {
    for (int channel = 0; channel < c.head_dim; channel += Channels::count) {
      Partial sum;
      for (int part = 0; part < header.parts; ++part) {
        const PartRow from = part_row(c, p, slot_of(index / 2 - header.part + part, part), 0, row);
        sum = sum_of({sum, Partial{*from.stats, Channels::at(from.values + channel)}});
      }
      write_output(c, p, place_of(c, header.tile, 0, row), channel, sum);
    }
  }
}

}  // namespace

void Op::run_on_cpu(const Problem& problem, const Schedule& plan) {
  const Config& c = plan.config;
  const Params p = plan.complete(problem);
  CostTotals all;
  for (int i = 0; i < p.batch.packing.sequences; ++i)
    all.add(c, sequence_cost(c, p, sequence_of(c, p, i)));
  const Shares shares = shares_of(c, p, all);
  const i64 share = shares.length;
  const i64 blocks = ceil_div(all.total, share);

  std::fill_n(p.headers, 2 * blocks, PartHeader{});
  parallel_for(blocks, 1, [&](i64 begin, i64 end) {
    const FlushDenormals flush;
    Worker worker(plan, p);
    const auto cost_of = [&](int i) { return sequence_cost(c, p, sequence_of(c, p, i)).total; };
    int sequence = 0;
    i64 before = 0;
    for (int block = static_cast<int>(begin); block < end; ++block) {
      while (before + cost_of(sequence) <= block * share) before += cost_of(sequence++);
      const Start start{sequence_of(c, p, sequence), shares, block * share - before,
                        all.total - block * share};
      for_pieces(c, p, start, block, [&](const Piece& piece) { worker.attend(piece, block); });
    }
  });
  parallel_for(2 * blocks, grain_for_bytes(c.part_bytes()), [&](i64 begin, i64 end) {
    for (i64 index = begin; index < end; ++index) merge(c, p, static_cast<int>(index));
  });
  p.batch.packing.for_unowned(0, 1, [&](i64 token) {
    for (int head = 0; head < p.cache.heads * c.group; ++head) {
      for (int channel = 0; channel < c.head_dim; channel += Channels::count) {
        write_output(c, p, {0, static_cast<int>(token), head}, channel, {});
      }
    }
  });
}

}  // namespace plait::attention
