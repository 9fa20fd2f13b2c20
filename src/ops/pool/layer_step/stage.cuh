// Brings a block's state, log and small operands into shared memory (logged.cuh).
#pragma once

#include "device/async_copy.cuh"
#include "device/bulk_copy.cuh"
#include "ops/pool/layer_step/block.cuh"

namespace plait::pool::step {

template <auto c>
PLAIT_INLINE void init_barriers(const Block<c>& b) {
  if constexpr (c.bulk || c.norm_blocks > 1) {
    if (thread_id() != 0) return;
    b.shared.state_loaded.init(1);
    b.shared.squares_sent.init(1);
    fence_barrier_init();
  }
}

template <auto c>
PLAIT_INLINE void request_state(const Block<c>& b) {
  Shared<c>& s = b.shared;
  if constexpr (c.bulk) {
    const int bytes = lesser(c.part_rows(), b.rows_from(0)) * c.row_bytes();
    if (threadIdx.x != 0) return;
    s.state_loaded.arrive_expect_tx(c.block_heads * bytes);
#pragma unroll
    for (int head = 0; head < c.block_heads; ++head) {
      bulk_load_streaming(s.state[head * c.part_rows()], b.state_row(head, b.first_channel), bytes,
                          s.state_loaded);
    }
  } else {
    constexpr int chunks = c.row_bytes() / 16;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < c.block_rows() * chunks; i += c.threads()) {
      const u32 row = i / chunks;
      const int offset = static_cast<int>(i % chunks) * 16;
      copy_chunk<c.alignment>(shared_address(&s.state[row][offset]),
                              b.state_row(b.head_of(row), b.channel_of(row)) + offset,
                              b.exists(row) ? c.dstate * size_of(c.state) - offset : 0,
                              b.memory.state);
    }
  }
}

/// Entries that are not live become zero. Eight neighbouring threads take each.
template <auto c>
PLAIT_INLINE void request_log(const Block<c>& b) {
  Shared<c>& s = b.shared;
  const u32 member = threadIdx.x % 8;
  for_turns<most_entries, c.threads() / 8>(threadIdx.x / 8, [&](int /*turn*/, int e) {
    const bool live = e < b.cursor.count;
    const char* entry = b.entry(e < c.length ? e : 0, 16 * member);
    const auto copy = [&](const void* to, const char* from) {
      return [=, first = shared_address(to) + 16 * member](int turn, int /*chunk*/) {
        copy_chunk<16>(first + 128 * turn, from + 128L * turn, live ? 16 : 0, from + 128L * turn);
      };
    };
#pragma unroll
    for (int part = 0; part < c.key_parts(); ++part)
      for_turns<c.columns() / 8, 8>(member, copy(s.keys[part][e], entry + b.layout().key_at(part)));
    if constexpr (c.per_channel)
      for_turns<c.gate_bytes() / 16, 8>(member, copy(s.log_decays[e], entry + b.gate_at(0)));
#pragma unroll
    for (int part = 0; part < c.value_parts(); ++part) {
      for_turns<c.block_rows() / 8, 8>(
          member,
          copy(s.values[part][e], entry + 2L * b.logged_row(0) + b.layout().value_at(part)));
    }
  });
}

/// A fold reads the low plane from L2.
template <auto c>
PLAIT_INLINE void prefetch_low_plane(const Block<c>& b) {
  constexpr int lines = c.row_bytes() / 128;
  for_turns<c.block_rows() * lines, c.threads()>(threadIdx.x, [&](int /*turn*/, u32 i) {
    const u32 row = i / lines;
    if (b.exists(row))
      prefetch_line(b.state_row(b.head_of(row), c.head_dim + b.channel_of(row)) + i % lines * 128);
  });
}

/// An element for each row, of which a row's lies at `address(row)`.
template <DType dtype, auto c, class Address>
PLAIT_INLINE void request_by_row(const Block<c>& b, char* to, u32 worker, Address address) {
  constexpr int size = size_of(dtype);
  constexpr int alignment = c.aligned ? 4 * size : size;
  for_turns<c.block_rows() * size / 16, c.threads()>(worker, [&](int /*turn*/, int chunk) {
    const u32 row = chunk * 16 / size;
    const int bytes = c.head_dim % tile_rows == 0 ? 16 : b.rows_from(row) * size;
    copy_chunk<alignment>(shared_address(to + 16L * chunk), address(row), bytes, b.memory.log);
  });
}

/// z and the norm's weights.
template <auto c>
PLAIT_INLINE void request_factors(const Block<c>& b) {
  if constexpr (c.norm_blocks > 0 && c.norm.gated) {
#pragma unroll
    for (int t = 0; t < c.tokens; ++t) {
      const u32 worker = ((threadIdx.x + (t + 1) * warp_size) % c.threads());
      if (!b.has_token(t)) break;
      request_by_row<c.input>(b, b.shared.z[t], worker,
                              [&](u32 row) { return b.input(b.p.inputs.z, t, b.group_row(row)); });
    }
  }
  if constexpr (c.norm_blocks > 0 && c.norm.normed) {
    request_by_row<c.norm.weight>(b, b.shared.norm_weights, threadIdx.x, [&](u32 row) {
      const u32 index = b.layer_row(row);
      return b.p.weights.norm.at(index / c.norm.size) +
             i64{index % c.norm.size} * size_of(c.norm.weight);
    });
  }
}

/// The state's scales, and D. They pass through registers, as they may have any alignment.
template <auto c>
class Scales {
 public:
  PLAIT_INLINE void fetch(const Block<c>& b) {
    for_rows([&](int turn, int row) {
      if (!b.exists(row)) return;
      rows_[turn].fetch(b.scale(b.head_of(row), b.channel_of(row)));
      D_[turn].fetch(b.p.weights.D.at(b.layer_head(b.head_of(row)), b.channel_of(row)));
    });
    for_columns([&](int turn, int head, int n) {
      if (c.dstate == c.columns() || n < c.dstate)
        columns_[turn].fetch(b.scale(head, c.head_dim + n));
    });
  }

  PLAIT_INLINE void write(const Block<c>& b) {
    Shared<c>& s = b.shared;
    if (threadIdx.x == 0) {
      s.state_address = b.memory.state;
      s.scales_address = b.memory.scales;
    }
    for_rows([&](int turn, int row) {
      rows_[turn].pin();
      D_[turn].pin();
      if constexpr (c.scaled()) s.row_scales[row] = rows_[turn][0];
      if constexpr (c.D != DType::none) s.D[row] = D_[turn][0];
    });
    for_columns([&](int turn, int head, int n) {
      columns_[turn].pin();
      s.column_factors[head][n] = c.planes ? columns_[turn][0] : 1;
    });
  }

 private:
  static constexpr int column_count = c.by_column() ? c.block_heads * c.columns() : 0;

  template <class Visit>
  static PLAIT_INLINE void for_rows(Visit visit) {
    for_turns<c.block_rows(), c.threads()>(threadIdx.x, visit);
  }

  template <class Visit>
  static PLAIT_INLINE void for_columns(Visit visit) {
    for_turns<column_count, c.threads()>(
        threadIdx.x, [&](int turn, u32 i) { visit(turn, i / c.columns(), i % c.columns()); });
  }

  Elements<only_if(c.scaled(), c.scale_dtype()), 1> rows_[ceil_div(c.block_rows(), c.threads())];
  Elements<c.D, 1> D_[ceil_div(c.block_rows(), c.threads())];
  Elements<only_if(c.planes, bf16), 1> columns_[greater(ceil_div(column_count, c.threads()), 1)];
};

}  // namespace plait::pool::step
