// The inputs and outputs of a fused layer's step, in place of step::DirectIo: x, B and C come
// through the convolution, and in a cluster the outputs go to its first block.
//
// Values are rounded to the inputs' dtype wherever separate calls would store them, so the bits are
// those of the separate calls.
#pragma once

#include "device/bulk_copy.cuh"
#include "device/cluster.cuh"
#include "ops/common/layer/finish.cuh"
#include "ops/common/step/operands.cuh"

namespace plait::layer {

template <auto c, bool clustered = c.clustered>
struct Exchange {};

template <auto c>
struct Exchange<c, true> {
  struct alignas(8) Factors {
    float gate, weight;
  };

  /// In the first block only. All of it having come shows that every block has read its windows.
  alignas(16) typename norm::Team<c.norm>::Term group_outputs[c.tokens][c.group_rows()];
  Factors factors[c.tokens][c.block_rows()];
  float sums[warp_size];
  Barrier filled;
};

template <auto c, class P>
class FusedIo {
  using Block = step::Block<c>;
  using StagingPass = step::StagingPass<c>;
  using Term = typename norm::Team<c.norm>::Term;

 public:
  using Shared = Exchange<c>;
  static constexpr bool multi_pass = false;

  PLAIT_INLINE void start(Shared& shared) {
    if constexpr (exchanges) {
      if (thread_id() == 0) {
        shared.filled.init(1);
        fence_barrier_init();
      }
      arrive_in_cluster();
    }
  }

  PLAIT_INLINE void read_slot(const P& p, int sequence) {
    if (c.accepted) indices_ = conv::read_indices(c, p, sequence);
  }

  PLAIT_INLINE i64 filter_slot(const P& p, int sequence, i64 slot) {
    source_ = c.accepted ? conv::source_of(c, p, p.pool, sequence, indices_)
                         : conv::Source{slot, p.pool.state.at(slot), 0};
    return source_.slot == no_slot ? no_slot : slot;
  }

  PLAIT_INLINE void request(const P& p, const Block& block) {
    for_channels(block, [&](ChannelLoads& loads, const Item& item) {
      loads.inputs.fetch_past(p.pool, source_, input_of(p, block, item).channel);
    });
  }

  PLAIT_INLINE void set_addresses(const P& p, const Block& block, const StagingPass& pass) {
    const step::Tokens& tokens = pass.tokens;
    for_channels(block, [&](ChannelLoads& loads, const Item& item) {
      const Input input = input_of(p, block, item);
      loads.taps.set_addresses(p.filter, input.channel);
      loads.inputs.set_addresses(input.first + tokens.first * p.x.stride[1], p.x.stride[1],
                                 tokens.count);
    });
    for_factors(block, tokens, [&](Factors& factors, int token, int /*in_block*/, int row) {
      const char* weight =
          p.norm_weight.at(row / c.norm.size) + i64{row % c.norm.size} * size_of(c.norm.weight);
      factors = {{gate_at(c, p, block.sequence, tokens.first + token, row)}, {weight}};
    });
  }

  template <class Each>
  PLAIT_INLINE void for_operands(const P& p, const StagingPass& pass, Each each) {
    const Block block;
    for_channels(
        block, [&](ChannelLoads& loads, const Item& /*item*/) { each(loads.inputs, loads.taps); });
    for_factors(block, pass.tokens,
                [&](Factors& factors, auto...) { each(factors.z, factors.weight); });
    TargetsRead read{targets_, p, block.sequence, pass.tokens.count};
    each(read);
  }

  template <class Staged>
  PLAIT_INLINE void store_staged(const P& p, const Block& block, const StagingPass& pass,
                                 Staged& staged) {
    for_channels(block, [&](ChannelLoads& loads, const Item& item) {
      const auto walk = [&]<bool keeps>(auto put) {
        loads.inputs.template walk<keeps>(p, p.pool, source_, targets_,
                                          input_of(p, block, item).channel,
                                          [&](int token, const auto& past, float x) {
                                            put(token, rounded_to<c.input>(loads.taps(past, x)));
                                          });
      };
      if (!item.is_row) {
        return walk.template operator()<false>(
            [&](int token, float y) { staged.vectors[token][item.which][item.n] = y; });
      }
      walk.template operator()<true>([&](int token, float y) {
        staged.rows[token][item.in_block].x = y;
        staged.outputs[token][item.in_block] =
            output_of(p, block, pass.tokens, token, item.n, staged.io);
      });
    });
    if constexpr (c.padded_dstate() != c.dstate) {
      constexpr int spare = c.padded_dstate() - c.dstate;
      for (int i = thread_id(); i < c.tokens * 2 * spare; i += c.threads()) {
        staged.vectors[i / spare / 2][i / spare % 2][c.dstate + i % spare] = 0;
      }
    }
    if constexpr (c.clustered) {
      for_factors(block, pass.tokens,
                  [&](const Factors& factors, int token, int in_block, int /*row*/) {
                    staged.io.factors[token][in_block] = {c.norm.rule().gate(factors.z.value()),
                                                          factors.weight.value()};
                  });
      if (exchanges) wait_for_cluster();
    }
  }

  template <class Staged>
  static PLAIT_INLINE void emit(const Staged& staged, int token, int row, float y) {
    char* output = staged.outputs[token][row];
    if constexpr (c.clustered) {
      const auto [gate, weight] = staged.io.factors[token][row];
      const Term term = Term::of(rounded_to<c.input>(y), gate, weight);
      if constexpr (exchanges) {
        send_pair(static_cast<u32>(reinterpret_cast<u64>(output)), term.value, term.weighted,
                  address_in_block(&staged.io.filled, 0));
      } else {
        *reinterpret_cast<Term*>(output) = term;
      }
    } else {
      store_float<c.input>(output, y);
    }
  }

  PLAIT_INLINE void finish(const P& p, const Block& block, const step::Tokens& tokens,
                           Shared& shared) {
    if constexpr (c.clustered) {
      if (block.first_tile != 0) return;
      if (exchanges && thread_id() == 0)
        shared.filled.arrive_expect_tx(tokens.count * c.group_rows() *
                                       static_cast<int>(sizeof(Term)));
      SharedWindows<c> windows;
      windows.fetch(p, block.sequence, block.group, tokens, source_);
      issue_loads_now();
      if (exchanges) shared.filled.wait(0);
      if (!exchanges) __syncthreads();
#pragma unroll 1
      for (int round = 0; NormItem<c>::in_use(round, tokens.count); ++round) {
        const NormItem<c> item(round, tokens.count);
        if (c.norm.lanes <= warp_size && !__any_sync(whole_warp, item.live)) break;
        if (c.norm.lanes > warp_size && round > 0) __syncthreads();
        norm::Team<c.norm> team(item.live);
        team.take(&shared.group_outputs[item.token][item.row]);
        team.finish(item.out(p, block.sequence, tokens, block.group), p.eps, shared.sums);
      }
      windows.store(p, block.sequence, block.group, source_, targets_);
    }
  }

 private:
  struct ChannelLoads {
    conv::Channel<c, c.conv> inputs;
    conv::Taps<c.conv> taps;
  };
  struct Factors {
    Pending<only_if(c.norm.gated, c.input)> z;
    Pending<c.norm.weight> weight;
  };
  /// Element `n` of B or C; or the block's row `in_block`, which is row `n` of all the heads.
  struct Item {
    bool is_row;
    int which, n, in_block;
  };
  /// Indices are never prefetched, since they may be read only after the wait.
  struct TargetsRead {
    conv::Targets& targets;
    const P& p;
    int sequence, count;

    static PLAIT_INLINE void prefetch() {}
    PLAIT_INLINE void fetch() { targets.read(c, p, sequence, count); }
  };

  /// A cluster of one block may not use the instructions that reach other blocks.
  static constexpr bool exchanges = c.clustered && c.group_blocks() > 1;
  static constexpr int vector_turns = ceil_div(2 * c.dstate, c.threads());
  static constexpr int row_turns = ceil_div(c.block_rows(), c.threads());
  static constexpr int factor_turns = ceil_div(c.tokens * c.block_rows(), c.threads());

  template <class Visit>
  PLAIT_INLINE void for_channels(const Block& block, Visit visit) {
    __builtin_assume(threadIdx.x < c.threads());
#pragma unroll
    for (int i = 0; i < vector_turns; ++i) {
      const u32 item = i * c.threads() + threadIdx.x;
      if (item < 2 * c.dstate)
        visit(vectors_[i],
              Item{false, static_cast<int>(item / c.dstate), static_cast<int>(item % c.dstate), 0});
    }
#pragma unroll
    for (int i = 0; i < row_turns; ++i) {
      const int row = i * c.threads() + thread_id();
      const step::Place place = block.place(row);
      if (row < c.block_rows() && place.rows > 0)
        visit(rows_[i], Item{true, 0, place.head * c.head_dim + place.channel, row});
    }
  }

  // Calls `visit(factors, token, row in the block, row of all the heads)`. The last warps come
  // first.
  template <class Visit>
  PLAIT_INLINE void for_factors(const Block& block, const step::Tokens& tokens, Visit visit) {
#pragma unroll
    for (int i = 0; c.clustered && i < factor_turns; ++i) {
      const u32 item = i * c.threads() + (c.threads() - 1 - threadIdx.x);
      const auto token = static_cast<int>(item / c.block_rows());
      const auto row = static_cast<int>(item % c.block_rows());
      const step::Place place = block.place(row);
      if (token < tokens.count && place.rows > 0)
        visit(factors_[i], token, row, place.head * c.head_dim + place.channel);
    }
  }

  static PLAIT_INLINE Input input_of(const P& p, const Block& block, const Item& item) {
    return item.is_row ? row_input(c, p, block.sequence, block.group, item.n)
                       : vector_input(c, p, block.sequence, block.group, item.which, item.n);
  }

  static PLAIT_INLINE char* output_of(const P& p, const Block& block, const step::Tokens& tokens,
                                      int token, int row, Shared& shared) {
    if constexpr (c.clustered) {
      Term* term = &shared.group_outputs[token][row - block.group * c.group_rows()];
      if (!exchanges) return reinterpret_cast<char*>(term);
      return reinterpret_cast<char*>(u64{address_in_block(term, 0)});  // NOLINT(*-int-to-ptr)
    } else {
      return p.out.at(block.sequence, tokens.first + token) + i64{row} * size_of(c.input);
    }
  }

  conv::SourceIndices indices_{};
  conv::Source source_{};
  conv::Targets targets_;
  ChannelLoads vectors_[vector_turns], rows_[row_turns];
  Factors factors_[factor_turns];
};

}  // namespace plait::layer
