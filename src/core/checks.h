// Turns a call's tensors into views, or throws an error that names the argument.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>

#include "core/drafts.h"
#include "core/packing.h"
#include "core/text.h"
#include "plait/error.h"
#include "plait/tensor.h"

namespace plait {

/// One axis of a view. The tensor has it only if `present`; otherwise its stride is 0.
struct Axis {
  const char* name;
  i64 size;
  bool present = true;
};

inline constexpr Axis no_axis{"", 1, false};

using DTypes = std::initializer_list<DType>;
inline constexpr DTypes float_dtypes{DType::float32, DType::bfloat16, DType::float16};
inline constexpr DTypes index_dtypes{DType::int32, DType::int64};
inline constexpr DTypes flag_dtypes{DType::boolean, DType::uint8, DType::int32, DType::int64};

/// The most sequences or requests in a call.
inline constexpr i64 max_batch = i64{1} << 30;

inline DType dtype_of(const std::optional<Tensor>& tensor) {
  return tensor ? tensor->dtype : DType::none;
}

/// The number of sequences that a vector of offsets describes.
i64 packed_sequences(const char* name, const Tensor& offsets);

std::string shape_text(const Tensor& tensor);

bool is_empty(const Tensor& tensor);

/// `expected` spells the allowed shapes out for the message.
void require_rank(const char* name, const Tensor& tensor, int low, int high, const char* expected);

/// For a size read from argument `name`: "state has dstate 300; expected 1 to 256".
void require_size(const char* name, const char* what, i64 size, i64 low, i64 high);

/// For an argument that is a number itself.
void require_value(const char* name, i64 value, i64 low, i64 high);

/// For the last axis of a tensor that kernels move in vectors.
void require_contiguous_rows(const char* name, const Tensor& tensor);

/// Whether the tensor is contiguous along its last axis but one, and not along its last.
inline bool is_transposed(const Tensor& tensor) {
  const int last = tensor.rank - 1;
  return tensor.shape[last] > 1 && tensor.strides[last] != 1 && tensor.strides[last - 1] == 1;
}

/// `require_contiguous_rows`, or if `transposed` the same of the last axis but one.
void require_contiguous_lines(const char* name, const Tensor& tensor, bool transposed);

/// Throws if `name` was given and the argument that gives it a meaning was not.
void require_companion(const char* name, bool given, const char* companion, bool companion_given);

/// Throws if two arguments that stand for the same thing were both given.
void require_only_one(const char* name, bool given, const char* other, bool other_given);

/// `max_query_len`, or 0 if it is absent. It goes with the argument named `offsets`.
int check_max_query_len(const std::optional<i64>& value, const char* offsets, bool packed);

/// Of a number that a kernel takes in fp32.
float require_positive(const char* name, double value);

/// The position of `value` among the `choices` of argument `name`.
int choose(const char* name, std::string_view value, std::span<const char* const> choices);

/// The largest power of two, up to 16, that divides the view's address and all its strides but
/// the last.
template <int Rank>
int row_alignment(const View<Rank>& view) {
  u64 bits = reinterpret_cast<std::uintptr_t>(view.data) | 16U;
  for (int axis = 0; axis + 1 < Rank; ++axis) bits |= static_cast<u64>(view.stride[axis]);
  return static_cast<int>(bits & -bits);
}

/// The caller's scratch memory. It is empty if none was given.
struct Workspace {
  char* data;
  i64 bytes;
};

/// The tensors of one call. Each is checked as it is added: its dtype, its shape, that it is on
/// the first one's device, and that nothing written overlaps itself or another tensor.
class Checker {
 public:
  Checker() {}  // NOLINT(modernize-use-equals-default): `Checker{}` would clear every entry.
  Checker(const Checker& other) { *this = other; }
  Checker& operator=(const Checker& other) {  // NOLINT(bugprone-unhandled-self-assignment)
    count_ = other.count_;
    std::copy_n(other.entries_.begin(), count_, entries_.begin());
    return *this;
  }

  using Aliases = std::initializer_list<const Tensor*>;

  template <int Rank>
  View<Rank> input(const char* name, const Tensor& tensor, DTypes dtypes,
                   const Axis (&axes)[Rank]) {
    View<Rank> view{static_cast<char*>(tensor.data), {}};
    match(name, tensor, dtypes, axes, view.stride);
    add(name, tensor, false);
    return view;
  }

  /// An absent tensor gives a null view.
  template <int Rank>
  View<Rank> input(const char* name, const std::optional<Tensor>& tensor, DTypes dtypes,
                   const Axis (&axes)[Rank]) {
    return tensor ? input(name, *tensor, dtypes, axes) : View<Rank>{};
  }

  /// The tensor may be the very same view as any of `aliases`, tensors added before.
  template <int Rank>
  View<Rank> output(const char* name, const Tensor& tensor, DTypes dtypes, const Axis (&axes)[Rank],
                    Aliases aliases = {}) {
    View<Rank> view{static_cast<char*>(tensor.data), {}};
    match(name, tensor, dtypes, axes, view.stride);
    add(name, tensor, true, aliases);
    return view;
  }

  /// An output if `written`, else an input.
  template <int Rank>
  View<Rank> state(const char* name, const Tensor& tensor, bool written, const Axis (&axes)[Rank],
                   DTypes dtypes = float_dtypes) {
    return written ? output(name, tensor, dtypes, axes) : input(name, tensor, dtypes, axes);
  }

  Indices indices(const char* name, const Tensor& tensor, Axis rows, Axis columns = no_axis) {
    return {input(name, tensor, index_dtypes, {rows, columns}), size_of(tensor.dtype)};
  }

  Indices flags(const char* name, const Tensor& tensor, Axis rows) {
    return {input(name, tensor, flag_dtypes, {rows, no_axis}), size_of(tensor.dtype)};
  }

  Packing packing(const char* name, const Tensor& offsets, i64 tokens) {
    const i64 sequences = packed_sequences(name, offsets);
    return {indices(name, offsets, {"sequences + 1", sequences + 1}), tokens,
            static_cast<int>(sequences)};
  }

  /// accepted_token_indices, which goes with num_accepted_tokens.
  Path path(const std::optional<Tensor>& tensor, bool counted, Axis rows);

  Workspace workspace(const std::optional<Tensor>& tensor);

  /// For a tensor of any shape and dtype.
  void add(const char* name, const Tensor& tensor, bool written, Aliases aliases = {});

  [[nodiscard]] Device device() const { return entries_[0].tensor->device; }

 private:
  struct Entry {
    const char* name;
    const Tensor* tensor;
    bool written;
    std::intptr_t begin, end;  // Every byte it addresses lies in this range.
    bool dense;                // It addresses every byte of the range.
  };

  static void match(const char* name, const Tensor& tensor, DTypes dtypes,
                    std::span<const Axis> axes, i64* strides);

  std::array<Entry, 32> entries_;
  int count_ = 0;
};

}  // namespace plait
