// What host and device share: a kernel's run-time Params.
#pragma once

#include "core/divisor.h"
#include "core/view.h"
#include "ops/norm/config.h"

namespace plait::norm {

struct Params {
  View<3> x, z, out;  ///< [outer, inner, channel]
  View<1> weight;
  int groups;  ///< In all.
  Divisor groups_per_row, inner;
  float eps;
  bool dependent;
};

struct Group {
  int outer, inner, first_channel;
};

PLAIT_INLINE Group group_at(Config c, const Params& p, int index) {
  const int row = p.groups_per_row.quotient(index);
  return {p.inner.quotient(row), p.inner.remainder(row),
          p.groups_per_row.remainder(index) * c.size};
}

}  // namespace plait::norm
