// What only a C++ caller can reach. The Python suite covers the operations themselves.
#include <gtest/gtest.h>

#include <array>
#include <string>
#include <vector>

#include "plait/plait.h"
#include "runtime/driver.h"

namespace plait {
namespace {

template <class Error, class Call>
std::string message_of(const Call& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "nothing was thrown";
}

class Api : public testing::Test {
 protected:
  SelectiveStateUpdateArgs args(Device device = Device::cpu()) {
    const auto view = [&](auto& values, std::initializer_list<std::int64_t> shape) {
      return Tensor(values.data(), DType::float32, device, shape);
    };
    return {.state = view(state, {1, 1, 2}),
            .x = view(ones, {1, 1}),
            .dt = view(ones, {1, 1}),
            .A = view(zeros, {1, 2}),
            .B = view(ones, {1, 2}),
            .C = view(ones, {1, 2}),
            .out = view(out, {1, 1})};
  }

  std::array<float, 2> state{2, 3}, ones{1, 1}, zeros{}, out{-1, -1};
};

TEST_F(Api, RunsOnTheCpu) {
  selective_state_update(args());
  EXPECT_EQ(state, (std::array<float, 2>{3, 4}));
  EXPECT_EQ(out, (std::array<float, 2>{7, -1}));
}

TEST_F(Api, TakesAShapeThatIsKnownOnlyAtRunTime) {
  const std::vector<std::int64_t> shape{1, 1, 2};
  SelectiveStateUpdateArgs call = args();
  call.state = Tensor(state.data(), DType::float32, Device::cpu(), shape);
  selective_state_update(call);
  EXPECT_EQ(state, (std::array<float, 2>{3, 4}));
  EXPECT_EQ(Tensor(nullptr, DType::int8, {}, shape, shape).strides[2], 2);
  EXPECT_THROW(Tensor(nullptr, DType::int8, {}, std::vector<std::int64_t>(7)), ValueError);
}

TEST_F(Api, ResetsStates) {
  std::int32_t zero = 0;
  const Tensor index(&zero, DType::int32, Device::cpu(), {1});
  reset_states({.ssm_states = args().state, .state_indices = index, .has_initial_states = index});
  EXPECT_EQ(state, zeros);
}

TEST_F(Api, CopiesStates) {
  std::array<std::int32_t, 2> slots{1, 0};
  const std::array pools{Tensor(state.data(), DType::float32, Device::cpu(), {2, 1})};
  copy_states({.pools = pools,
               .src_indices = {slots.data(), DType::int32, Device::cpu(), {1}},
               .dst_indices = {&slots[1], DType::int32, Device::cpu(), {1}}});
  EXPECT_EQ(state, (std::array<float, 2>{3, 3}));
}

TEST_F(Api, AttendsOnceGivenTheWorkspaceThatThePlanAsksFor) {
  constexpr std::uint16_t one = 0x3c00;
  constexpr std::uint16_t three = 0x4200;
  std::array<std::uint16_t, 8> stored{one, 0, 0, 0, 0, 0, 0, one};
  std::array<std::uint16_t, 8> result{};
  std::array<std::int32_t, 2> page_and_length{0, 1};
  const Tensor cache(stored.data(), DType::float16, Device::cpu(), {1, 1, 1, 8});
  PagedAttentionArgs call{
      .q = {stored.data(), DType::float16, Device::cpu(), {1, 1, 8}},
      .k_cache = cache,
      .v_cache = cache,
      .page_table = {page_and_length.data(), DType::int32, Device::cpu(), {1, 1}},
      .seq_lens = {&page_and_length[1], DType::int32, Device::cpu(), {1}},
      .v_scale = 3.0,
      .out = {result.data(), DType::float16, Device::cpu(), {1, 1, 8}}};
  EXPECT_TRUE(message_of<ValueError>([&] {
                paged_attention(call);
              }).starts_with("workspace is absent; expected at least"));

  const std::int64_t bytes = explain(call).workspace_bytes;
  std::vector<std::uint8_t> workspace(bytes);
  call.workspace = Tensor(workspace.data(), DType::uint8, Device::cpu(), {bytes});
  paged_attention(call);
  EXPECT_EQ(result, (std::array<std::uint16_t, 8>{three, 0, 0, 0, 0, 0, 0, three}));
}

TEST_F(Api, RefusesViewsThatNoFrameworkWouldMake) {
  const auto refusal = [&](auto change) {
    SelectiveStateUpdateArgs call = args();
    change(call);
    return message_of<std::invalid_argument>([&] { selective_state_update(call); });
  };
  EXPECT_EQ(refusal([](auto& a) { a.out = {}; }), "out has dtype none; expected float32");
  EXPECT_EQ(refusal([](auto& a) { a.B.data = nullptr; }),
            "B has address 0; expected a non-null multiple of 4");
  EXPECT_TRUE(refusal([](auto& a) {
                a.C.data = static_cast<char*>(a.C.data) + 1;
              }).starts_with("C has address 0x"));
  EXPECT_EQ(refusal([](auto& a) { a.x.rank = 99; }), "x has rank 99; expected 0 to 6");
  EXPECT_EQ(refusal([](auto& a) { a.state.shape[0] = -1; }),
            "state has shape [-1, 1, 2]; no size may be < 0");
  EXPECT_EQ(refusal([](auto& a) { a.dt.device = Device::cuda(1); }),
            "dt is on cuda:1; expected cpu, where state is");
  EXPECT_EQ(state, (std::array<float, 2>{2, 3}));
  EXPECT_THROW(Tensor(nullptr, DType::float32, {}, {2, 2}, {1}), ValueError);
}

TEST_F(Api, PlansForADescribedDevice) {
  const Plan plan = explain(args(Device::cuda()), Target{90, 16, 1 << 16});
  EXPECT_EQ(plan.algorithm, "simple");
  EXPECT_EQ(plan.target.name(), "sm_90");
  EXPECT_EQ(message_of<RuntimeError>([&] {
              explain(args(), Target{75, 40, 1 << 16});
            }),
            "the GPU is sm_75; plait needs sm_80 or later");
  EXPECT_THROW(explain(args(), Target{.arch = 90}), ValueError);
}

TEST_F(Api, NamesACompilerOlderThanTheGpu) {
  const std::string message = message_of<RuntimeError>([&] {
    precompile(args(), Target{990, 100, 1 << 17});
  });
  EXPECT_TRUE(message.starts_with("NVRTC ")) << message;
}

TEST_F(Api, AGpuCallSaysThatTheDriverIsMissing) {
  if (Driver::installed_version() != 0) GTEST_SKIP() << "this machine has a driver";
  const std::string message =
      message_of<RuntimeError>([&] { selective_state_update(args(Device::cuda())); });
  EXPECT_TRUE(message.starts_with("a GPU call needs an NVIDIA driver")) << message;
}

}  // namespace
}  // namespace plait
