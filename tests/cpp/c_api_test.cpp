// The C API's own part: structs of any age, null pointers, statuses and plans.
#include "plait/c_api.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstring>
#include <thread>

namespace {

using testing::IsSubstring;

class CApi : public testing::Test {
 protected:
  CApi() {
    EXPECT_EQ(PLAIT_INIT(gated_rms_norm, args), PLAIT_OK);
    args.x = &x;
    args.out = &out;
  }

  void expect_refusal(plait_status status, const char* message) {
    EXPECT_EQ(plait_gated_rms_norm(&args, nullptr), status);
    EXPECT_PRED_FORMAT2(IsSubstring, message, plait_last_error());
    EXPECT_EQ(results, (std::array<float, 2>{-1, -1}));
  }

  void expect_result() {
    ASSERT_EQ(plait_gated_rms_norm(&args, nullptr), PLAIT_OK) << plait_last_error();
    EXPECT_FLOAT_EQ(results[0], 3 / std::sqrt(12.5F + 1e-6F));
    EXPECT_FLOAT_EQ(results[1], 4 / std::sqrt(12.5F + 1e-6F));
  }

  std::array<float, 3> values{0, 3, 4};
  std::array<float, 2> results{-1, -1};
  std::array<int64_t, 2> shape{1, 2};
  plait_tensor x{values.data(), {PLAIT_CPU, 0}, 2, {PLAIT_FLOAT, 32, 1}, shape.data(), nullptr, 4};
  plait_tensor out{results.data(), {PLAIT_CPU, 0}, 2, x.dtype, shape.data(), nullptr, 0};
  plait_gated_rms_norm_args args{};
};

TEST_F(CApi, RunsWithItsDefaults) { expect_result(); }

TEST_F(CApi, AnOlderStructGetsTheDefaultsOfWhatItLacks) {
  constexpr size_t older = offsetof(plait_gated_rms_norm_args, algorithm);
  args.algorithm = "not read";
  ASSERT_EQ(plait_gated_rms_norm_init(&args, older), PLAIT_OK);
  EXPECT_STREQ(args.algorithm, "not read");
  args.x = &x;
  args.out = &out;
  expect_result();
}

TEST_F(CApi, RefusesAStructOfUnknownSize) {
  args.struct_size = 0;
  expect_refusal(PLAIT_VALUE_ERROR, "args has struct_size 0; expected its sizeof, as PLAIT_INIT");
  args.struct_size = sizeof args + 8;
  expect_refusal(PLAIT_VALUE_ERROR, "the header is newer than this library");
  EXPECT_EQ(plait_gated_rms_norm_init(&args, sizeof args + 8), PLAIT_VALUE_ERROR);
}

TEST_F(CApi, NamesWhatIsNull) {
  EXPECT_EQ(plait_gated_rms_norm(nullptr, nullptr), PLAIT_VALUE_ERROR);
  EXPECT_STREQ(plait_last_error(), "args is null; expected a pointer");
  x.data = nullptr;
  expect_refusal(PLAIT_VALUE_ERROR, "x has address 0");
  x.shape = nullptr;
  expect_refusal(PLAIT_VALUE_ERROR, "x has a null shape");
  args.x = nullptr;
  expect_refusal(PLAIT_VALUE_ERROR, "x is null");
}

TEST_F(CApi, TellsErrorsApart) {
  const int64_t size = 3;
  args.group_size = &size;
  expect_refusal(PLAIT_VALUE_ERROR, "group_size");
  x.dtype.code = PLAIT_INT;
  args.group_size = nullptr;
  expect_refusal(PLAIT_TYPE_ERROR, "x has dtype int32");
  x.device.device_type = 10;
  expect_refusal(PLAIT_VALUE_ERROR, "x is on DLPack device type 10");
  std::thread([] { EXPECT_STREQ(plait_last_error(), ""); }).join();
}

TEST_F(CApi, ExplainsForAnotherDevice) {
  plait_plan plan{};
  EXPECT_EQ(plait_gated_rms_norm_explain(&args, "sm_90", &plan), PLAIT_VALUE_ERROR);
  plan.struct_size = sizeof plan;
  ASSERT_EQ(plait_gated_rms_norm_explain(&args, "sm_90", &plan), PLAIT_OK);
  EXPECT_STREQ(plan.algorithm, "simple");
  EXPECT_PRED_FORMAT2(IsSubstring, "simple on sm_90", plan.text);
  EXPECT_PRED_FORMAT2(IsSubstring, "16-byte", plan.notes);
  EXPECT_EQ(results[0], -1);
  EXPECT_EQ(plait_gated_rms_norm_precompile(&args, nullptr, nullptr), PLAIT_VALUE_ERROR);
  EXPECT_PRED_FORMAT2(IsSubstring, "target is cpu", plait_last_error());
}

TEST_F(CApi, TakesLists) {
  std::array<int32_t, 2> slots{2, 1};
  std::array<int64_t, 3> sizes{3, 1, 1};
  const plait_tensor pool{values.data(), x.device, 2, x.dtype, sizes.data(), nullptr, 0};
  const plait_tensor from{slots.data(), x.device, 1, {PLAIT_INT, 32, 1}, &sizes[2], nullptr, 0};
  plait_tensor to = from;
  to.byte_offset = 4;
  plait_copy_states_args copy{};
  ASSERT_EQ(PLAIT_INIT(copy_states, copy), PLAIT_OK);
  EXPECT_EQ(copy.pad_slot_id, -1);
  copy.src_indices = &from;
  copy.dst_indices = &to;
  copy.pools = {nullptr, 1};
  EXPECT_EQ(plait_copy_states(&copy, nullptr), PLAIT_VALUE_ERROR);
  copy.pools.items = &pool;
  ASSERT_EQ(plait_copy_states(&copy, nullptr), PLAIT_OK) << plait_last_error();
  EXPECT_EQ(values, (std::array<float, 3>{0, 4, 4}));
}

TEST(CLibrary, HasAVersionAndTheProcessSettings) {
  EXPECT_EQ(plait_c_api_version(), PLAIT_C_API_VERSION);
  EXPECT_STREQ(plait_version(), PLAIT_VERSION);
  for (const plait_flag wanted : {1, 0}) {
    plait_flag on = -1;
    ASSERT_EQ(plait_set_batch_invariant(wanted), PLAIT_OK);
    ASSERT_EQ(plait_is_batch_invariant(&on), PLAIT_OK);
    EXPECT_EQ(on, wanted);
  }
  std::array<int64_t, 3> shape{};
  ASSERT_EQ(plait_log_shape("mamba2", 4, 16, 32, 2, 2, 8, shape.data()), PLAIT_OK);
  EXPECT_EQ(shape, (std::array<int64_t, 3>{2, 9, 112}));
}

}  // namespace
