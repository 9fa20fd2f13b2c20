#include "runtime/tensor_map.h"

namespace plait {
namespace {

struct MapAxis {
  i64 size, stride;
  i64 box;
};

// The driver counts axes from the innermost, which here is of 16-bit elements and sets the swizzle.
template <int Rank>
TensorMap encode(const Driver& driver, char* data, const MapAxis (&axes)[Rank], int promotion) {
  std::array<u64, Rank> sizes{};
  std::array<u64, Rank> strides{};
  std::array<unsigned, Rank> box{};
  std::array<unsigned, Rank> steps{};
  for (int i = 0; i < Rank; ++i) {
    sizes[i] = axes[i].size;
    strides[i] = greater<i64>(axes[i].stride, 16);  // Even an axis of size 1 must have one.
    box[i] = axes[i].box;
    steps[i] = 1;
  }
  const int swizzle = box[0] == 64 ? cuda::tensor_map_swizzle_128 : cuda::tensor_map_swizzle_64;
  TensorMap map{};
  driver.check(driver.cuTensorMapEncodeTiled(&map, cuda::tensor_map_uint16, Rank, data,
                                             sizes.data(), &strides[1], box.data(), steps.data(), 0,
                                             swizzle, promotion, 0),
               "describing a tensor to TMA");
  return map;
}

}  // namespace

TensorMap panel_map(const Driver& driver, const View<3>& view, const std::array<i64, 3>& shape,
                    int tokens) {
  return encode(
      driver, view.data,
      {{shape[2], 2, 64}, {shape[1], view.stride[1], 1}, {shape[0], view.stride[0], tokens}},
      cuda::tensor_map_l2_promotion_128);
}

TensorMap page_map(const Driver& driver, const View<4>& view, const std::array<i64, 4>& shape,
                   const PageBox& box) {
  const i64 lines = shape[3] / box.line_bytes;
  return encode(driver, view.data,
                {{box.line_bytes / 2, 2, box.line_bytes / 2},
                 {shape[1], view.stride[1], box.tokens},
                 {lines, box.line_bytes, box.lines},
                 {shape[2], view.stride[2], box.heads},
                 {shape[0], view.stride[0], 1}},
                box.heads * shape[3] >= 128 ? cuda::tensor_map_l2_promotion_128
                                            : cuda::tensor_map_l2_promotion_none);
}

}  // namespace plait
