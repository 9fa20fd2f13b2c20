// A step with deferred writes (log.h). It reads the base, and forms a state only to fold.
//
// A token probes the state with C, and the delta rule's also with B. For a probe p:
//
//   S . p = (...((base . p) * decay[0] + value[0] * (vector[0] . p)) * decay[1] + ...)
//
// through the live entries, then the token's ancestors and the token itself.
//
// Bound by reading the base. A warp owns a tile, and finds base . p for its rows. A team of eight
// lanes owns an entry, and finds its scores, vector . p. After a barrier, a lane owns one token of
// one of its warp's rows and runs the sum above; a row's tokens are neighbouring lanes, since the
// delta rule's values depend on each other. Decays that are per channel go into the probes instead.
#pragma once

#include "ops/step/block.cuh"
#include "ops/step/log.cuh"
#include "ops/step/look_ahead.cuh"

namespace plait::step {

template <auto c, class Rule, class Ends>
struct DeferredMemory {
  Staged<c, Rule, Ends> staged;
  LogMemory<c> log;
  float recalled[c.tokens][Rule::probes][c.block_rows()];
  /// The log's entries, then from `c.log` on the step's tokens, then the probe's own square.
  alignas(16) float scores[c.tokens][Rule::probes][round_up(c.log + c.tokens + 1, 4)];
};

template <auto c, class Rule, class Ends, class P>
class DeferredStep {
  static constexpr int probes = Rule::probes;
  static constexpr LogLayout layout = c.log_layout();
  static constexpr int vector_quads = layout.vector_bytes() / (4 * size_of(c.input));
  static constexpr int turns = ceil_div(vector_quads, entry_lanes);
  /// Tokens that go side by side, with no branch between them, whether or not they all exist.
  static constexpr int together = lesser(c.tokens, 4);

 public:
  using Memory = DeferredMemory<c, Rule, Ends>;

  PLAIT_INLINE DeferredStep(const P& p, const Block<c>& block, Memory& memory, Log<c>& log,
                            int count)
      : p_(p),
        block_(block),
        memory_(memory),
        staged_(memory.staged),
        log_(log),
        count_(count),
        next_(log.cursor().before(count, c.log)) {}

  PLAIT_INLINE void run(i64 slot, Tile<c>& tile) {
    if constexpr (c.per_channel_log) log_.accumulate_decays();
    // What was requested first is used first.
    if (!c.eager) recall(tile);
    Log<c>::wait_for_entries();
    score();
    __syncthreads();
    if (c.eager) recall(tile);
    __syncwarp();
    combine();
    if (log_.cursor().folds_for(count_, c.log)) log_.fold(p_, slot, tile);
  }

 private:
  PLAIT_INLINE int token_bound() const { return c.tokens == together ? together : count_; }

  // A bit for the token and each of its ancestors.
  PLAIT_INLINE u32 path_of(int token) const {
    return c.tree ? ancestors_of(staged_.routes, token) | 1U << token : (2U << token) - 1;
  }

  // Decayed, if that is per channel, back through the tokens in `path`.
  PLAIT_INLINE Quad probe(int token, int which, int quad, u32 path) const {
    Quad found = staged_.vectors[token][1 - which].quad(quad);
    if constexpr (c.per_channel_log) {
#pragma unroll
      for (int t = 0; t < c.tokens; ++t) {
        if ((path >> t & 1) != 0) found = found * staged_.gates.decays[t][0].quad(quad);
      }
    }
    return found;
  }

  PLAIT_INLINE void recall(Tile<c>& tile) {
    tile.arrange();
    // Tokens side by side share the widening, and overlap their exchanges' latencies.
    constexpr int room = 16 / (probes * ceil_pow2(c.rows));
    constexpr int batch = clamped(room, 1, c.tokens);
    constexpr int vectors = batch * probes;
#pragma unroll 1
    for (int first = 0; first < (batch == c.tokens ? batch : count_); first += batch) {
      float sums[vectors * c.rows] = {};
#pragma unroll
      for (int k = 0; k < c.chunks_per_lane(); ++k) add_chunks<vectors>(tile, k, first, sums);
#pragma unroll
      for (int i = 0; c.scaled && i < vectors * c.rows; ++i) sums[i] *= tile.scales[i % c.rows];
      team_sums<c.lanes, Tile<c>::apart>(sums, [&](u32 i, float sum) {
        const u32 vector = i / c.rows;
        memory_.recalled[first + vector / probes][vector % probes]
                        [warp_id() * c.tile_rows() + Tile<c>::row(i % c.rows)] = sum;
      });
    }
  }

  template <int vectors>
  PLAIT_INLINE void add_chunks(Tile<c>& tile, int k, int first,
                               float (&sums)[vectors * c.rows]) const {
    constexpr int quads = c.chunk() / 4;
    Quad with[vectors][quads];
#pragma unroll
    for (int i = 0; i < vectors * quads; ++i) {
      const int token = first + i / quads / probes;
      const int quad = Tile<c>::chunk(k) * quads + i % quads;
      Quad& to = with[i / quads][i % quads];
      to = probe(token, i / quads % probes, quad,
                 c.per_channel_log ? path_of(lesser(token, count_ - 1)) : 0);
      if constexpr (c.per_channel_log) to = to * log_.later_decays(-1, quad);
    }
#pragma unroll
    for (int r = 0; r < c.rows; ++r) {
      // Or the whole tile would be widened before the loop, or kept so for the fold.
#pragma unroll
      for (u32& word : tile.bits[r][k].word) word = here(word);
      float base[c.chunk()];
      widen<c.state>(tile.bits[r][k], base);
#pragma unroll
      for (int i = 0; i < vectors * c.chunk(); ++i) {
        const int n = i % c.chunk();
        float& sum = sums[i / c.chunk() * c.rows + r];
        sum = fmaf(base[n], with[i / c.chunk()][n / 4].value[n % 4], sum);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * c.rows; ++i)
      tile.bits[i / 4][k].word[i % 4] = here(tile.bits[i / 4][k].word[i % 4]);
  }

  // A team takes a logged entry, or after those one of the step's tokens, which it also appends.
  PLAIT_INLINE void score() {
    const int span = log_.cursor().span;
#pragma unroll 1
    for (int first = warp_id() * (warp_size / entry_lanes); first < span + count_;
         first += c.threads() / entry_lanes) {
      const int entry = first + lane_id() / entry_lanes;
      const int own = entry - span;
      Quad vector[turns] = {};
      for_quads([&](int turn, int quad) {
        if (own >= count_) return;
        vector[turn] = own < 0 ? logged_vector(entry, quad)
                               : staged_.vectors[c.tokens == 1 ? 0 : own][0].quad(quad);
        if (own >= 0 && block_.first_tile == 0) append_vector(own, quad, vector[turn]);
      });
#pragma unroll 1
      for (int token = 0; token < token_bound(); token += together)
        score_tokens(token, own, own < 0 ? entry : c.log + own, vector);
    }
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
    constexpr int each = 2 * probes - 1;  // With two probes, the last is the first one's square.
    const int later = greater(own + 1, 0);
    float sums[together * each] = {};
    for_quads([&](int turn, int quad) {
#pragma unroll
      for (int i = 0; i < together * probes; ++i) {
        const int token = first + i / probes;
        const u32 between =
            c.per_channel_log ? path_of(lesser(token, count_ - 1)) >> later << later : 0;
        const Quad with = probe(token, i % probes, quad, between);
        float* sum = sums + i / probes * each;
        sum[i % probes] = with.dot(vector[turn], sum[i % probes]);
        if (probes > 1 && i % probes == 0) sum[each - 1] = with.dot(with, sum[each - 1]);
      }
    });
    team_sums<entry_lanes>(sums, [&](u32 i, float sum) {
      const auto token = static_cast<int>(first + i / each);
      const u32 which = i % each;
      if (which < probes && own < count_) memory_.scores[token][which][column] = sum;
      if (which == probes && own == token) memory_.scores[token][0][c.log + c.tokens] = sum;
    });
  }

  PLAIT_INLINE Quad logged_vector(int entry, int quad) const {
    if constexpr (c.per_channel_log) {
      return log_.vector(entry, quad) * log_.later_decays(entry, quad);
    } else {
      return log_.vector(entry, quad);
    }
  }

  PLAIT_INLINE char* appended(int token, int offset) const {
    return log_.at(layout.entry_at(next_.span + token) + offset);
  }

  PLAIT_INLINE void append_vector(int token, int quad, const Quad& vector) const {
    char* to = appended(token, layout.vector_at(next_.side) + quad * 4 * size_of(c.input));
    store_elements<c.input, 4>(to, narrow<c.input>(vector.value), true);
  }

  PLAIT_INLINE void combine() const {
    constexpr int items = c.tile_rows() * c.tokens;
#pragma unroll 2
    for (int first = 0; first < items; first += warp_size) {
      const u32 item = first + lane_id();
      const int row =
          warp_id() * c.tile_rows() + lesser(static_cast<int>(item / c.tokens), c.tile_rows() - 1);
      const auto token = static_cast<int>(item % c.tokens);
      const Place place = block_.place(row);
      float value = 0;
      const float sum = run_through(row, lesser(token, count_ - 1), value);
      if (item >= items || token >= count_ || place.rows <= 0) continue;

      Ends::emit(
          staged_, token, row,
          Rule::output(p_, staged_, token, row, sum, memory_.scores[token][0][c.log + c.tokens]));
      store_float<DType::float32>(appended(token, log_.value_at(place)), value);
      if (!c.per_channel_log && place.channel == 0) {
        store_float<DType::float32>(
            appended(token, layout.decay_at(next_.side, log_.head_of(place))),
            staged_.rows[token][row].decay);
      }
      if (token == count_ - 1) log_.store_cursor(place, next_.word(count_, path_of(token)));
    }
    if constexpr (c.per_channel_log) append_channel_decays();
  }

  // Returns S . C after `token`, and sets that token's `value`. All the row's lanes must call it.
  PLAIT_INLINE float run_through(int row, int token, float& value) const {
    const auto& scores = memory_.scores[token];
    float sums[probes];
#pragma unroll
    for (int which = 0; which < probes; ++which) sums[which] = memory_.recalled[token][which][row];
    const auto take = [&](bool live, int entry, float decay, float entry_value) {
#pragma unroll
      for (int which = 0; which < probes; ++which) {
        const float taken = fmaf(sums[which], decay, __fmul_rn(entry_value, scores[which][entry]));
        sums[which] = live ? taken : sums[which];
      }
    };
#pragma unroll
    for (int entry = 0; entry < c.log; ++entry) {
      if (entry % 8 == 0 && entry > 0 && entry >= log_.cursor().span) break;
      take(log_.cursor().has(entry), entry, log_.decay(entry, warp_id()), log_.value(entry, row));
    }

    const u32 path = path_of(token);
    const auto decay_of = [&](int t) { return c.per_channel_log ? 1 : staged_.rows[t][row].decay; };
    const auto own = staged_.rows[token][row];
#pragma unroll 4
    for (int t = 0; t < token_bound(); ++t) {
      // By now token t has taken all its ancestors.
      const float written = Rule::written(own, __fmul_rn(sums[probes - 1], decay_of(token)),
                                          scores[probes - 1][c.log + token]);
      if (t == token) value = written;
      take((path >> t & 1) != 0, c.log + t, decay_of(t),
           c.tokens == 1 ? written : __shfl_sync(whole_warp, written, t, c.tokens));
    }
    return sums[0];
  }

  PLAIT_INLINE void append_channel_decays() const {
    const Place place = block_.place(0);
    if (place.channel != 0) return;
    for (int i = thread_id(); i < count_ * (c.dstate / 4); i += c.threads()) {
      const int token = i / (c.dstate / 4);
      const int quad = i % (c.dstate / 4);
      char* to = appended(token, layout.decay_at(next_.side, log_.head_of(place)) + 16 * quad);
      store_chunk<16>(to, narrow<DType::float32>(staged_.gates.decays[token][0].quad(quad).value));
    }
  }

  const P& p_;
  const Block<c>& block_;
  Memory& memory_;
  const Staged<c, Rule, Ends>& staged_;
  Log<c>& log_;
  int count_;
  Cursor next_;
};

template <auto c, int shared_bytes, class Rule, class Ends, class P>
PLAIT_INLINE void run_deferred(const P& p) {
  using Step = DeferredStep<c, Rule, Ends, P>;
  static_assert(c.tiles == 1 && sizeof(typename Step::Memory) <= shared_bytes);
  auto& memory = shared<typename Step::Memory>();
  const Block<c> block;
  TileSource<c> source(p, block);
  Tile<c> tile;
  Log<c> log(block, memory.log);
  LookAhead<c> later(block);
  i64 live_slot = no_slot;

  const auto aim = [&] {
    later.read_slot(p);
    source.aim();
  };
  const auto request = [&](i64 slot) {
    live_slot = slot;
    const u32 accepted =
        c.accepted ? accepted_drafts(c.path, p.accepted, p.path, block.sequence) : 0;
    log.request(p, slot, accepted);
    source.request(p, slot, tile);
  };
  const auto follow_up = [&](Ends& ends) {
    later.request(p, ends);
    log.follow_cursor();
    later.follow_cursor();
  };
  const auto update = [&](const Tokens& tokens) {
    if (tokens.count == 0) return Log<c>::wait_for_entries();
    Step(p, block, memory, log, tokens.count).run(live_slot, tile);
  };
  run_block<c>(p, block, memory.staged, aim, request, update, follow_up);
}

}  // namespace plait::step
