#include "cpu/numbers.h"

#include <gtest/gtest.h>

#include <cmath>

namespace plait::cpu {
namespace {

TEST(Float16, EveryValueWidensByTheDefinitionAndNarrowsBack) {
  for (int bits = 0; bits < 0x10000; ++bits) {
    const int exponent = bits >> 10 & 31;
    const int fraction = bits & 1023;
    const float wide = widen_float16(bits);
    if (exponent == 31 && fraction != 0) {
      ASSERT_TRUE(std::isnan(wide) && std::isnan(widen_float16(narrow_float16(wide)))) << bits;
      continue;
    }
    const double finite =
        exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
    ASSERT_EQ(wide, (bits >> 15 != 0 ? -1 : 1) * (exponent == 31 ? HUGE_VAL : finite)) << bits;
    ASSERT_EQ(narrow_float16(wide), bits);
  }
}

}  // namespace
}  // namespace plait::cpu
