// The convolution of a step with a log (logged.cuh). A thread takes a few neighbouring channels of
// B, of C or of its block's rows, for every token.
#pragma once

#include "ops/pool/layer_step/block.cuh"

namespace plait::pool::step {

template <auto c>
class Channels {
 public:
  static constexpr int count = c.conv_channels;
  static constexpr int items = c.conv_items();

  PLAIT_INLINE Channels(const Block<c>& b, int item)
      : item_(item * count),
        is_row_(item_ >= 2 * c.columns()),
        is_key_(item_ < c.columns()),
        index_(item_ - (is_row_ ? 2 * c.columns() : (is_key_ ? 0 : c.columns()))),
        in_range_(item < items),
        exists_(in_range_ &&
                (is_row_ ? b.exists(index_) : c.dstate == c.columns() || index_ < c.dstate)) {}

  PLAIT_INLINE void fetch_weights(const Block<c>& b) {
    const Weights& w = b.p.weights;
    if (!exists_) return;
    if constexpr (c.aligned) {
      weights_.fetch(w.conv.data + i64{channel(b)} * c.width() * size_of(c.conv_weight));
    } else {
      weights_.gather(w.conv.at(channel(b)), w.conv.stride[1]);
    }
    bias_.fetch(c.aligned ? w.conv_bias.data + i64{channel(b)} * size_of(c.conv_bias)
                          : w.conv_bias.at(channel(b)));
  }

  PLAIT_INLINE void fetch_past(const Block<c>& b) {
    if (!exists_) return;
    if (b.cursor.in_ring) {
#pragma unroll
      for (int i = 0; i < c.history; ++i) inputs_[i].fetch(ring(b, i));
      return;
    }
    const i64* stride = b.p.strides.window;
#pragma unroll
    for (int i = 0; i < c.history; ++i) {
      Elements<c.window, count> stored;
      stored.gather(b.memory.window + channel(b) * stride[1] + i * stride[2], stride[1]);
      float values[count];
#pragma unroll
      for (int j = 0; j < count; ++j) values[j] = stored[j];
      inputs_[i] = Input::of(values);
    }
  }

  PLAIT_INLINE void fetch_tokens(const Block<c>& b) {
    const Inputs& in = b.p.inputs;
    if (!exists_) return;
    // B, C and x are parts of one tensor, so they differ only in where they start.
    char* vector = is_key_ ? in.B.data : in.C.data;
    const i64 between_groups = is_row_ ? in.x.stride[2] : in.B.stride[2];
    const View<3> part{is_row_ ? in.x.data : vector,
                       {in.x.stride[0], in.x.stride[1], between_groups}};
    const char* address = b.input(part, 0, in_group(b));
#pragma unroll
    for (int t = 0; t < c.tokens; ++t, address += in.x.stride[1]) {
      if (b.has_token(t)) inputs_[c.history + t].fetch(address);
    }
  }

  /// Writes the results to shared memory, and appends the inputs and the keys to the log.
  PLAIT_INLINE void run(const Block<c>& b) {
    if (!in_range_) return;
    weights_.pin();
    bias_.pin();
#pragma unroll
    for (Input& input : inputs_) input.pin();
    const bool owned = exists_ && (is_row_ || b.leads_group());
    if (owned && !b.cursor.in_ring) {
#pragma unroll
      for (int i = 0; i < c.history; ++i) inputs_[i].store(ring(b, i));
    }
#pragma unroll
    for (int t = 0; t < c.tokens; ++t) {
      if (!b.has_token(t)) break;
      if (owned) inputs_[c.history + t].store(ring(b, c.history + b.rank(t)));
      write(b, t, convolved(b, t));
    }
  }

 private:
  using Input = Elements<c.input, count>;

  PLAIT_INLINE u32 in_group(const Block<c>& b) const {
    return is_row_ ? b.group_row(index_) : index_;
  }

  PLAIT_INLINE u32 channel(const Block<c>& b) const {
    const auto first = [&](Part part) {
      return first_channel(c, b.p.groups, static_cast<int>(b.group), part);
    };
    const int vector = is_key_ ? first(Part::B) : first(Part::C);
    return (is_row_ ? first(Part::x) : vector) + in_group(b);
  }

  PLAIT_INLINE char* ring(const Block<c>& b, int column) const {
    const u32 in_column = item_ + (is_row_ ? b.logged_row(0) : 0);
    return b.log(b.cursor.column_at(c, column) + in_column * size_of(c.input));
  }

  PLAIT_INLINE Input convolved(const Block<c>& b, int token) const {
    float sums[count];
#pragma unroll
    for (int j = 0; j < count; ++j) sums[j] = bias_[j];
    int from = token;
#pragma unroll
    for (int i = c.history; i >= 0; --i, from = b.drafts.parent(c.tree, from)) {
      Input tap = inputs_[c.history + (c.tree ? 0 : from)];
#pragma unroll
      for (int other = i - c.history; c.tree && other <= token + i - c.history; ++other) {
        if (other == from) tap = inputs_[c.history + other];
      }
#pragma unroll
      for (int j = 0; j < count; ++j) sums[j] = fmaf(weights_[j * c.width() + i], tap[j], sums[j]);
    }
#pragma unroll
    for (float& sum : sums) sum = c.silu ? silu(sum) : sum;
    return Input::of(sums);
  }

  PLAIT_INLINE void write(const Block<c>& b, int token, const Input& result) const {
    float values[count];
#pragma unroll
    for (int j = 0; j < count; ++j) values[j] = result[j];
    if (is_row_) return Floats<count>::of(values).write(&b.shared.x[token][index_]);
    const auto write_part = [&](int part, const auto& elements) {
      elements.write(&b.shared.probing.vectors[part][(is_key_ ? c.tokens : 0) + token][index_]);
      if (is_key_ && b.leads_group())
        elements.store(b.appended(token, 2 * index_) + b.layout().key_at(part));
    };
    if constexpr (c.input == bf16) {
      write_part(0, result);
    } else {
      for_parts<bf16, c.key_parts()>(values, write_part);
    }
  }

  int item_;
  bool is_row_, is_key_;
  int index_;  ///< Among the block's rows, or in B or C.
  bool in_range_, exists_;
  Elements<c.conv_weight, count * c.width()> weights_;
  Elements<c.conv_bias, count> bias_;
  Input inputs_[c.history + c.tokens];
};

/// A thread's first channels are fetched ahead. Any more wait their turn, to spare registers.
template <auto c>
class Convolution {
 public:
  PLAIT_INLINE explicit Convolution(const Block<c>& b)
      : first_(b, thread_id()), second_(b, ahead > 1 ? c.threads() + thread_id() : items) {}

  template <class Visit>
  PLAIT_INLINE void for_fetched(Visit visit) {
    visit(first_);
    if constexpr (ahead > 1) visit(second_);
  }

  PLAIT_INLINE void run(const Block<c>& b) {
    for_fetched([&](Channels<c>& channels) { channels.run(b); });
    if constexpr (ahead * c.threads() < items) {
#pragma unroll 1
      for (int item = ahead * c.threads() + thread_id(); item < items; item += c.threads()) {
        Channels<c> channels(b, item);
        channels.fetch_weights(b);
        channels.fetch_tokens(b);
        channels.fetch_past(b);
        channels.run(b);
      }
    }
  }

 private:
  static constexpr int items = Channels<c>::items;
  static constexpr int ahead = items > c.threads() && c.tokens <= 4 ? 2 : 1;

  Channels<c> first_, second_;
};

}  // namespace plait::pool::step
