// What host and device share.
#pragma once

#include "core/view.h"

namespace plait::bench {

struct Config {
  int chunks;
  PLAIT_FIELDS(chunks)

  [[nodiscard]] static constexpr int threads() { return 128; }
  [[nodiscard]] static constexpr int blocks_per_sm() { return 1; }
};

struct Params {
  View<2> from;  ///< [rows, bytes]
  View<3> to;    ///< [rows, copies, bytes]
  i64 bytes;
  int rows, copies;
};

namespace portable {
void flip_bytes(const char* from, char* to, i64 bytes);
}
namespace avx2 {
void flip_bytes(const char* from, char* to, i64 bytes);
}

}  // namespace plait::bench
