// A step with deferred writes (log.h). It reads the base, and forms a state only to fold.
//
// A token needs S . C, and the delta rule's also S . B. For either right-hand side (rhs) p:
//
//   S . p = (...((base . p) * decay[0] + value[0] * (vector[0] . p)) * decay[1] + ...)
//
// through the live entries, then the token's ancestors and the token itself.
//
// Bound by reading the base. A warp streams its tiles through its registers, finds base . p for
// their rows (matvec.cuh), and if the log is full folds each in passing (fold.cuh). The rest
// happens while its next tile is on the way. Once for the block, a team of eight lanes owns an
// entry and finds its scores, vector . p. Then a lane owns one token of one row and runs the sum
// above; a row's tokens are neighbouring lanes, since the delta rule's values depend on each other.
// Decays that are per channel go into p instead.
#pragma once

#include "ops/common/step/block.cuh"
#include "ops/common/step/fold.cuh"
#include "ops/common/step/matvec.cuh"

namespace plait::step {

template <auto c, class Rule, class Io>
struct DeferredMemory {
  Staged<c, Rule, Io> staged;
  LogMemory<c> log;
  float base_dots[c.tokens][Rule::rhs_count][c.block_rows()];
  /// The log's entries, then from `c.log` on the step's tokens, then p . p.
  alignas(16) float scores[c.tokens][Rule::rhs_count][round_up(c.log + c.tokens + 1, 4)];
};

template <auto c, class Rule, class Io, class P>
class DeferredStep {
  static constexpr int rhs_count = Rule::rhs_count;
  static constexpr LogLayout layout = c.log_layout();
  static constexpr int vector_quads = layout.vector_bytes() / (4 * size_of(c.input));
  static constexpr int turns = ceil_div(vector_quads, entry_lanes);
  /// Tokens that go side by side, with no branch between them, whether or not they all exist.
  static constexpr int together = lesser(c.tokens, 4);

 public:
  using Memory = DeferredMemory<c, Rule, Io>;

  PLAIT_INLINE DeferredStep(const P& p, const Block<c>& block, Memory& memory, Log<c>& log,
                            int count)
      : p_(p),
        block_(block),
        memory_(memory),
        staged_(memory.staged),
        log_(log),
        count_(count),
        next_(log.cursor().before(count, c.log)) {}

  PLAIT_INLINE void run(i64 slot, StateTile<c>& tile) {
    const bool folds = log_.cursor().folds_for(count_, c.log);
    if constexpr (c.per_channel_log) log_.accumulate_decays();
#pragma unroll 1
    for (int turn = 0; turn < c.tiles; ++turn) {
      const int index = warp_id() * c.tiles + turn;
      multiply_base(index, tile);
      if (folds) {
        if (turn == 0 && !c.per_channel_log) Log<c>::share_entries();
        Fold<c>(log_, index).into(p_, block_, slot, tile);
      }
      if (turn + 1 < c.tiles) TileSource<c>(p_, block_, turn + 1).request(p_, slot, tile);
      issue_loads_now();
      if (turn == 0) score();
      combine(turn);
    }
  }

 private:
  PLAIT_INLINE int token_bound() const { return c.tokens == together ? together : count_; }

  // A bit for the token and each of its ancestors.
  PLAIT_INLINE u32 path_of(int token) const {
    return c.tree ? ancestors_of(staged_.routes, token) | 1U << token : (2U << token) - 1;
  }

  // Decayed, if that is per channel, back through the tokens in `path`.
  PLAIT_INLINE Quad rhs(int token, int which, int quad, u32 path) const {
    Quad found = staged_.vectors[token][1 - which].quad(quad);
    if constexpr (c.per_channel_log) {
#pragma unroll
      for (int t = 0; t < c.tokens; ++t) {
        if ((path >> t & 1) != 0) found = found * staged_.gates.decays[t][0].quad(quad);
      }
    }
    return found;
  }

  PLAIT_INLINE void multiply_base(int index, const StateTile<c>& tile) {
    constexpr int columns = c.tokens * rhs_count;
#pragma unroll 1
    for (int first = 0; first < (columns <= 8 ? columns : count_ * rhs_count); first += 8) {
      TileMatVec<c> products;
      const int given = first + StateTile<c>::team() % columns;
#pragma unroll
      for (int k = 0; k < c.chunks_per_lane(); ++k) {
        float with[c.chunk()];
        rhs_for_base(given / rhs_count, given % rhs_count, StateTile<c>::chunk(k), with);
        products.add(tile, k, with);
      }
#pragma unroll
      for (int i = 0; i < 2 * c.rows; ++i) {
        const int found = first + 2 * StateTile<c>::member() + i % 2;
        const int row = index * c.tile_rows() + StateTile<c>::row(i / 2);
        if (found < columns)
          memory_.base_dots[found / rhs_count][found % rhs_count][row] =
              products.sum(tile, i / 2, i % 2);
      }
    }
  }

  // The part of a right-hand side that meets one chunk of the base.
  PLAIT_INLINE void rhs_for_base(int token, int which, int chunk, float (&with)[c.chunk()]) const {
#pragma unroll
    for (int first = 0; first < c.chunk(); first += 4) {
      const int quad = chunk * (c.chunk() / 4) + first / 4;
      Quad found =
          rhs(token, which, quad, c.per_channel_log ? path_of(lesser(token, count_ - 1)) : 0);
      if constexpr (c.per_channel_log) found = found * log_.later_decays(-1, quad);
#pragma unroll
      for (int i = 0; i < 4; ++i) with[first + i] = found.value[i];
    }
  }

  // A team takes a logged entry, or after those one of the step's tokens, which it also appends.
  PLAIT_INLINE void score() {
    const int span = log_.cursor().span;
    Log<c>::wait_for_entries();
#pragma unroll 1
    for (int first = warp_id() * (warp_size / entry_lanes); first < span + count_;
         first += c.threads() / entry_lanes) {
      const int entry = first + lane_id() / entry_lanes;
      const int own = entry - span;
      Quad vector[turns] = {};
      for_quads([&](int turn, int quad) {
        if (own >= count_) return;
        vector[turn] = own < 0 ? log_.decayed_quad(entry, quad)
                               : staged_.vectors[c.tokens == 1 ? 0 : own][0].quad(quad);
        if (own >= 0 && block_.first_tile == 0) append_vector(own, quad, vector[turn]);
      });
#pragma unroll 1
      for (int token = 0; token < token_bound(); token += together)
        score_tokens(token, own, own < 0 ? entry : c.log + own, vector);
    }
    if constexpr (c.per_channel_log) append_channel_decays();
    __syncthreads();
  }

  // Of the lane's share of a vector.
  template <class Visit>
  static PLAIT_INLINE void for_quads(Visit visit) {
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
      const int quad = turn * entry_lanes + lane_id() % entry_lanes;
      if (vector_quads % entry_lanes == 0 || quad < vector_quads) visit(turn, quad);
    }
  }

  PLAIT_INLINE void score_tokens(int first, int own, int column, const Quad (&vector)[turns]) {
    constexpr int each = 2 * rhs_count - 1;  // With two sides, the last is C . C.
    const int later = greater(own + 1, 0);
    float sums[together * each] = {};
    for_quads([&](int turn, int quad) {
#pragma unroll
      for (int i = 0; i < together * rhs_count; ++i) {
        const int token = first + i / rhs_count;
        const u32 between =
            c.per_channel_log ? path_of(lesser(token, count_ - 1)) >> later << later : 0;
        const Quad with = rhs(token, i % rhs_count, quad, between);
        float* sum = sums + i / rhs_count * each;
        sum[i % rhs_count] = with.dot(vector[turn], sum[i % rhs_count]);
        if (rhs_count > 1 && i % rhs_count == 0) sum[each - 1] = with.dot(with, sum[each - 1]);
      }
    });
    team_sums<entry_lanes>(sums, [&](u32 i, float sum) {
      const auto token = static_cast<int>(first + i / each);
      const u32 which = i % each;
      if (which < rhs_count && own < count_) memory_.scores[token][which][column] = sum;
      if (which == rhs_count && own == token) memory_.scores[token][0][c.log + c.tokens] = sum;
    });
  }

  PLAIT_INLINE char* appended(int token, int offset) const {
    return log_.at(layout.entry_at(next_.span + token) + offset);
  }

  PLAIT_INLINE void append_vector(int token, int quad, const Quad& vector) const {
    char* to = appended(token, layout.vector_at(next_.side) + quad * 4 * size_of(c.input));
    store_elements<c.input, 4>(to, narrow<c.input>(vector.value), true);
  }

  // Of the tiles up to `turn`, as soon as they give every lane a token of a row.
  PLAIT_INLINE void combine(int turn) const {
    constexpr int tile_items = c.tile_rows() * c.tokens;
    constexpr int items = c.tiles * tile_items;
    if ((turn + 1) * tile_items % warp_size != 0 && turn + 1 < c.tiles) return;
#pragma unroll 2
    for (int round = 0; round < ceil_div(tile_items, warp_size); ++round) {
      const int first = (turn * tile_items / warp_size + round) * warp_size;
      const u32 item = first + lane_id();
      const int row =
          warp_id() * c.warp_rows() + lesser(static_cast<int>(item / c.tokens), c.warp_rows() - 1);
      const auto token = static_cast<int>(item % c.tokens);
      const Place place = block_.place(row);
      float value = 0;
      const float sum = run_through(row, lesser(token, count_ - 1), value);
      if (item >= items || token >= count_ || place.rows <= 0) continue;

      Io::emit(
          staged_, token, row,
          Rule::output(p_, staged_, token, row, sum, memory_.scores[token][0][c.log + c.tokens]));
      const auto& own = staged_.rows[token][row];
      store_float<c.log_values()>(appended(token, log_.value_at(place)),
                                  c.factored_log ? own.x : value);
      if (!c.per_channel_log && place.channel == 0) {
        char* gates = appended(token, layout.decay_at(next_.side, log_.head_of(place)));
        if (c.factored_log) store_pair<DType::float32, true>(gates, {own.decay, own.rate});
        if (!c.factored_log) store_float<DType::float32>(gates, own.decay);
      }
      if (token == count_ - 1) log_.store_cursor(place, next_.word(count_, path_of(token)));
    }
  }

  // Returns S . C after `token`, and sets that token's `value`. All the row's lanes must call it.
  PLAIT_INLINE float run_through(int row, int token, float& value) const {
    const auto& scores = memory_.scores[token];
    const int tile = row / c.tile_rows();
    float sums[rhs_count];
#pragma unroll
    for (int which = 0; which < rhs_count; ++which)
      sums[which] = memory_.base_dots[token][which][row];
    const auto take = [&](bool live, int entry, float decay, float entry_value) {
#pragma unroll
      for (int which = 0; which < rhs_count; ++which) {
        const float taken = fmaf(sums[which], decay, __fmul_rn(entry_value, scores[which][entry]));
        sums[which] = live ? taken : sums[which];
      }
    };
#pragma unroll
    for (int entry = 0; entry < c.log; ++entry) {
      if (entry % 8 == 0 && entry > 0 && entry >= log_.cursor().span) break;
      take(log_.cursor().has(entry), entry, log_.decay(entry, tile), log_.value(entry, tile, row));
    }

    const u32 path = path_of(token);
    const int gated = tile * c.tile_rows();
    const auto decay_of = [&](int t) {
      return c.per_channel_log ? 1 : staged_.rows[t][gated].decay;
    };
    const typename Operands<c>::Row own{.x = staged_.rows[token][row].x,
                                        .rate = staged_.rows[token][gated].rate};
#pragma unroll 4
    for (int t = 0; t < token_bound(); ++t) {
      // By now token t has taken all its ancestors.
      const float own_value = Rule::value_of(own, __fmul_rn(sums[rhs_count - 1], decay_of(token)),
                                             scores[rhs_count - 1][c.log + token]);
      if (t == token) value = own_value;
      take((path >> t & 1) != 0, c.log + t, decay_of(t),
           c.tokens == 1 ? own_value : __shfl_sync(whole_warp, own_value, t, c.tokens));
    }
    return sums[0];
  }

  PLAIT_INLINE void append_channel_decays() const {
    const Place place = block_.place(0);
    if (place.channel != 0) return;
    constexpr int quads = ceil_div(c.dstate, 4);
    for (int i = thread_id(); i < count_ * quads; i += c.threads()) {
      const int token = i / quads;
      const int quad = i % quads;
      char* to = appended(token, layout.decay_at(next_.side, log_.head_of(place)) + 16 * quad);
      store_chunk<16>(to, narrow<DType::float32>(staged_.gates.decays[token][0].quad(quad).value));
    }
  }

  const P& p_;
  const Block<c>& block_;
  Memory& memory_;
  const Staged<c, Rule, Io>& staged_;
  Log<c>& log_;
  int count_;
  Cursor next_;
};

template <auto c, int shared_bytes, class Rule, class Io, class P>
PLAIT_INLINE void run_deferred(const P& p) {
  using Step = DeferredStep<c, Rule, Io, P>;
  static_assert(sizeof(typename Step::Memory) <= shared_bytes);
  auto& memory = shared<typename Step::Memory>();
  const Block<c> block;
  TileSource<c> source(p, block);
  StateTile<c> tile;
  Log<c> log(block, memory.log);
  i64 live_slot = no_slot;

  const auto set_addresses = [&] { source.set_addresses(); };
  const auto request = [&](i64 slot) {
    live_slot = slot;
    const u32 accepted =
        c.accepted ? accepted_drafts(c.path, p.accepted, p.path, block.sequence) : 0;
    log.request(p, slot, accepted);
    source.request(p, slot, tile);
  };
  const auto follow_up = [&] { log.follow_cursor(); };
  const auto update = [&](const Tokens& tokens) {
    if (tokens.count == 0) {
      if (c.accepted) log.store_accepted();
      return Log<c>::wait_for_entries();
    }
    Step(p, block, memory, log, tokens.count).run(live_slot, tile);
  };
  run_block<c>(p, block, memory.staged, set_addresses, request, update, follow_up);
}

}  // namespace plait::step
