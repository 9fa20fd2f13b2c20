#include "ops/norm/checks.h"
#include "ops/norm/gated_rms_norm/operation.h"

namespace plait::norm {

Problem Op::check(const Args& a) {
  require_rank("x", a.x, 2, 3, "[tokens, width], or two leading axes and the width");
  const Axis outer{"tokens", a.x.shape[0]};
  const Axis inner{"rows", a.x.rank == 3 ? a.x.shape[1] : 1, a.x.rank == 3};
  const Axis width{"width", a.x.shape[a.x.rank - 1]};
  const i64 size = a.group_size.value_or(width.size);
  require_size("x", "width", width.size, 1, a.group_size ? max_batch : max_group_size);
  check_group_size("group_size", size, width.size);
  const i64 groups_per_row = width.size / size;
  require_size("x", inner.name, inner.size, 0, max_batch / groups_per_row);
  require_size("x", outer.name, outer.size, 0,
               max_batch / groups_per_row / greater<i64>(inner.size, 1));

  Params p{};
  Checker checker;
  const Axis axes[] = {outer, inner, width};
  p.x = checker.input("x", a.x, float_dtypes, axes);
  p.z = checker.input("z", a.z, {a.x.dtype}, axes);
  p.weight = checker.input("weight", a.weight, {DType::float32, a.x.dtype}, {width});
  p.out = checker.output("out", a.out, {a.x.dtype}, axes, {&a.x, a.z ? &*a.z : nullptr});
  require_contiguous_rows("x", a.x);
  require_contiguous_rows("out", a.out);
  if (a.z) require_contiguous_rows("z", *a.z);
  if (a.weight) require_contiguous_rows("weight", *a.weight);
  p.groups = static_cast<int>(outer.size * inner.size * groups_per_row);
  p.groups_per_row = Divisor::of(static_cast<int>(groups_per_row));
  p.inner = Divisor::of(static_cast<int>(greater<i64>(inner.size, 1)));
  p.eps = require_positive("eps", a.eps);
  p.dependent = a.enable_pdl;

  const int alignment = std::min(
      {row_alignment(p.x), row_alignment(p.z), row_alignment(p.out), row_alignment(p.weight)});
  const Config c{.input = a.x.dtype,
                 .weight = dtype_of(a.weight),
                 .size = static_cast<int>(size),
                 .gated = a.z.has_value(),
                 .sigmoid = is_sigmoid("activation", a.activation),
                 .norm_first = a.norm_before_gate,
                 .normed = true,
                 .aligned = alignment == 16 && size * size_of(a.x.dtype) % 16 == 0,
                 .lanes = 0};
  return {checker.device(), c, p};
}

}  // namespace plait::norm

namespace plait {
PLAIT_DEFINE_OPERATION(gated_rms_norm, norm::Op)
}
