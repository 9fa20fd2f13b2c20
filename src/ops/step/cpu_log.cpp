#include "ops/step/cpu_log.h"

#include <algorithm>
#include <cstring>

#include "cpu/numbers.h"
#include "ops/step/cpu_storage.h"
#include "ops/step/protocol.h"

namespace plait::step {
namespace {

void pad(CpuVector& vector, int dstate) {
  std::fill(vector.value + dstate, vector.value + round_up(dstate, 16), 0.0F);
}

// By `count` factors; a lone one is for every channel.
void scale_by(CpuVector& vector, int dstate, const float* factors, int count) {
  const float lone = factors[0];
  for (int n = 0; n < dstate; ++n) vector.value[n] *= count == 1 ? lone : factors[n];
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
      dots_(PLAIT_PICK_ISA(plan, dots)),
      add_weighted_(PLAIT_PICK_ISA(plan, add_weighted)) {}

void CpuLog::keep_vectors(const CpuRows& work) {
  for (int t = 0; t < work.count; ++t) kept_[t] = vector_of(work.tokens[t].B, c_.dstate);
}

void CpuLog::enter(int sequence, i64 slot, int head, int channel) {
  slot_ = slot;
  head_ = head;
  in_group_ = head % c_.heads_per_group;
  log_ = p_.log.at(slot, head / c_.heads_per_group);
  u32 word = 0;
  std::memcpy(&word, log_ + layout_.value_at(in_group_, channel), sizeof word);
  cursor_ = Cursor::of(word, c_.log,
                       c_.accepted ? accepted_drafts(c_.path, p_.accepted, p_.path, sequence) : 0);

  std::fill_n(decay_.value, c_.dstate, 1.0F);
  count_ = 0;
  for (int entry = cursor_.span - 1; entry >= 0; --entry) {
    if (!cursor_.has(entry)) continue;
    const char* first = log_ + layout_.entry_at(entry);
    entries_[count_] = entry;
    CpuVector& vector = vectors_[count_++];
    cpu::widen(c_.input, first + layout_.vector_at(cursor_.side), size_of(c_.input), c_.dstate,
               vector.value);
    pad(vector, c_.dstate);
    scale_by(vector, c_.dstate, decay_.value, c_.dstate);
    CpuVector own;
    cpu::widen(DType::float32, first + layout_.decay_at(cursor_.side, in_group_), 4,
               layout_.head_decays(), own.value);
    scale_by(decay_, c_.dstate, own.value, layout_.head_decays());
  }
}

void CpuLog::read_values(int channel, float* values) const {
  for (int i = 0; i < count_; ++i) {
    std::memcpy(values + i,
                log_ + layout_.entry_at(entries_[i]) + layout_.value_at(in_group_, channel),
                sizeof(float));
  }
}

void CpuLog::fold(int channel, const float* values, CpuVector& row) const {
  scale_by(row, c_.dstate, decay_.value, c_.dstate);
  add_weighted_(row, vectors_.data(), count_, c_.dstate, values);
  CpuState::in_pool(c_, p_, slot_).write(head_, channel, row.value);
}

void CpuLog::flush(int sequence, i64 slot, int head) {
  enter(sequence, slot, head, 0);
  CpuVector row{};
  std::array<float, max_log> values{};
  for (int channel = 0; count_ > 0 && channel < c_.head_dim; ++channel) {
    CpuState::in_pool(c_, p_, slot).read(head, channel, row.value);
    read_values(channel, values.data());
    fold(channel, values.data(), row);
    pad(row, c_.dstate);
  }
  std::memset(log_ + layout_.value_at(in_group_, 0), 0, 4L * c_.head_dim);
}

// Each probe goes back through its token's ancestors, then meets the log and the base.
void CpuLog::prepare_probes(const CpuRows& work) {
  for (int i = 0; i < work.count * probes_; ++i) {
    const int token = i / probes_;
    CpuVector& probe = base_probes_[i];
    probe = vector_of(i % probes_ == 0 ? work.tokens[token].C : work.tokens[token].B, c_.dstate);
    paths_[token] = 0;
    for (int t = token; t >= 0; t = work.tokens[t].parent) {
      paths_[token] |= 1U << t;
      dots_(probe, &kept_[t], 1, c_.dstate, &scores_[i][max_log + t]);
      scale_by(probe, c_.dstate, work.tokens[t].decay, layout_.head_decays());
    }
    dots_(probe, vectors_.data(), count_, c_.dstate, scores_[i]);
    scale_by(probe, c_.dstate, decay_.value, c_.dstate);
  }
}

// Leaves each token's value in its `input`.
void CpuLog::run_row(int row, const float* values, const CpuVector& base, CpuRows& work) const {
  std::array<float, 2UL * max_tokens> sums;
  dots_(base, base_probes_.data(), work.count * probes_, c_.dstate, sums.data());
  for (int t = 0; t < work.count; ++t) {
    const int first = t * probes_;
    for (int i = first; i < first + probes_; ++i) {
      for (int entry = 0; entry < count_; ++entry) sums[i] += values[entry] * scores_[i][entry];
      for (int a = 0; a < t; ++a) {
        if ((paths_[t] >> a & 1) != 0)
          sums[i] += work.tokens[a].input[row] * scores_[i][max_log + a];
      }
    }
    CpuRows::Token& token = work.tokens[t];
    if (probes_ > 1)
      token.input[row] = token.rate * token.key_scale * (token.x[row] - sums[first + 1]);
    token.y[row] = sums[first] + token.input[row] * scores_[first][max_log + t];
  }
}

void CpuLog::append(const CpuPlace& at, const CpuRows& work) const {
  const Cursor next = cursor_.before(work.count, c_.log);
  const int values = layout_.value_at(in_group_, at.channel);
  for (int t = 0; t < work.count; ++t) {
    char* entry = log_ + layout_.entry_at(next.span + t);
    std::memcpy(entry + values, work.tokens[t].input, 4L * work.rows);
    if (at.channel != 0) continue;
    std::memcpy(entry + layout_.decay_at(next.side, in_group_), work.tokens[t].decay,
                4L * layout_.head_decays());
    if (in_group_ != 0) continue;
    const int size = size_of(c_.input);
    cpu::narrow(c_.input, kept_[t].value, round_up(c_.dstate, size == 4 ? 4 : 8),
                entry + layout_.vector_at(next.side), size);
  }
  const u32 word = next.word(work.count, paths_[work.count - 1]);
  for (i64 row = 0; row < work.rows; ++row)
    std::memcpy(log_ + values + 4 * row, &word, sizeof word);
}

void CpuLog::step(const CpuPlace& at, i64 slot, bool recalls, CpuRows& work) {
  enter(at.sequence, slot, at.head, at.channel);
  probes_ = recalls ? 2 : 1;
  prepare_probes(work);
  const CpuState state = CpuState::in_pool(c_, p_, slot);
  CpuVector base;
  std::array<float, max_log> values{};
  for (int row = 0; row < work.rows; ++row) {
    state.read(at.head, at.channel + row, base.value);
    pad(base, c_.dstate);
    read_values(at.channel + row, values.data());
    run_row(row, values.data(), base, work);
    if (cursor_.folds_for(work.count, c_.log)) fold(at.channel + row, values.data(), base);
  }
  append(at, work);
}

}  // namespace plait::step
