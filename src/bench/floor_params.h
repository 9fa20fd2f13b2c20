// What host and device share.
#pragma once

#include "core/view.h"

namespace plait::bench {

struct Config {
  int chunks;
  bool streaming;
  bool in_place;  ///< One row and one copy, onto itself: the least arithmetic there can be.
  bool read_only;
  bool two_sources;
  PLAIT_FIELDS(chunks, streaming, in_place, read_only, two_sources)

  [[nodiscard]] static constexpr int threads() { return 128; }
  [[nodiscard]] static constexpr int blocks_per_sm() { return 1; }
};

struct Params {
  i64 bytes;
  View<2> from;  ///< [rows, bytes]
  View<3> to;    ///< [rows, copies, bytes]
  int rows, copies;
  View<2> also;  ///< Like `from`, or null.
};

namespace portable {
void flip_bytes(const char* from, char* to, i64 bytes);
void read_bytes(const char* from, i64 bytes);
}  // namespace portable
namespace avx2 {
void flip_bytes(const char* from, char* to, i64 bytes);
void read_bytes(const char* from, i64 bytes);
}  // namespace avx2

}  // namespace plait::bench
