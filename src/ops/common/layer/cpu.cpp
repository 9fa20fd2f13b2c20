#include "ops/common/layer/cpu.h"

#include "ops/norm/cpu_norm.h"

namespace plait::layer {

using Lines = std::array<float*, step::max_tokens>;

bool CpuInputs::is_live(int sequence) const {
  return source_slot(c_, p_, sequence, conv::read_indices(c_, p_, sequence).slot) != no_slot;
}

void CpuInputs::run(const Input& input, int count, int sequence, const step::Tokens& tokens,
                    float* const* y, bool keeps) {
  const i64 stride = p_.x.stride[1];
  channels_.enter(input.channel, count);
  channels_.run({c_, p_, p_.pool, sequence, tokens.count, input.first + tokens.first * stride,
                 stride, size_of(c_.input), y, keeps});
  for (int t = 0; y != nullptr && t < tokens.count; ++t) cpu::round_to(c_.input, y[t], count);
}

void CpuInputs::read_vectors(const step::CpuPlace& at, step::CpuRows& work) {
  for (const int which : {0, 1}) {
    Lines lines;
    for (int t = 0; t < work.count; ++t)
      lines[t] = which == 0 ? work.tokens[t].B : work.tokens[t].C;
    run(vector_input(c_, p_, at.sequence, at.group, which, 0), c_.dstate, at.sequence, at.tokens,
        lines.data(), false);
  }
}

void CpuInputs::read_rows(const step::CpuPlace& at, step::CpuRows& work) {
  Lines lines;
  for (int t = 0; t < work.count; ++t) lines[t] = work.tokens[t].x;
  run(row_input(c_, p_, at.sequence, at.group, at.head * c_.head_dim + at.channel), work.rows,
      at.sequence, at.tokens, lines.data(), true);
}

void CpuInputs::finish_vectors(int sequence, int group, const step::Tokens& tokens) {
  for (const int which : {0, 1})
    run(vector_input(c_, p_, sequence, group, which, 0), c_.dstate, sequence, tokens, nullptr,
        true);
}

void finish_on_cpu(const Config& c, const Params& p, const Launch& plan) {
  const int width = p.groups * c.group_rows();
  parallel_for(p.batch, grain_for_bytes(i64{width} * 8), [&](i64 begin, i64 end) {
    CpuInputs inputs(c, p, plan);
    norm::CpuNorm normalise(c.norm, p.eps, plan);
    for (auto sequence = static_cast<int>(begin); sequence < end; ++sequence) {
      if (!inputs.is_live(sequence) ||
          source_slot(c, p, sequence, step::read_source(c, p, sequence)) == no_slot)
        continue;
      const step::Tokens tokens = tokens_of(c, p, sequence);
      for (int group = 0; group < p.groups; ++group) inputs.finish_vectors(sequence, group, tokens);
      if (!c.norm.gated && !c.norm.normed) continue;
      for (i64 token = tokens.first; token < tokens.first + tokens.count; ++token) {
        for (int row = 0; row < width; row += c.norm.size) {
          char* y = p.out.at(sequence, token) + i64{row} * size_of(c.input);
          normalise(y, gate_at(c, p, sequence, token, row), p.norm_weight.at(row / c.norm.size), y);
        }
      }
    }
  });
}

}  // namespace plait::layer
