#include "cpu/numbers.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "core/rounding.h"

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

// The known answers that its authors publish with Random123.
TEST(Philox, GivesThePublishedWords) {
  using Words = std::vector<u32>;
  const auto drawn = [](const Words& counter, u64 key, int rounds) {
    u32 words[4] = {counter[0], counter[1], counter[2], counter[3]};
    philox(words, key, rounds);
    return Words(words, words + 4);
  };
  EXPECT_EQ(drawn({0, 0, 0, 0}, 0, 10), (Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  const Words pi{0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344};
  const u64 key = 0x299f31d0'a4093822;
  EXPECT_EQ(drawn(pi, key, 10), (Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
  EXPECT_EQ(drawn(pi, key, 7), (Words{0x4dfccaba, 0x190a87f0, 0xc47362ba, 0xb6b5242a}));
}

}  // namespace
}  // namespace plait::cpu
