#include "ops/step/plan.h"

namespace plait::step {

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
  const int wanted = clamped(chunks / c.chunks_per_lane(), 1, greater(16 / c.teams(), 1));
  for (int rows = wanted; rows * 2 >= wanted; --rows) {
    if (c.head_dim % (rows * c.teams()) == 0) return rows;
  }
  return lesser(wanted, ceil_div(c.head_dim, c.teams()));
}

void tile_directly(Config& c, const Appetite& appetite, const Tuning& tune) {
  c.lanes = tune("lanes", appetite.lanes);
  c.rows = tune("rows", rows_per_team(c, appetite.chunks));
  c.warps = tune("warps", c.rows == 8 ? appetite.warps / 2 : appetite.warps);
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
  note_dependent_launch(p.dependent, target, notes);
  return notes;
}

}  // namespace plait::step
