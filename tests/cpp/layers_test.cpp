// Layers and pools from C and from C++, against a recurrence that is small enough to spell out.
#include "plait/layers.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <vector>

#include "plait/c_api.h"
#include "plait/error.h"

namespace {

using testing::IsSubstring;

// A Mamba-2 layer with one channel each of x, B and C, and no gate, norm or activation.
using Token = std::array<float, 4>;  // x, B, C and dt.
constexpr std::array<Token, 5> tokens{
    {{1, 2, 3, 0.5F}, {-2, 1, 1, 0.25F}, {3, -1, 2, 1}, {5, 4, -1, 0.5F}, {1, 1, 2, 0.75F}}};
constexpr float A = -0.5F, older_weight = 0.5F;

// The output at the last of those tokens.
double expected_after(std::initializer_list<int> history) {
  double state = 0;
  double y = 0;
  Token before{};
  for (const int index : history) {
    const Token& token = tokens.at(index);
    const auto mixed = [&](int i) { return double{token.at(i)} + older_weight * before.at(i); };
    state = state * std::exp(double{A} * token[3]) + token[3] * mixed(0) * mixed(1);
    y = state * mixed(2);
    before = token;
  }
  return y;
}

// A dense tensor with its own memory.
template <class T>
struct Owned {
  Owned(std::vector<T> elements, std::vector<int64_t> sizes)
      : values(std::move(elements)), shape(std::move(sizes)) {
    const uint8_t code = std::is_signed_v<T> ? PLAIT_INT : PLAIT_UINT;
    tensor = {values.data(),
              {PLAIT_CPU, 0},
              static_cast<int32_t>(shape.size()),
              {std::is_same_v<T, float> ? uint8_t{PLAIT_FLOAT} : code, 8 * sizeof(T), 1},
              shape.data(),
              nullptr,
              0};
  }
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;

  std::vector<T> values;
  std::vector<int64_t> shape;
  plait_tensor tensor{};
};

std::vector<float> rows(int first, int count) {
  std::vector<float> flat;
  for (int i = first; i < first + count; ++i)
    flat.insert(flat.end(), tokens.at(i).begin(), tokens.at(i).end());
  return flat;
}

std::vector<float> conv_weights() { return {older_weight, 1, older_weight, 1, older_weight, 1}; }

#define ASSERT_OK(call) ASSERT_EQ(call, PLAIT_OK) << plait_last_error()

class CLayers : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK(PLAIT_INIT(mamba2_layer, layer_args));
    EXPECT_STREQ(layer_args.gate_activation, "silu");
    layer_args.conv_weight = &conv_weight.tensor;
    layer_args.A = &rate.tensor;
    layer_args.conv_activation = layer_args.gate_activation = nullptr;
    layer_args.head_dim = layer_args.dstate = 1;
    layer_args.dt_softplus = 0;
    ASSERT_OK(plait_make_mamba2_layer(&layer_args, &layer));

    ASSERT_OK(PLAIT_INIT(pool, pool_args));
    pool_args.layers = {&layer, 1};
    pool_args.slots = &slots;
    pool_args.max_tokens = 2;
    ASSERT_OK(plait_make_pool(&pool_args, &pool));
  }

  void TearDown() override {
    plait_free_layer(layer);  // Its pool keeps what it needs of it.
    plait_free_pool(pool);
  }

  // Steps `count` tokens in `slot`, and checks the last one's output.
  void step(int slot, int first, int count, std::initializer_list<int> history) {
    const Owned<float> projection(rows(first, count), {1, count, 4});
    const Owned<float> out(std::vector<float>(count), {1, count, 1});
    const Owned<int32_t> index({slot}, {1});
    plait_layer_step_args args;
    ASSERT_OK(PLAIT_INIT(layer_step, args));
    args.layer = layer;
    args.pool = pool;
    args.projection = &projection.tensor;
    args.state_batch_indices = &index.tensor;
    args.out = &out.tensor;
    ASSERT_OK(plait_layer_step(&args, nullptr));
    EXPECT_NEAR(out.values.back(), expected_after(history), 1e-3);
  }

  Owned<float> conv_weight{conv_weights(), {3, 2}}, rate{{A}, {1}};
  Owned<int32_t> zero{{0}, {1}}, one{{1}, {1}};
  int64_t slots = 2;
  plait_mamba2_layer_args layer_args{};
  plait_pool_args pool_args{};
  plait_layer* layer = nullptr;
  plait_pool* pool = nullptr;
};

TEST_F(CLayers, ServesARequestAndItsFork) {
  const Owned<float> prompt(rows(0, 2), {2, 4});
  const Owned<float> out({0, 0}, {2, 1});
  plait_layer_prefill_args prefill;
  ASSERT_OK(PLAIT_INIT(layer_prefill, prefill));
  prefill.layer = layer;
  prefill.pool = pool;
  prefill.projection = &prompt.tensor;
  prefill.out = &out.tensor;
  EXPECT_EQ(plait_layer_prefill(&prefill, nullptr), PLAIT_VALUE_ERROR);
  EXPECT_PRED_FORMAT2(IsSubstring, "workspace is absent", plait_last_error());
  plait_plan plan{};
  plan.struct_size = sizeof plan;
  ASSERT_OK(plait_layer_prefill_explain(&prefill, nullptr, &plan));
  const Owned<uint8_t> workspace(std::vector<uint8_t>(plan.workspace_bytes),
                                 {plan.workspace_bytes});
  prefill.workspace = &workspace.tensor;
  ASSERT_OK(plait_layer_prefill(&prefill, nullptr));
  EXPECT_NEAR(out.values[1], expected_after({0, 1}), 1e-4);

  step(0, 2, 2, {0, 1, 2, 3});
  plait_pool_copy_args copy;
  ASSERT_OK(PLAIT_INIT(pool_copy, copy));
  copy.pool = pool;
  copy.state_batch_indices = &zero.tensor;
  copy.dst_state_batch_indices = &one.tensor;
  ASSERT_OK(plait_pool_copy(&copy, nullptr));
  plait_pool_accept_args accept;
  ASSERT_OK(PLAIT_INIT(pool_accept, accept));
  accept.pool = pool;
  accept.state_batch_indices = accept.num_accepted_tokens = &one.tensor;
  ASSERT_OK(plait_pool_accept(&accept, nullptr));
  step(0, 4, 1, {0, 1, 2, 3, 4});
  step(1, 4, 1, {0, 1, 2, 4});

  plait_pool_clear_args clear;
  ASSERT_OK(PLAIT_INIT(pool_clear, clear));
  clear.pool = pool;
  clear.state_batch_indices = &zero.tensor;
  ASSERT_OK(plait_pool_clear(&clear, nullptr));
  step(0, 3, 1, {3});
}

TEST_F(CLayers, ShowsItsMemory) {
  step(1, 0, 1, {0});
  plait_pool_settle_args settle;
  ASSERT_OK(PLAIT_INIT(pool_settle, settle));
  settle.pool = pool;
  settle.state_batch_indices = &one.tensor;
  ASSERT_OK(plait_pool_settle(&settle, nullptr));

  plait_tensor tensor{};
  std::array<int64_t, 8> axes{};
  ASSERT_OK(plait_pool_tensor(pool, "states", 0, &tensor, axes.data()));
  ASSERT_EQ(tensor.ndim, 4);
  EXPECT_EQ(tensor.shape[0], slots);
  EXPECT_EQ(static_cast<float*>(tensor.data)[tensor.strides[0]], 1);  // dt * x * B
  ASSERT_OK(plait_pool_tensor(pool, "logs", 0, &tensor, axes.data()));
  int64_t bytes = 0;
  ASSERT_OK(plait_slot_bytes(pool, &bytes));
  EXPECT_EQ(bytes, 4 + 3 * 4 + tensor.shape[1]);
  ASSERT_OK(plait_pool_tensor(pool, "state_scales", 0, &tensor, axes.data()));
  EXPECT_EQ(tensor.data, nullptr);
  EXPECT_EQ(plait_pool_tensor(pool, "states", 1, &tensor, axes.data()), PLAIT_VALUE_ERROR);
  EXPECT_STREQ(plait_last_error(), "layer is 1; expected 0 to 0");
}

TEST_F(CLayers, MakesNothingFromBadArguments) {
  plait_layer* no_layer = nullptr;
  layer_args.dstate = 2;
  EXPECT_EQ(plait_make_mamba2_layer(&layer_args, &no_layer), PLAIT_VALUE_ERROR);
  EXPECT_PRED_FORMAT2(IsSubstring, "conv_weight has 3 channels", plait_last_error());
  EXPECT_EQ(no_layer, nullptr);

  plait_pool* no_pool = nullptr;
  EXPECT_EQ(plait_make_pool(&pool_args, nullptr), PLAIT_VALUE_ERROR);
  pool_args.layers = {&no_layer, 1};
  EXPECT_EQ(plait_make_pool(&pool_args, &no_pool), PLAIT_VALUE_ERROR);
  EXPECT_PRED_FORMAT2(IsSubstring, "is null", plait_last_error());
  EXPECT_EQ(no_pool, nullptr);
  plait_free_pool(no_pool);
  plait_free_layer(no_layer);
}

TEST(Layers, StepFromCpp) {
  const auto view = [](float* data, std::initializer_list<int64_t> shape) {
    return plait::Tensor(data, plait::DType::float32, plait::Device::cpu(), shape);
  };
  std::vector<float> weights = conv_weights();
  float rate = A;
  const std::array layers{
      plait::make_mamba2_layer({.options = {.conv_weight = view(weights.data(), {3, 2}),
                                            .conv_activation = {},
                                            .gate_activation = {}},
                                .A = view(&rate, {1}),
                                .head_dim = 1,
                                .dstate = 1,
                                .dt_softplus = false})};
  const plait::Pool pool = plait::make_pool({.layers = layers, .slots = 1});
  float y = 0;
  plait::LayerStepArgs args{
      .layer = layers[0], .pool = pool, .inputs = {}, .out = view(&y, {1, 1})};
  for (Token token : tokens) {
    args.inputs.projection = view(token.data(), {1, 4});
    plait::layer_step(args, nullptr);
  }
  EXPECT_NEAR(y, expected_after({0, 1, 2, 3, 4}), 1e-3);
  EXPECT_FALSE(plait::kernels(layers[0], pool, plait::Target::named("sm_90")).empty());
  args.pool = {};
  EXPECT_THROW(plait::layer_step(args, nullptr), plait::ValueError);
}

}  // namespace
