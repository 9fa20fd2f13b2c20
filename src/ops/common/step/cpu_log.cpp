#include "ops/common/step/cpu_log.h"

#include <algorithm>
#include <cstring>

#include "cpu/simd.h"
#include "ops/common/step/cpu_storage.h"
#include "ops/common/step/protocol.h"

namespace plait::step {
namespace {

void pad(CpuVector& vector, int dstate) {
  std::fill(vector.value + dstate, vector.value + round_up(dstate, 16), 0.0F);
}

// By `count` factors; a lone one is for every channel.
void scale_by(CpuVector& vector, int dstate, const float* factors, int count) {
  if (count == 1) {
    const float lone = factors[0];
    for (int n = 0; n < dstate; ++n) vector.value[n] *= lone;
  } else {
    for (int n = 0; n < dstate; ++n) vector.value[n] *= factors[n];
  }
}

void add_scaled(CpuColumn& to, const float* __restrict values, float factor, int rows) {
  for (int row = 0; row < rows; ++row) to.value[row] += values[row] * factor;
}

CpuVector vector_of(const float* values, int dstate) {
  CpuVector vector;
  std::copy_n(values, dstate, vector.value);
  pad(vector, dstate);
  return vector;
}

}  // namespace

CpuLog::CpuLog(const Config& c, const Params& p, const Launch& plan)
    : c_(c),
      p_(p),
      layout_(c.log_layout()),
      in_place_(c.rounds_plainly() && !c.transposed),
      matvec_(PLAIT_PICK_ISA(plan, matvec)),
      fold_(PLAIT_PICK_ISA(plan, fold)) {}

void CpuLog::keep_vectors(const CpuRows& work) {
  for (int t = 0; t < work.count; ++t) kept_[t] = vector_of(work.tokens[t].B, c_.dstate);
}

void CpuLog::enter(int sequence, i64 slot, int head, int channel, int rows) {
  slot_ = slot;
  channel_ = channel;
  rows_ = rows;
  head_ = head;
  in_group_ = head % c_.heads_per_group;
  log_ = p_.log.at(slot, head / c_.heads_per_group);
  std::memcpy(&word_, log_ + layout_.cursor_at(in_group_, channel), sizeof word_);
  cursor_ = Cursor::of(word_, c_.log,
                       c_.accepted ? accepted_drafts(c_.path, p_.accepted, p_.path, sequence) : 0);

  std::fill_n(decay_.value, c_.dstate, 1.0F);
  pad(decay_, c_.dstate);
  count_ = 0;
  for (int entry = cursor_.span - 1; entry >= 0; --entry) {
    if (!cursor_.has(entry)) continue;
    const char* first = log_ + layout_.entry_at(entry);
    CpuVector gates;
    cpu::widen(DType::float32, first + layout_.decay_at(cursor_.side, in_group_), 4,
               layout_.head_gates(), gates.value);
    float* values = values_[count_].value;
    cpu::widen(c_.log_values(), first + layout_.value_at(in_group_, channel), layout_.value_bytes(),
               rows, values);
    for (int row = 0; c_.factored_log && row < rows; ++row) values[row] *= gates.value[1];
    CpuVector& vector = vectors_[count_++];
    cpu::widen(c_.input, first + layout_.vector_at(cursor_.side), size_of(c_.input), c_.dstate,
               vector.value);
    pad(vector, c_.dstate);
    scale_by(vector, c_.dstate, decay_.value, c_.dstate);
    scale_by(decay_, c_.dstate, gates.value, layout_.head_decays());
  }
}

template <class Visit>
void CpuLog::for_base(bool keeps, Visit visit) const {
  if (in_place_) {
    const CpuRows::Lines lines{p_.state.at(slot_, head_, channel_), p_.state.stride[2]};
    return visit(CpuBase{c_.state, lines, 0, rows_, c_.dstate});
  }
  const CpuState state = CpuState::in_pool(c_, p_, slot_);
  CpuVector copy;
  for (int row = 0; row < rows_; ++row) {
    state.read(head_, channel_ + row, copy.value);
    visit(CpuBase{DType::float32, {reinterpret_cast<char*>(copy.value), 0}, row, 1, c_.dstate});
    if (keeps) state.write(head_, channel_ + row, copy.value);
  }
}

void CpuLog::to_strip_order(CpuVector& vector) const {
  if (!in_place_ || c_.state != DType::bfloat16) return;
  const CpuVector values = vector_of(vector.value, c_.dstate);
  cpu::to_strip_order(c_.state, values.value, round_up(c_.dstate, 16), vector.value);
}

float CpuLog::dot(const CpuVector& a, const CpuVector& b) const {
  CpuColumn sum;
  const CpuRows::Lines lines{const_cast<char*>(reinterpret_cast<const char*>(a.value)), 0};
  matvec_({DType::float32, lines, 0, 1, c_.dstate}, &b, 1, &sum);
  return sum.value[0];
}

void CpuLog::fold() {
  const auto arrange = [&](CpuVector& vector) {
    cpu::quiet_nans(vector.value, c_.dstate);
    to_strip_order(vector);
  };
  arrange(decay_);
  for (int i = 0; i < count_; ++i) {
    arrange(vectors_[i]);
    cpu::quiet_nans(values_[i].value, rows_);
  }
  for_base(true, [&](const CpuBase& base) {
    fold_(base, decay_, vectors_.data(), values_.data(), count_);
  });
}

void CpuLog::store_cursors(u32 word) const {
  for (int row = 0; row < rows_; row += cursor_rows)
    std::memcpy(log_ + layout_.cursor_at(in_group_, channel_ + row), &word, sizeof word);
}

void CpuLog::store_accepted(const CpuPlace& at, i64 slot, int rows) {
  enter(at.sequence, slot, at.head, at.channel, rows);
  store_cursors(cursor_.chosen_in(word_));
}

void CpuLog::flush(int sequence, i64 slot, int head) {
  for (int channel = 0; channel < c_.head_dim; channel += CpuRows::max_rows) {
    enter(sequence, slot, head, channel, lesser(c_.head_dim - channel, CpuRows::max_rows));
    if (count_ > 0) fold();
    store_cursors(0);
  }
}

// Each right-hand side goes back through its token's ancestors, then meets the log and the base.
void CpuLog::prepare_rhs(const CpuRows& work) {
  for (int i = 0; i < work.count * rhs_count_; ++i) {
    const int token = i / rhs_count_;
    CpuVector& rhs = base_rhs_[i];
    rhs = vector_of(i % rhs_count_ == 0 ? work.tokens[token].C : work.tokens[token].B, c_.dstate);
    paths_[token] = 0;
    for (int t = token; t >= 0; t = work.tokens[t].parent) {
      paths_[token] |= 1U << t;
      scores_[i][max_log + t] = dot(rhs, kept_[t]);
      scale_by(rhs, c_.dstate, work.tokens[t].decay, layout_.head_decays());
    }
    for (int entry = 0; entry < count_; ++entry) scores_[i][entry] = dot(rhs, vectors_[entry]);
    scale_by(rhs, c_.dstate, decay_.value, c_.dstate);
    to_strip_order(rhs);
  }
}

// Leaves each token's value in its `input`.
void CpuLog::run_through(CpuRows& work) {
  for (int t = 0; t < work.count; ++t) {
    const int first = t * rhs_count_;
    for (int i = first; i < first + rhs_count_; ++i) {
      for (int entry = 0; entry < count_; ++entry)
        add_scaled(sums_[i], values_[entry].value, scores_[i][entry], rows_);
      for (int a = 0; a < t; ++a) {
        if ((paths_[t] >> a & 1) != 0)
          add_scaled(sums_[i], work.tokens[a].input, scores_[i][max_log + a], rows_);
      }
    }
    CpuRows::Token& token = work.tokens[t];
    const float scaled_beta = rhs_count_ > 1 ? token.rate * token.key_scale : 0;
    for (int row = 0; row < (rhs_count_ > 1 ? rows_ : 0); ++row)
      token.input[row] = scaled_beta * (token.x[row] - sums_[first + 1].value[row]);
    add_scaled(sums_[first], token.input, scores_[first][max_log + t], rows_);
    std::copy_n(sums_[first].value, rows_, token.y);
  }
}

void CpuLog::append(const CpuRows& work) const {
  const Cursor next = cursor_.before(work.count, c_.log);
  const int values = layout_.value_at(in_group_, channel_);
  for (int t = 0; t < work.count; ++t) {
    char* entry = log_ + layout_.entry_at(next.span + t);
    const CpuRows::Token& token = work.tokens[t];
    cpu::narrow(c_.log_values(), c_.factored_log ? token.x : token.input, work.rows, entry + values,
                layout_.value_bytes());
    if (channel_ != 0) continue;
    char* gates = entry + layout_.decay_at(next.side, in_group_);
    std::memcpy(gates, token.decay, 4L * layout_.head_decays());
    if (c_.factored_log) std::memcpy(gates + 4, &token.rate, 4);
    if (in_group_ != 0) continue;
    const int size = size_of(c_.input);
    cpu::narrow(c_.input, kept_[t].value, round_up(c_.dstate, size == 4 ? 4 : 8),
                entry + layout_.vector_at(next.side), size);
  }
  store_cursors(next.word(work.count, paths_[work.count - 1]));
}

void CpuLog::step(const CpuPlace& at, i64 slot, bool needs_Sk, CpuRows& work) {
  enter(at.sequence, slot, at.head, at.channel, work.rows);
  rhs_count_ = needs_Sk ? 2 : 1;
  prepare_rhs(work);
  for_base(false, [&](const CpuBase& base) {
    matvec_(base, base_rhs_.data(), work.count * rhs_count_, sums_.data());
  });
  run_through(work);
  if (cursor_.folds_for(work.count, c_.log)) fold();
  append(work);
}

}  // namespace plait::step
