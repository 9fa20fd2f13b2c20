// y[t] = silu(bias + weight . x[t - width + 1 ... t]), over packed sequences.
//
// Bound by memory: x is read once, but for the few inputs before each thread's own. A block owns a
// tile of the packed tokens whatever their sequences, so its loads wait for no offset. It leaves
// out each sequence's first width - 1 outputs. Those, and the sequence's states, belong to a block
// of the sequence's own, in which one thread reads a channel's initial state before it writes any.
#pragma once

#include "device/grid.cuh"
#include "ops/common/prefill/protocol.h"
#include "ops/conv/causal_conv1d_prefill/params.h"
#include "ops/conv/channel.cuh"

namespace plait::conv_prefill {

template <Config c>
PLAIT_INLINE void run_edges(const Params& p, int index, int channel) {
  conv::Taps<c.conv> taps;
  taps.set_addresses(p.filter, channel);
  taps.fetch();
  const prefill::Sequence sequence = prefill::sequence_of(p, index);
  if (!sequence.live) return;
  conv::PendingHistory<c.conv> initial;
  const i64* stride = p.initial.view.stride;
  if (sequence.initial != nullptr) initial.fetch(sequence.initial + channel * stride[1], stride[2]);
  const auto x = [&](int t) {
    return load_float<c.conv.input>(p.x.at(index, sequence.first + t, channel));
  };

  float first[c.conv.width - 1];
#pragma unroll
  for (int t = 0; t + 1 < c.conv.width; ++t) first[t] = t < sequence.length ? x(t) : 0;
  conv::History<c.conv> history = initial.value();
#pragma unroll
  for (int t = 0; t + 1 < c.conv.width; ++t) {
    if (t < sequence.length)
      store_float<c.conv.input>(p.out.at(index, sequence.first + t, channel),
                                taps(history, first[t]));
    history.push(first[t]);
  }

  int position = 0;
  prefill::walk(
      p, sequence, 0, sequence.length, sequence.length,
      [&](int /*token*/, int length) { position += length; },
      [&](char* slot, const prefill::Pool& pool) {
        history = initial.value();
#pragma unroll
        for (int back = c.conv.history; back > 0; --back) {
          if (back <= position) history.push(x(position - back));
        }
        history.store(slot + channel * pool.view.stride[1], pool.view.stride[2]);
      });
}

enum class Action : u8 { none, zero, convolve };

template <Config c>
PLAIT_INLINE Action action_of(const Params& p, int row, i64 token) {
  if (token >= p.packing.tokens) return Action::none;
  if (c.copying) return Action::convolve;
  if (p.packing.sequences == 0) return Action::zero;
  int index = row;
  for (int count = p.packing.offsets.bytes == 0 ? 1 : p.packing.sequences; count > 1;) {
    const int half = count / 2;
    index += p.packing.offset(index + half) <= token ? half : 0;
    count -= half;
  }
  const prefill::Sequence sequence = prefill::sequence_of(p, index);
  const i64 position = token - sequence.first;
  if (!sequence.live || position < 0 || position >= sequence.length) return Action::zero;
  return position + 1 < c.conv.width ? Action::none : Action::convolve;
}

template <Config c>
class ConvTile {
 public:
  PLAIT_INLINE ConvTile(const Params& p, int item)
      : p_(p), row_(p.tiles.quotient(item)), token_(p.tiles.remainder(item) * c.tile_tokens()) {}

  PLAIT_INLINE void run() {
    if constexpr (c.along_tokens) {
      run_along_tokens();
    } else {
      run_along_channels();
    }
  }

 private:
  static constexpr int width = c.conv.width, chunk = c.chunk(), size = size_of(c.conv.input);
  static constexpr DType input = c.conv.input;
  static constexpr int along = c.along_tokens ? 1 : 2;

  struct Memory {
    alignas(16) float taps[width + 1][c.tile_channels()];  ///< The last is the bias.
    alignas(16) Action actions[c.tile_tokens()];
  };
  static_assert(sizeof(Memory) <= c.shared_bytes());

  // Elements outside the tensor are zero.
  PLAIT_INLINE Chunk load(int token, int channel) const {
    return load(token, channel, p_.x.at(row_, token, channel));
  }

  PLAIT_INLINE Chunk load(int token, int channel, const char* from) const {
    const i64 left = c.along_tokens ? p_.packing.tokens - token : p_.filter.channels - channel;
    const bool inside = token >= 0 && token < p_.packing.tokens && channel < p_.filter.channels;
    const int count = inside ? static_cast<int>(lesser<i64>(left, chunk)) : 0;
    if constexpr (c.alignment > 0) return load_chunk<greater(c.alignment, 4)>(from, count * size);
    Chunk values{};
#pragma unroll
    for (int i = 0; i < chunk; ++i) {
      if (i < count)
        values.word[i * size / 4] |= load_bits<input>(from + i * p_.x.stride[along])
                                     << i * size % 4 * 8;
    }
    return values;
  }

  // `wanted(i)` says whether to write element i. `whole` is true only if it does of all.
  template <class Wanted>
  PLAIT_INLINE void store(char* to, const float (&y)[chunk], bool whole, Wanted wanted) const {
    if (c.alignment > 0 && whole)
      return store_chunk<greater(c.alignment, 4), true>(to, narrow<input>(y));
    if (c.alignment == 16 && !c.along_tokens) return;
#pragma unroll
    for (int i = 0; i < chunk; ++i) {
      if (wanted(i)) store_float<input>(to + i * p_.out.stride[along], y[i]);
    }
  }

  PLAIT_INLINE const Memory& stage() const {
    constexpr int turns = ceil_div(c.tile_channels(), c.threads());
    auto& memory = shared<Memory>();
    conv::Taps<c.conv> taps[turns];
    const auto for_channels = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < turns; ++i) {
        const int n = i * c.threads() + thread_id();
        if (n < c.tile_channels()) visit(taps[i], n);
      }
    };
    for_channels([&](auto& mine, int n) {
      mine.set_addresses(p_.filter, lesser(channel_ + n, p_.filter.channels - 1));
      mine.fetch();
    });
    issue_loads_now();
    for (int t = thread_id(); t < c.tile_tokens(); t += c.threads()) {
      memory.actions[t] = action_of<c>(p_, row_, i64{token_} + t);
    }
    for_channels([&](const auto& mine, int n) {
#pragma unroll
      for (int i = 0; i < width; ++i) memory.taps[i][n] = mine.weight(i);
      memory.taps[width][n] = mine.bias();
    });
    __syncthreads();
    return memory;
  }

  template <class Weight, class Input>
  static PLAIT_INLINE float result(Action action, Weight weight, Input x) {
    if (c.copying) return x(width - 1);
    const float y = conv::convolve<c.conv>(weight(width), weight, x);
    return action == Action::convolve ? y : 0;
  }

  static PLAIT_INLINE float element(const Chunk& values, int i) {
    return widen<input>(values.word[i * size / 4], i % (4 / size));
  }

  // Too few blocks fit to keep memory busy with their own loads, while they also work and store.
  PLAIT_INLINE void prefetch_ahead() const {
#pragma unroll
    for (int i = 0; i < c.tile_tokens(); i += c.threads() / 4) {
      const int token = token_ + p_.ahead + i + thread_id() / 4;
      const int channel = channel_ + thread_id() % 4 * 128 / size;
      if (c.alignment > 0 && p_.ahead > 0 && i + thread_id() / 4 < c.tile_tokens() &&
          token < p_.packing.tokens && channel < p_.filter.channels)
        prefetch_line(p_.x.at(row_, token, channel));
    }
  }

  // A lane has a chunk of channels, and a warp a run of tokens.
  PLAIT_INLINE void run_along_channels() const {
    const int first = warp_id() * c.run;
    const int n = lane_id() * chunk;
    Chunk x[width - 1 + c.run];
    const int earliest = token_ + first - (width - 1);
    const char* from = p_.x.at(row_, earliest, channel_ + n);
#pragma unroll
    for (int t = 0; t < width - 1 + c.run; ++t, from = pin_register(from + p_.x.stride[1]))
      x[t] = load(earliest + t, channel_ + n, from);
    prefetch_ahead();
    const Memory& memory = stage();

    float taps[width + 1][chunk];
#pragma unroll
    for (int i = 0; i < (width + 1) * chunk; ++i)
      taps[i / chunk][i % chunk] = memory.taps[i / chunk][n + i % chunk];
    const int left = p_.filter.channels - (channel_ + n);
    char* to = p_.out.at(row_, token_ + first, channel_ + n);
#pragma unroll
    for (int t = 0; t < c.run; ++t) {
      const Action action = memory.actions[first + t];
      float y[chunk];
#pragma unroll
      for (int j = 0; j < chunk; ++j) {
        y[j] = result(
            action, [&](int i) { return taps[i][j]; }, [&](int i) { return element(x[t + i], j); });
      }
      const int count = action == Action::none ? 0 : left;
      store(to, y, count >= chunk, [&](int j) { return j < count; });
      to = pin_register(to + p_.out.stride[1]);
    }
  }

  // A lane has a chunk of tokens, and a warp a run of channels.
  PLAIT_INLINE void run_along_tokens() const {
    constexpr int before = ceil_div(width - 1, chunk);
    const int first = lane_id() * chunk;
    const int n = warp_id() * c.run;
    Chunk x[c.run][before + 1];
#pragma unroll
    for (int r = 0; r < c.run; ++r) {
#pragma unroll
      for (int k = 0; k <= before; ++k)
        x[r][k] = load(token_ + first + (k - before) * chunk, channel_ + n + r);
    }
    const Memory& memory = stage();

    Action actions[chunk];
    bool whole = true;
#pragma unroll
    for (int t = 0; t < chunk; ++t) {
      actions[t] = memory.actions[first + t];
      whole = whole && actions[t] != Action::none;
    }
#pragma unroll
    for (int r = 0; r < c.run; ++r) {
      if (channel_ + n + r >= p_.filter.channels) break;
      float y[chunk];
#pragma unroll
      for (int t = 0; t < chunk; ++t) {
        y[t] = result(
            actions[t], [&](int i) { return memory.taps[i][n + r]; },
            [&](int i) {
              const int at = before * chunk + t - (width - 1) + i;
              return element(x[r][at / chunk], at % chunk);
            });
      }
      store(p_.out.at(row_, token_ + first, channel_ + n + r), y, whole,
            [&](int t) { return actions[t] != Action::none; });
    }
  }

  const Params& p_;
  int row_, token_;
  int channel_ = static_cast<int>(grid_across()) * c.tile_channels();
};

template <Config c>
PLAIT_INLINE void tiled(const Params& p) {
  wait_for_previous_kernel();
  if (p.dependent) release_next_kernel();
  const int item = grid_item();
  if (item >= p.items) return;
  if (item >= p.packing.sequences) return ConvTile<c>(p, item - p.packing.sequences).run();
  const int first = static_cast<int>(grid_across()) * c.tile_channels();
  const int end = c.copying ? 0 : lesser(first + c.tile_channels(), p.filter.channels);
#pragma unroll 1
  for (int channel = first + thread_id(); channel < end; channel += c.threads())
    run_edges<c>(p, item, channel);
}

}  // namespace plait::conv_prefill
