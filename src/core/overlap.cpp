#include "core/overlap.h"

#include <algorithm>
#include <cstdlib>

#include "core/base.h"

namespace plait {
namespace {

// The views meet if the distance from a's lowest byte to b's highest is a sum of multiples of their
// strides: a step up from the one, or a step down from the other.
class StrideSums {
 public:
  // Returns the tensor's lowest byte.
  i64 add(const Tensor& tensor) {
    const i64 bytes = size_of(tensor.dtype);
    auto lowest = reinterpret_cast<i64>(tensor.data);
    add(1, bytes - 1);
    for (int axis = 0; axis < tensor.rank; ++axis) {
      const i64 stride = tensor.strides[axis] * bytes;
      lowest += lesser<i64>(stride, 0) * (tensor.shape[axis] - 1);
      add(std::abs(stride), tensor.shape[axis] - 1);
    }
    return lowest;
  }

  [[nodiscard]] i64 largest() const { return largest_; }

  // From the widest stride down, with the few multiples that leave a rest within reach.
  bool reaches(i64 distance, i64 largest, int term = 0) {  // NOLINT(misc-no-recursion)
    if (term == count_) return distance == 0;
    const auto [stride, most] = terms_[term];
    const i64 rest = largest - stride * most;
    const i64 last = lesser(most, distance / stride);
    for (i64 times = ceil_div(greater<i64>(distance - rest, 0), stride); times <= last; ++times) {
      if (--steps_left_ < 0) return false;
      if (reaches(distance - times * stride, rest, term + 1)) return true;
    }
    return false;
  }

 private:
  struct Term {
    i64 stride, most;
  };

  void add(i64 stride, i64 most) {
    if (stride == 0 || most == 0) return;
    largest_ += stride * most;
    int place = 0;
    while (place < count_ && terms_[place].stride > stride) ++place;
    if (place < count_ && terms_[place].stride == stride) {
      terms_[place].most += most;
      return;
    }
    std::move_backward(&terms_[place], &terms_[count_], &terms_[count_ + 1]);
    terms_[place] = {stride, most};
    ++count_;
  }

  std::array<Term, 2 * Tensor::max_rank + 2> terms_;
  int count_ = 0, steps_left_ = 256;
  i64 largest_ = 0;
};

}  // namespace

bool share_a_byte(const Tensor& a, const Tensor& b) {
  StrideSums sums;
  const i64 lowest = sums.add(b);
  const i64 highest = lowest + sums.largest();
  const i64 distance = highest - sums.add(a);
  return distance >= 0 && sums.reaches(distance, sums.largest());
}

}  // namespace plait
