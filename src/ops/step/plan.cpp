#include "ops/step/plan.h"

namespace plait::step {
namespace {

int rows_for_chunks(const Config& c, int chunks) {
  const int wanted = clamped(chunks / c.chunks_per_lane(), 1, greater(16 / c.teams(), 1));
  for (int rows = wanted; rows * 2 >= wanted; --rows) {
    if (c.head_dim % (rows * c.teams()) == 0) return rows;
  }
  return lesser(wanted, ceil_div(c.head_dim, c.teams()));
}

}  // namespace

Load load_of(const Config& c, int groups, const Routing& p, const Target& target) {
  const i64 batch = lesser<i64>(ceil_pow2<i64>(p.batch), 1 << 24);
  const i64 kib_per_sm = batch * groups * c.group_rows() * c.row_bytes() / target.sm_count / 1024;
  if (kib_per_sm < 8) return Load::tiny;
  if (kib_per_sm < 32) return Load::small;
  if (kib_per_sm < 64) return Load::moderate;
  return kib_per_sm < 128 ? Load::one_wave : Load::large;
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
  if (c.transposed) return c.chunk();
  // A tile has whole cursors, and a log's values move in runs of as many rows.
  if (c.log > 0) return round_up(rows_for_chunks(c, chunks), greater(cursor_rows / c.teams(), 1));
  return rows_for_chunks(c, chunks);
}

Appetite log_appetite(const Config& c, Load load, int lanes) {
  // A block's work on the log is the same however few rows it has, so threads are fat.
  const bool fattest = load >= (size_of(c.state) == 4 ? Load::large : Load::one_wave);
  const bool lean = size_of(c.state) == 2 && c.tokens == 1 && load >= Load::one_wave &&
                    c.alignment == 16 && c.rounds_plainly() && !c.per_channel_log;
  int registers = lean ? 80 : 128;
  if (c.transposed && c.state != DType::float32) registers = 192;
  return {.lanes = lanes,
          .chunks = (fattest ? 64 : 32) / c.chunk(),
          .warps = 4,
          .most_chunks = 16,
          .operands_first = false,
          .last_to_release_late = usual_late_release(c),
          .registers = registers};
}

void fit_log(Config& c) {
  while (c.per_channel_log && c.heads_per_group > 1 && c.head_tiles() % c.warps != 0) --c.warps;
}

void plan_log_reads(Config& c, Load load, const Tuning& tune) {
  // It spares a memory latency, which an early load hides anyway.
  c.eager = c.log > 0 && tune("eager", load <= Load::small && !c.early ? 1 : 0) != 0;
}

void plan_look_ahead(Config& c, int groups, Load load, const Target& target, const Tuning& tune) {
  // Without a log, the blocks' own loads and stores keep memory busy.
  if (c.log == 0 || target.arch < 90 || !c.dense || c.alignment < 16 || c.row_bytes() % 16 != 0)
    return;
  const i64 kib_per_sm = tune("lead", load >= Load::one_wave ? 48 : 0);
  const i64 sequence_bytes = greater<i64>(i64{groups} * c.group_rows() * c.row_bytes(), 1);
  const i64 bytes = kib_per_sm * 1024 * target.sm_count;
  // A sequence that is larger than the lead would push itself out of L2.
  if (sequence_bytes <= 2 * bytes) c.ahead = static_cast<int>(ceil_div(bytes, sequence_bytes));
}

void tile_directly(Config& c, const Appetite& appetite, const Tuning& tune) {
  c.lanes = tune("lanes", appetite.lanes);
  c.rows = tune("rows", rows_per_team(c, appetite.chunks));
  c.warps = tune("warps", c.rows == 8 && c.log == 0 ? appetite.warps / 2 : appetite.warps);
  c.tiles = 1;
}

void plan_schedule(Config& c, Load load, const Appetite& appetite, const Tuning& tune) {
  c.resident = clamped(65536 / (tune("registers", appetite.registers) * c.threads()), 1, 16);
  // A tile that fills the registers leaves none for the operands' addresses once it is requested.
  const bool state_first = c.rows < 8 && !appetite.operands_first;
  c.state_first = !c.early && tune("state_first", state_first ? 1 : 0) != 0;
  const bool release_first = c.early && load > appetite.last_to_release_late;
  c.release_first = tune("release_first", release_first ? 1 : 0) != 0;
}

std::vector<std::string> notes_of(const Config& c, const Routing& p, const Target& target) {
  std::vector<std::string> notes;
  if (target.arch != 0 && c.alignment < 16) {
    notes.push_back(concat("state rows are aligned to ", c.alignment,
                           " bytes only, so they move in pieces of that size, not of 16"));
  }
  if (target.arch != 0 && c.transposed) {
    notes.emplace_back("the state is stored as [K, V], so it moves in shorter runs than as [V, K]");
  }
  if (target.arch == 0 && c.log > 0 && p.tokens == 1) {
    notes.emplace_back("on the CPU a log makes a step of one token slower; it pays with drafts");
  }
  note_dependent_launch(p.dependent, target, notes);
  return notes;
}

}  // namespace plait::step
