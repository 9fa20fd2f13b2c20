#include "ops/common/step/plan.h"

namespace plait::step {
namespace {

int rows_with_log(const Config& c, int chunks) {
  // Widening fp16 takes conversions, which ptxas does all at once, and so spills.
  const bool converts = c.state == DType::float16 && !c.multiplies_as_stored();
  const bool one_row = converts || c.transposed || !c.rounds_plainly() || c.head_dim <= c.teams();
  return one_row || chunks < 2 * c.chunks_per_lane() ? 1 : 2;
}

}  // namespace

Footprint footprint_of(const Config& c, int groups, const Routing& p, const Target& target) {
  const i64 batch = lesser<i64>(ceil_pow2<i64>(p.batch), 1 << 24);
  const i64 kib_per_sm = batch * groups * c.group_rows() * c.row_bytes() / target.sm_count / 1024;
  if (kib_per_sm < 8) return Footprint::tiny;
  if (kib_per_sm < 32) return Footprint::small;
  if (kib_per_sm < 64) return Footprint::moderate;
  if (kib_per_sm < 128) return Footprint::one_wave;
  return kib_per_sm < 512 ? Footprint::large : Footprint::streaming;
}

bool plan_protocol(Protocol& c, const Routing& p, const Target& target) {
  const bool dependent = p.dependent && target.arch >= 90;
  c.early = c.early && dependent;
  c.tokens = p.tokens == 1 ? 1 : greater(ceil_pow2(p.tokens), 4);
  return dependent;
}

int lanes_across_row(const Config& c, int most) {
  const int chunks = ceil_div(c.row_bytes(), 16);
  const int even = lesser(chunks & -chunks, most);
  return even >= 4 ? even : lesser(ceil_pow2(chunks), most);
}

int usual_lanes(const Config& c) { return lanes_across_row(c, c.dstate < 256 ? 16 : 32); }

int rows_per_team(const Config& c, int chunks) {
  if (c.log > 0) return rows_with_log(c, chunks);
  if (c.transposed) return c.chunk();
  const int wanted = clamped(chunks / c.chunks_per_lane(), 1, greater(16 / c.teams(), 1));
  for (int rows = wanted; rows * 2 >= wanted; --rows) {
    if (c.head_dim % (rows * c.teams()) == 0) return rows;
  }
  return lesser(wanted, ceil_div(c.head_dim, c.teams()));
}

TilingHints log_tiling_hints(const Config& c, Footprint footprint) {
  // A block's work on the log is the same however few rows it has, so blocks are large. But the
  // last ones leave memory idle for as long as they live.
  const bool wide = c.state == DType::float32;
  const bool many = footprint >= Footprint::one_wave;
  TilingHints hints{
      .lanes = log_lanes,
      .chunks = footprint == Footprint::tiny ? 4 : 8,
      .warps = 4,
      .tiles = footprint >= (wide ? Footprint::moderate : Footprint::one_wave) ? 2 : 1,
      .most_chunks = 16,
      .operands_first = c.tokens == 1,
      .release_late_up_to = c.tokens == 1 ? Footprint::tiny : Footprint::one_wave,
      .registers = 128};
  if (many && c.tokens > 1 && wide) hints.chunks = 16;
  if (many && c.tokens > 1 && !wide) {
    hints.tiles = 4;
    hints.registers = 168;  // Four such blocks would leave L1 too small for their loads.
  }
  if (many && wide && c.per_channel_log) {
    // A warp's two rows share the work of decaying their B and C.
    hints.chunks = 16;
    hints.warps = 2;
  }
  return hints;
}

void fit_log(Config& c) {
  while (c.per_channel_log && c.heads_per_group > 1 && c.head_tiles() % c.block_tiles() != 0)
    --(c.tiles > 1 ? c.tiles : c.warps);
}

void plan_l2_prefetch(Config& c, Footprint footprint, const Target& target, const Tuning& tune) {
  // Memory serves one run up to 5% faster than loads that each take 64 bytes from eight rows. In a
  // single wave, that only holds up the entries that a fold waits for.
  c.l2_prefetch = c.log > 0 && target.arch >= 90 && c.dense && !c.transposed && c.alignment == 16 &&
                  tune("l2_prefetch", footprint == Footprint::streaming ? 1 : 0) != 0;
}

void tile_directly(Config& c, const TilingHints& hints, const Tuning& tune) {
  c.lanes = tune("lanes", hints.lanes);
  c.rows = tune("rows", rows_per_team(c, hints.chunks));
  c.warps = tune("warps", c.rows == 8 ? hints.warps / 2 : hints.warps);
  c.tiles = 1;
  if (c.log == 0) return;
  const int wanted = hints.tiles * hints.chunks / (c.rows * c.chunks_per_lane());
  c.tiles = tune("tiles", clamped(wanted, 1, lesser(ceil_div(c.group_tiles(), c.warps), 4)));
}

void plan_schedule(Config& c, Footprint footprint, const TilingHints& hints, const Tuning& tune) {
  c.resident = clamped(65536 / (tune("registers", hints.registers) * c.threads()), 1, 16);
  // A tile that fills the registers leaves none for the operands' addresses once it is requested.
  const bool state_first = c.rows < 8 && !hints.operands_first;
  c.state_first = !c.early && tune("state_first", state_first ? 1 : 0) != 0;
  const bool release_first = c.early && footprint > hints.release_late_up_to;
  c.release_first = tune("release_first", release_first ? 1 : 0) != 0;
}

std::vector<std::string> notes_of(const Config& c, const Routing& p, const Target& target) {
  std::vector<std::string> notes;
  if (target.arch != 0 && c.alignment < 16) {
    notes.push_back(concat("state rows are aligned to ", c.alignment,
                           " bytes only, so they move in pieces of that size, not of 16"));
  }
  if (target.arch != 0 && c.transposed) {
    notes.push_back(concat("the state is stored as [K, V], so it moves in ",
                           c.log > 0 ? "single elements, unlike" : "shorter runs than as",
                           " [V, K]"));
  }
  if (target.arch == 0 && c.log > 0 && p.tokens == 1) {
    notes.emplace_back("on the CPU a log makes a step of one token slower; it pays with drafts");
  }
  note_dependent_launch(p.dependent, target, notes);
  return notes;
}

}  // namespace plait::step
