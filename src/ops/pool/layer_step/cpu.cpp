// The CPU back end of a step with a log, by the maths of logged.cuh. A thread takes a range of
// heads. The norm follows once all are done.
#include <cstring>

#include "ops/conv/cpu_filter.h"
#include "ops/norm/cpu_norm.h"
#include "ops/pool/layer_step/cpu_dots.h"
#include "ops/pool/layer_step/operation.h"
#include "runtime/threads.h"

namespace plait::pool::step {
namespace {

// Returns what the parts add up to.
float write_parts(float value, char* first, int parts, int apart) {
  float sum = 0;
  for (int part = 0; part < parts; ++part, first += apart) {
    write_element(DType::bfloat16, first, value - sum);
    sum += read_element(DType::bfloat16, first);
  }
  return sum;
}

class CpuStep {
 public:
  CpuStep(const Logged& call, const Launch& plan)
      : c_(call.config),
        p_(call.params),
        format_{c_,        p_.strides,       p_.pool_slots, p_.pad_slot_id,
                p_.groups, c_.philox_rounds, p_.seed},
        size_(size_of(c_.input)),
        convolve_(conv_code(plan)),
        dots_(PLAIT_PICK_ISA(plan, dots)) {}

  void run(int sequence, int index) {
    const i64 slot = slot_of(p_, sequence);
    const auto [first, end] = p_.packing.span(sequence);
    drafts_ = {0, static_cast<int>(lesser<i64>(end - first, p_.most))};
    if (slot == no_slot || drafts_.count == 0) return;
    for (int t = 0; c_.tree && t < drafts_.count; ++t)
      drafts_.parents |= Drafts::parent_bits(p_.parents(sequence, t), t);
    const int group = index / c_.heads_per_group;
    const bool same_group = sequence == sequence_ && group == group_;
    sequence_ = sequence;
    first_ = first;
    group_ = group;
    index_ = index;
    head_ = index % c_.heads_per_group;
    const Head head(format_, p_.memory, slot, index);
    cursor_ = head.cursor();

    if (!same_group) convolve_vectors(head);
    read_gates(head);
    head.read_log(cursor_, scratch_);
    score();
    for (int row = 0; row < c_.head_dim; row += most_columns) {
      const int count = lesser(c_.head_dim - row, most_columns);
      convolve(head, Part::x, row, count, x_);
      for (int i = 0; i < count; ++i) run_row(head, row + i, i);
    }
    if (cursor_.folds_for(c_, drafts_.count)) head.fold_into(head, cursor_, scratch_);
    head.set_cursor(cursor_.after(c_, drafts_.count, drafts_.live(c_.tree)));
  }

 private:
  using Convolve = void (*)(const conv::CpuFilter&, const float* const*, float*);

  static Convolve conv_code(const Launch& plan) {
#if defined(__x86_64__)
    if (plan.avx2) return conv::avx2::convolve;
#endif
    return conv::portable::convolve;
  }

  const char* input(const View<3>& view, int token, int column) const {
    return view.at(sequence_, first_ + token, group_) + i64{column} * size_;
  }
  char* appended(const Head& head, int token) const {
    return head.log(cursor_.entry_at(c_, cursor_.count + drafts_.rank(c_.tree, token)));
  }

  // `count` channels from `first` on, of this head's rows or of its group's B or C.
  void convolve(const Head& head, Part part, int first, int count, Line* to) {
    const bool rows = part == Part::x;
    const int in_group = rows ? head_ * c_.head_dim + first : 0;
    const int channel = first_channel(c_, p_.groups, group_, part) + in_group;
    const int in_ring =
        (static_cast<int>(part) * c_.columns() + (rows ? c_.row_of(head_, first) : 0)) * size_;
    const auto ring = [&](int column) { return head.log(cursor_.column_at(c_, column) + in_ring); };
    const Weights& w = p_.weights;
    filter_.channels = count;
    filter_.width = c_.width();
    filter_.silu = c_.silu;
    for (int i = 0; i < c_.width(); ++i)
      cpu::widen(c_.conv_weight, w.conv.at(channel, i), w.conv.stride[0], count, filter_.weight[i]);
    cpu::widen(c_.conv_bias, w.conv_bias.at(channel), w.conv_bias.stride[0], count, filter_.bias);

    const bool owned = rows || head_ == 0;
    for (int i = 0; i < c_.history; ++i) {
      if (cursor_.in_ring) {
        cpu::widen(c_.input, ring(i), size_, count, inputs_[i]);
        continue;
      }
      cpu::widen(c_.window, head.window(channel, i), p_.strides.window[1], count, inputs_[i]);
      cpu::round_to(c_.input, inputs_[i], count);
      if (owned) cpu::narrow(c_.input, inputs_[i], count, ring(i), size_);
    }
    const View<3>& view =
        rows ? p_.inputs.x : (part == Part::B ? p_.inputs.B : p_.inputs.C);  // NOLINT
    for (int t = 0; t < drafts_.count; ++t) {
      const char* given = input(view, t, in_group);
      cpu::widen(c_.input, given, size_, count, inputs_[c_.history + t]);
      if (owned)
        std::memcpy(ring(c_.history + drafts_.rank(c_.tree, t)), given, i64{count} * size_);
      std::array<const float*, conv::max_width> taps{};
      for (int i = c_.history, from = t; i >= 0; --i, from = drafts_.parent(c_.tree, from))
        taps[i] = inputs_[c_.history + from];
      convolve_(filter_, taps.data(), to[t]);
      cpu::round_to(c_.input, to[t], count);
      std::fill(to[t] + count, to[t] + round_up(count, 8), 0.0F);
    }
  }

  void convolve_vectors(const Head& head) {
    convolve(head, Part::B, 0, c_.dstate, keys_);
    convolve(head, Part::C, 0, c_.dstate, queries_);
    for (int t = 0; t < drafts_.count; ++t) {
      for (int n = 0; n < c_.columns(); ++n) {
        std::array<u16, 2> parts{};
        keys_[t][n] = write_parts(n < c_.dstate ? keys_[t][n] : 0,
                                  reinterpret_cast<char*>(parts.data()), c_.key_parts(), 2);
        for (int i = 0; head_ == 0 && i < c_.key_parts(); ++i)
          std::memcpy(appended(head, t) + c_.key_at(i) + 2L * n, &parts[i], 2);
      }
      const auto unit = [&](const Line& line) {
        float squares = 0;
        dots_(line, &line, 1, c_.dstate, &squares);
        return unit_scale(c_, squares);
      };
      key_units_[t] = unit(keys_[t]);
      query_units_[t] = c_.delta_rule ? p_.weights.scale * unit(queries_[t]) : 1;
    }
  }

  void read_gates(const Head& head) {
    const Weights& w = p_.weights;
    const float A = cpu::read(c_.A, w.A.at(index_));
    for (int t = 0; t < drafts_.count; ++t) {
      const auto a = [&](int column) {
        return cpu::read(c_.input, input(p_.inputs.decay, t, column));
      };
      const auto bias = [&](int n) { return cpu::read(c_.dt_bias, w.dt_bias.at(index_, n)); };
      const float b = c_.delta_rule ? cpu::read(c_.input, input(p_.inputs.beta, t, head_)) : 0;
      const Gate gate = Gate::of(c_, w, a(head_), b, A, bias(0));
      char* logged = appended(head, t) + c_.gate_at(head_);
      rates_[t] = gate.rate;
      std::fill_n(decays_[t], c_.dstate, gate.decay);
      if (!c_.per_channel) std::memcpy(logged, &gate, c_.gate_bytes());
      for (int n = 0; c_.per_channel && n < c_.columns();
           ++n, logged += size_of(c_.log_decay_dtype())) {
        write_element(c_.log_decay_dtype(), logged,
                      n < c_.dstate ? log_decay(c_, w, a(head_ * c_.dstate + n), A, bias(n)) : 0);
        decays_[t][n] = power_of_2(read_element(c_.log_decay_dtype(), logged));
      }
    }
  }

  // Each probe is decayed back along its token's path, and meets the keys on the way.
  void score() {
    for (int t = 0; t < drafts_.count; ++t) {
      for (int which = 0; which < c_.token_probes(); ++which) {
        const int i = t * c_.token_probes() + which;
        float* probe = probes_[i];
        std::copy_n(which == 0 ? queries_[t] : keys_[t], round_up(c_.dstate, 8), probe);
        for (int from = t; from >= 0; from = drafts_.parent(c_.tree, from)) {
          dots_(probe, &keys_[from], 1, c_.dstate, &fresh_scores_[i][from]);
          for (int n = 0; n < c_.dstate; ++n) probe[n] *= decays_[from][n];
        }
        dots_(probe, scratch_.keys, cursor_.count, c_.dstate, logged_scores_[i]);
        for (int n = 0; n < c_.dstate; ++n) probe[n] *= scratch_.decays[n];
      }
    }
  }

  void run_row(const Head& head, int row, int in_line) {
    std::array<float, 2UL * most_tokens> sums;
    std::array<float, most_entries> logged;
    std::array<float, most_tokens> fresh;
    const float scale = head.read_stored(row, row_);
    dots_(row_, probes_, drafts_.count * c_.token_probes(), c_.dstate, sums.data());
    for (int e = 0; e < cursor_.count; ++e) logged[e] = head.value(cursor_, e, row);
    const float D = cpu::read(c_.D, p_.weights.D.at(index_, row));

    for (int t = 0; t < drafts_.count; ++t) {
      const auto through = [&](int which, int last) {
        const int i = t * c_.token_probes() + which;
        float sum = sums[i] * scale;
        for (int e = 0; e < cursor_.count; ++e) sum += logged[e] * logged_scores_[i][e];
        for (int from = last; from >= 0; from = drafts_.parent(c_.tree, from))
          sum += fresh[from] * fresh_scores_[i][from];
        return sum;
      };
      const float x = x_[t][in_line];
      const float unit = key_units_[t];
      const float value =
          c_.delta_rule ? rates_[t] * unit * (x - unit * through(1, drafts_.parent(c_.tree, t)))
                        : x;
      fresh[t] = write_parts(value, appended(head, t) + c_.value_at(0) + 2L * c_.row_of(head_, row),
                             c_.value_parts(), 2 * c_.group_rows());
      if (!c_.delta_rule) fresh[t] *= rates_[t];
      write_element(c_.input,
                    p_.out.at(sequence_, first_ + t) + (i64{index_} * c_.head_dim + row) * size_,
                    through(0, t) * query_units_[t] + D * x);
    }
  }

  const Config& c_;
  const Params& p_;
  Format format_;
  int size_;
  Convolve convolve_;
  void (*dots_)(const float*, const Line*, int, int, float*);

  int sequence_ = -1, group_ = -1, index_ = 0, head_ = 0;
  i64 first_ = 0;
  Drafts drafts_{};
  Cursor cursor_{};
  Scratch scratch_{};
  conv::CpuFilter filter_{};
  Line inputs_[conv::max_width + most_tokens] = {};
  Line keys_[most_tokens], queries_[most_tokens], x_[most_tokens], decays_[most_tokens];
  Line probes_[2 * most_tokens], row_ = {};
  float rates_[most_tokens], key_units_[most_tokens], query_units_[most_tokens];
  float logged_scores_[2 * most_tokens][most_entries], fresh_scores_[2 * most_tokens][most_tokens];
};

void finish_sequence(const Config& c, const Params& p, int sequence, norm::CpuNorm& normalise) {
  const int width = p.groups * c.heads_per_group * c.head_dim;
  const auto zero = [&](i64 token) {
    std::memset(p.out.at(sequence, token), 0, i64{width} * size_of(c.input));
  };
  if (is_packed(p)) p.packing.for_unowned(sequence, zero);
  if (sequence >= p.packing.sequences) return;
  const auto [first, end] = p.packing.span(sequence);
  const i64 last = slot_of(p, sequence) == no_slot ? first : lesser(end, first + p.most);
  for (i64 token = last; token < end; ++token) zero(token);
  for (i64 token = first; token < last && (c.norm.gated || c.norm.normed); ++token) {
    for (int row = 0; row < width; row += c.norm.size) {
      char* y = p.out.at(sequence, token) + i64{row} * size_of(c.input);
      normalise(y, gate_at(c, p, sequence, token, row), p.weights.norm.at(row / c.norm.size), y);
    }
  }
}

}  // namespace

void run_logged_on_cpu(const Logged& call, const Launch& plan) {
  const Config& c = call.config;
  const Params& p = call.params;
  const i64 heads = i64{p.groups} * c.heads_per_group;
  parallel_for(p.packing.sequences * heads, grain_for_bytes(4L * c.head_dim * c.dstate),
               [&](i64 begin, i64 end) {
                 const FlushDenormals flushing;
                 CpuStep step(call, plan);
                 for (i64 item = begin; item < end; ++item)
                   step.run(static_cast<int>(item / heads), static_cast<int>(item % heads));
               });
  parallel_for(visited_sequences(p), grain_for_bytes(8 * heads * c.head_dim),
               [&](i64 begin, i64 end) {
                 norm::CpuNorm normalise(c.norm, p.weights.eps, plan);
                 for (i64 sequence = begin; sequence < end; ++sequence)
                   finish_sequence(c, p, static_cast<int>(sequence), normalise);
               });
}

}  // namespace plait::pool::step
