#include "core/checks.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <limits>
#include <vector>

#include "core/overlap.h"

namespace plait {
namespace {

std::string list_text(const std::array<i64, Tensor::max_rank>& values, int rank) {
  return concat('[', join(std::span(values.data(), rank), std::identity{}), ']');
}

[[noreturn, gnu::cold]] void wrong_dtype(const char* name, DType dtype, DTypes allowed) {
  std::vector<DType> distinct(allowed);
  distinct.erase(std::unique(distinct.begin(), distinct.end()), distinct.end());
  const auto format = [](DType each) { return to_string(each); };
  fail<TypeError>(name, " has dtype ", to_string(dtype), "; expected ",
                  join(distinct, format, " or "));
}

[[noreturn, gnu::cold]] void wrong_shape(const char* name, const Tensor& tensor,
                                         std::span<const Axis> axes) {
  std::vector<Axis> present;
  std::copy_if(axes.begin(), axes.end(), std::back_inserter(present),
               [](const Axis& axis) { return axis.present; });
  const auto format = [](const Axis& axis) { return concat(axis.name, '=', axis.size); };
  fail<ValueError>(name, " has shape ", shape_text(tensor), "; expected [", join(present, format),
                   ']');
}

void require_valid_rank(const char* name, const Tensor& tensor) {
  require_size(name, "rank", tensor.rank, 0, Tensor::max_rank);
}

// True if each axis steps over all the finer ones, so that no two elements share an address.
bool elements_are_distinct(const Tensor& tensor) {
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const i64 stride = std::abs(tensor.strides[axis]);
    i64 reach = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      const i64 step = std::abs(tensor.strides[other]);
      if (other != axis && step <= stride) reach += step * (tensor.shape[other] - 1);
    }
    if (stride <= reach) return false;
  }
  return true;
}

bool same_view(const Tensor& a, const Tensor& b) {
  bool same = a.data == b.data && a.dtype == b.dtype && a.rank == b.rank;
  for (int axis = 0; same && axis < a.rank; ++axis) {
    same = a.shape[axis] == b.shape[axis] &&
           (a.shape[axis] == 1 || a.strides[axis] == b.strides[axis]);
  }
  return same;
}

}  // namespace

std::string shape_text(const Tensor& tensor) { return list_text(tensor.shape, tensor.rank); }

bool is_empty(const Tensor& tensor) {
  const auto* end = tensor.shape.begin() + tensor.rank;
  return std::find(tensor.shape.begin(), end, 0) != end;
}

void require_rank(const char* name, const Tensor& tensor, int low, int high, const char* expected) {
  if (tensor.rank >= low && tensor.rank <= high) return;
  require_valid_rank(name, tensor);
  fail<ValueError>(name, " has shape ", shape_text(tensor), "; expected ", expected);
}

void require_size(const char* name, const char* what, i64 size, i64 low, i64 high) {
  if (size < low || size > high) {
    fail<ValueError>(name, " has ", what, ' ', size, "; expected ", low, " to ", high);
  }
}

void require_value(const char* name, i64 value, i64 low, i64 high) {
  if (value < low || value > high)
    fail<ValueError>(name, " is ", value, "; expected ", low, " to ", high);
}

i64 packed_sequences(const char* name, const Tensor& offsets) {
  require_rank(name, offsets, 1, 1, "[sequences + 1]");
  require_size(name, "length", offsets.shape[0], 1, max_batch + 1);
  return offsets.shape[0] - 1;
}

void require_contiguous_lines(const char* name, const Tensor& tensor, bool transposed) {
  const int axis = tensor.rank - (transposed ? 2 : 1);
  if (tensor.shape[axis] > 1 && tensor.strides[axis] != 1 && !is_empty(tensor)) {
    fail<ValueError>(name, " has strides ", list_text(tensor.strides, tensor.rank),
                     "; expected stride 1 on its last axis",
                     transposed ? " but one, as the call's other states have" : "");
  }
}

void require_contiguous_rows(const char* name, const Tensor& tensor) {
  require_contiguous_lines(name, tensor, false);
}

void require_companion(const char* name, bool given, const char* companion, bool companion_given) {
  if (given && !companion_given) {
    fail<ValueError>(name, " was given without ", companion, "; pass both, or leave ", name,
                     " out");
  }
}

int check_max_query_len(const std::optional<i64>& value, const char* offsets, bool packed) {
  require_companion("max_query_len", value.has_value(), offsets, packed);
  if (value && *value < 1) {
    fail<ValueError>("max_query_len is ", *value, "; expected at least 1, or none");
  }
  return static_cast<int>(lesser<i64>(value.value_or(0), std::numeric_limits<int>::max()));
}

void require_only_one(const char* name, bool given, const char* other, bool other_given) {
  if (given && other_given) {
    fail<ValueError>(name, " was given with ", other, "; pass one or the other");
  }
}

float require_positive(const char* name, double value) {
  using Limits = std::numeric_limits<float>;
  if (!(value >= Limits::min() && value <= Limits::max())) {
    fail<ValueError>(name, " is ", value, "; expected a positive number in float32's range");
  }
  return static_cast<float>(value);
}

int choose(const char* name, std::string_view value, std::span<const char* const> choices) {
  const auto found = std::find(choices.begin(), choices.end(), value);
  if (found == choices.end()) {
    const auto quote = [](const char* choice) { return concat('\'', choice, '\''); };
    fail<ValueError>(name, " is '", value, "'; expected ", join(choices, quote, " or "));
  }
  return static_cast<int>(found - choices.begin());
}

void Checker::match(const char* name, const Tensor& tensor, DTypes dtypes,
                    std::span<const Axis> axes, i64* strides) {
  if (std::find(dtypes.begin(), dtypes.end(), tensor.dtype) == dtypes.end()) {
    wrong_dtype(name, tensor.dtype, dtypes);
  }
  require_valid_rank(name, tensor);
  const i64 bytes = size_of(tensor.dtype);
  int next = 0;
  for (const Axis& axis : axes) {
    if (axis.present && (next == tensor.rank || tensor.shape[next] != axis.size)) {
      wrong_shape(name, tensor, axes);
    }
    *strides++ = axis.present && axis.size > 1 ? tensor.strides[next] * bytes : 0;
    next += axis.present ? 1 : 0;
  }
  if (next != tensor.rank) wrong_shape(name, tensor, axes);
}

Path Checker::path(const std::optional<Tensor>& tensor, bool counted, Axis rows) {
  if (!tensor) return {};
  const char* name = "accepted_token_indices";
  require_companion(name, true, "num_accepted_tokens", counted);
  require_rank(name, *tensor, 2, 2, "[batch, T]");
  require_size(name, "T", tensor->shape[1], 1, 16);
  return {indices(name, *tensor, rows, {"T", tensor->shape[1]}),
          static_cast<int>(tensor->shape[1])};
}

Workspace Checker::workspace(const std::optional<Tensor>& tensor) {
  if (!tensor) return {};
  require_rank("workspace", *tensor, 1, 1, "[bytes]");
  const View<1> view = output("workspace", *tensor, {DType::uint8}, {{"bytes", tensor->shape[0]}});
  require_contiguous_rows("workspace", *tensor);
  if (reinterpret_cast<std::uintptr_t>(view.data) % 16 != 0) {
    fail<ValueError>("workspace has address ", tensor->data, "; expected a multiple of 16");
  }
  return {view.data, tensor->shape[0]};
}

void Checker::add(const char* name, const Tensor& tensor, bool written, Aliases aliases) {
  if (count_ > 0 && tensor.device != device()) {
    fail<ValueError>(name, " is on ", to_string(tensor.device), "; expected ", to_string(device()),
                     ", where ", entries_[0].name, " is");
  }
  const i64 bytes = size_of(tensor.dtype);
  if (bytes == 0) fail<TypeError>(name, " has no dtype; expected a tensor");

  const auto address = reinterpret_cast<std::intptr_t>(tensor.data);
  Entry entry{name, &tensor, written, address, address + bytes, false};
  i64 distinct_bytes = bytes;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const i64 size = tensor.shape[axis];
    if (size < 0) fail<ValueError>(name, " has shape ", shape_text(tensor), "; no size may be < 0");
    const i64 reach = (size - 1) * tensor.strides[axis] * bytes;
    (reach < 0 ? entry.begin : entry.end) += reach;
    if (reach != 0 || size == 0) distinct_bytes *= size;
  }
  entry.dense = distinct_bytes == entry.end - entry.begin;

  if (distinct_bytes == 0) {
    entry.begin = entry.end = 0;
  } else if (address == 0 || (address & (bytes - 1)) != 0) {
    fail<ValueError>(name, " has address ", tensor.data, "; expected a non-null multiple of ",
                     bytes);
  } else if (written && !elements_are_distinct(tensor)) {
    fail<ValueError>(name, " has shape ", shape_text(tensor), " and strides ",
                     list_text(tensor.strides, tensor.rank),
                     "; it is written, so it may not broadcast or overlap itself");
  }

  // Interleaved views share a range but no byte.
  for (const Entry& other : std::span(entries_.data(), count_)) {
    if (entry.end <= other.begin || other.end <= entry.begin) continue;
    if (!written && !other.written) continue;
    const bool may_alias = std::find(aliases.begin(), aliases.end(), other.tensor) != aliases.end();
    if (may_alias && same_view(tensor, *other.tensor)) continue;
    if (entry.begin == other.begin || (entry.dense && other.dense) ||
        share_a_byte(tensor, *other.tensor)) {
      fail<ValueError>(name, " overlaps ", other.name, "; ", written ? name : other.name,
                       " is written, so it needs memory of its own");
    }
  }
  entries_.at(count_++) = entry;
}

}  // namespace plait
