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
    *reinterpret_cast<float*>(p.lse.at(sequence, token, head)) = partial.weight.log_sum_exp();
  }
}

using Rows = CpuSlice::Rows;

class Worker {
 public:
  Worker(const Schedule& plan, const Params& p)
      : c_(plan.config), p_(p), attend_slice_(PLAIT_PICK_ISA(plan, attend_slice)) {
    slice_.dtype = c_.cache;
    slice_.head_dim = c_.head_dim;
    slice_.soft_cap = c_.capped ? p.soft_cap * log2_e : 0;
  }

  void attend(const Piece& piece, int block) {
    start(piece);
    Rows ahead = request(piece, piece.slices.first);
    for (int slice = piece.slices.first; slice < piece.slices.end; ++slice) {
      slice_.stored = std::exchange(ahead, request(piece, slice + 1));
      mask(piece, slice * c_.slice);
      attend_slice_(slice_);
    }
    finish(piece.label, block);
  }

 private:
  void start(const Piece& piece) {
    const Tile& tile = piece.label.tile;
    const float scale = scales_of(p_, tile.sequence, tile.first_head).logit * log2_e;
    slice_.rows = tile.rows;
    for (int row = 0; row < tile.rows; ++row) {
      const auto [sequence, token, head] = place_of(c_, tile, 0, row);
      float* q = slice_.q[row];
      cpu::widen(c_.query, p_.q.at(sequence, token, head), size_of(c_.query), c_.head_dim, q);
      std::transform(q, q + c_.head_dim, q, [&](float value) { return value * scale; });
      std::fill_n(slice_.outputs[row], c_.head_dim, 0.0F);
      slice_.weights[row] = {no_level, 0};
      const int draft = token - tile.first_token;
      sights_[row] =
          sight_of(c_, p_, piece.sequence, draft, read_mask(c_, p_, piece.sequence, draft));
    }
  }

  // Finds a slice's rows and starts fetching them: they lie too far apart for the processor to
  // guess.
  Rows request(const Piece& piece, int slice) const {
    const Cache& cache = p_.cache;
    const Tile& tile = piece.label.tile;
    Rows rows{};
    for (int i = 0; slice < piece.slices.end && i < CpuSlice::keys; ++i) {
      const int key = slice * CpuSlice::keys + i;
      if (!piece.sight.any.cover(key, 1)) continue;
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

  void mask(const Piece& piece, int first_key) {
    const Tile& tile = piece.label.tile;
    const bool whole = piece.sight.all.cover(first_key, c_.slice);
    for (int row = 0; row < tile.rows; ++row) {
      slice_.visible[row] = whole ? ~0U : 0;
      for (int i = 0; !whole && i < c_.slice; ++i) {
        if (sights_[row].sees(c_, first_key + i)) slice_.visible[row] |= 1U << i;
      }
    }
  }

  void finish(const Label& label, int block) const {
    const float scale = scales_of(p_, label.tile.sequence, label.tile.first_head).output;
    if (label.parts > 1) p_.labels[label_of(block, label.part)] = label;
    for (int row = 0; row < label.tile.rows; ++row) {
      const Place place = place_of(c_, label.tile, 0, row);
      const PartRow part = part_row(c_, p_, slot_of(block, label.part), 0, row);
      float sink = -infinity();
      if (c_.sinks != DType::none && label.part == 0) {
        cpu::widen(c_.sinks, p_.sinks.at(place.head), 0, 1, &sink);
      }
      const Weight total = sum_of({slice_.weights[row], Weight::of_sink(sink)});
      const float factor = total.factor_for(slice_.weights[row]) * scale;
      if (label.parts > 1) *part.weight = total;
      for (int channel = 0; channel < c_.head_dim; channel += Channels::count) {
        const Channels channels = Channels::at(&slice_.outputs[row][channel]).times(factor);
        if (label.parts == 1) {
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
  std::array<Sight, CpuSlice::max_rows> sights_{};
  CpuSlice slice_;
};

// Finishes the rows that fall to one label.
void merge(const Config& c, const Params& p, int index) {
  const Label& label = p.labels[index];
  if (label.parts == 0) return;
  for (int row = label.part; row < label.tile.rows; row += label.parts) {
    for (int channel = 0; channel < c.head_dim; channel += Channels::count) {
      Partial sum;
      for (int part = 0; part < label.parts; ++part) {
        const PartRow from = part_row(c, p, slot_of(index / 2 - label.part + part, part), 0, row);
        sum = sum_of({sum, Partial{*from.weight, Channels::at(from.values + channel)}});
      }
      write_output(c, p, place_of(c, label.tile, 0, row), channel, sum);
    }
  }
}

}  // namespace

void Op::run_on_cpu(const Problem& problem, const Schedule& plan) {
  const Config& c = plan.config;
  const Params p = plan.complete(problem);
  Tally all;
  for (int i = 0; i < p.batch.packing.sequences; ++i) all.add(load_of(c, p, sequence_of(c, p, i)));
  const i64 share = share_of(p, all);
  const i64 blocks = ceil_div(all.total, share);

  std::fill_n(p.labels, 2 * blocks, Label{});
  parallel_for(blocks, 1, [&](i64 begin, i64 end) {
    const FlushDenormals flush;
    Worker worker(plan, p);
    const auto cost_of = [&](int i) { return load_of(c, p, sequence_of(c, p, i)).total; };
    int sequence = 0;
    i64 before = 0;
    for (int block = static_cast<int>(begin); block < end; ++block) {
      while (before + cost_of(sequence) <= block * share) before += cost_of(sequence++);
      const Start start{sequence_of(c, p, sequence), share, block * share - before,
                        whole_cost_of(p, all, share)};
      for_pieces(c, p, start, [&](const Piece& piece) { worker.attend(piece, block); });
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
