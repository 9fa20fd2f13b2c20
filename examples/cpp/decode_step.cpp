// Three Mamba-2 decode steps on the CPU. On a GPU, pass device pointers with Device::cuda(), and
// a stream as the second argument.
#include <plait/plait.h>

#include <cmath>
#include <iostream>
#include <vector>

int main() try {
  constexpr std::int64_t batch = 1, heads = 2, head_dim = 4, dstate = 16;
  std::vector<float> state(batch * heads * head_dim * dstate);
  std::vector<float> x(batch * heads * head_dim, 1), y(x.size());
  std::vector<float> B(batch * dstate, 1), C(B);
  std::vector<float> dt(batch * heads, 1), A(heads, std::log(0.5F));

  using Sizes = std::initializer_list<std::int64_t>;
  const auto view = [](std::vector<float>& values, Sizes shape, Sizes strides = {}) {
    return plait::Tensor(values.data(), plait::DType::float32, plait::Device::cpu(), shape,
                         strides);
  };
  const plait::SelectiveStateUpdateArgs args{
      .state = view(state, {batch, heads, head_dim, dstate}),
      .x = view(x, {batch, heads, head_dim}),
      .dt = view(dt, {batch, heads, head_dim}, {heads, 1, 0}),  // Stride 0: one value to a head.
      .A = view(A, {heads, head_dim, dstate}, {1, 0, 0}),
      .B = view(B, {batch, 1, dstate}),
      .C = view(C, {batch, 1, dstate}),
      .out = view(y, {batch, heads, head_dim})};

  for (int step = 0; step < 3; ++step) {
    plait::selective_state_update(args);
    std::cout << "y = " << y[0] << '\n';
  }
  std::cout << to_string(plait::explain(args, plait::Target::named("sm_90"))) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
