#include "ops/common/prefill/checks.h"
#include "ops/conv/causal_conv1d_prefill/operation.h"
#include "ops/conv/checks.h"

namespace plait::conv_prefill {
namespace {

void describe_layout(const Params& p, Config& c) {
  const i64 size = size_of(c.conv.input);
  c.along_tokens = p.x.stride[1] == size && p.x.stride[2] != size;
  const i64 line = (c.along_tokens ? p.packing.tokens : p.filter.channels) * size;
  i64 alignment = line == 0 ? 16 : line & -line;
  for (const View<3>& view : {p.x, p.out}) {
    const View<3> lines = c.along_tokens ? transposed(view) : view;
    alignment = lesser<i64>(alignment, lines.stride[2] == size ? row_alignment(lines) : 0);
  }
  c.alignment = alignment < 4 ? 0 : 4;
  if (alignment >= 16) c.alignment = 16;
}

}  // namespace

Problem Op::check(const Args& a) {
  const bool packed = a.prefill.query_start_loc.has_value();
  require_rank("x", a.x, 2, packed ? 2 : 3,
               packed ? "[tokens, channels] with query_start_loc"
                      : "[tokens, channels] or [sequences, length, channels]");
  const Axis rows{"sequences", a.x.rank == 3 ? a.x.shape[0] : 1, a.x.rank == 3};
  const Axis tokens{rows.present ? "length" : "tokens", a.x.shape[a.x.rank - 2]};
  const Axis channels{"channels", a.x.shape[a.x.rank - 1]};
  require_size("x", tokens.name, tokens.size, 0, prefill::max_tokens);
  require_size("x", "sequences", rows.size, 0, prefill::max_tokens / greater<i64>(tokens.size, 2));
  require_size("x", "channels", channels.size, 1, step::max_channels);

  Problem problem{};
  Config& c = problem.config;
  Params& p = problem.params;
  Checker checker;
  p.x = checker.input("x", a.x, float_dtypes, {rows, tokens, channels});
  p.filter =
      conv::check_filter(a.filter, conv::own_names, a.x.dtype, channels.size, checker, c.conv);
  p.out = checker.output("out", a.out, {a.x.dtype}, {rows, tokens, channels}, {&a.x});
  prefill::check_options(a.prefill, tokens.size, rows.size, {channels, {"columns", -1}, no_axis},
                         checker, p);
  prefill::for_states(a.prefill, [&](const char* name, const Tensor& state) {
    require_columns(name, state, c.conv);
  });
  c.conv.read = dtype_of(a.prefill.initial_states);
  c.conv.kept = prefill::kept_dtype(a.prefill);
  describe_layout(p, c);
  problem.workspace = checker.workspace(a.workspace);
  problem.device = checker.device();
  problem.rows = rows.size;
  problem.in_place = p.x.data == p.out.data && p.packing.tokens > 0;
  return problem;
}

}  // namespace plait::conv_prefill

namespace plait {
PLAIT_DEFINE_OPERATION(causal_conv1d_prefill, conv_prefill::Op)
}
