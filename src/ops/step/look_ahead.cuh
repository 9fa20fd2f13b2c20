// Brings the state and the log of the sequence `c.ahead` further on into L2.
//
// A block with a log has loads in flight for only half its life, and too few such blocks fit to
// keep memory busy. So each asks for what its counterpart in a later sequence will read. The live
// entries are known only from the cursor, so cursors are asked for from twice as far.
#pragma once

#include "device/bulk_copy.cuh"
#include "ops/step/operands.cuh"

namespace plait::step {

template <auto c>
class LookAhead {
  static constexpr LogLayout layout = c.log_layout();

 public:
  PLAIT_INLINE explicit LookAhead(const Block<c>& block)
      : block_(block), sequence_(block.sequence + (takes(cursors) ? 2 : 1) * c.ahead) {}

  PLAIT_INLINE void read_slot(const Params& p) {
    if (c.ahead > 0 && sequence_ < p.batch) source_ = read_source(c, p, sequence_);
  }

  template <class P, class Ends>
  PLAIT_INLINE void request(const P& p, Ends& ends) {
    if constexpr (c.ahead > 0) {
      if (sequence_ >= p.batch) return;
      const i64 slot = source_slot(c, p, sequence_, source_);
      if (slot == no_slot) return;
      // A head is dense, so in either order its tiles' shares of its bytes cover it.
      const Place place = block_.place(warp_id() * c.tile_rows());
      if (lane_id() == 0 && place.rows > 0) {
        bulk_prefetch(p.state.at(slot, place.head) + i64{place.channel} * c.row_bytes(),
                      place.rows * c.row_bytes());
      }
      ends.look_ahead(p, block_, slot);
      if (takes(cursors))
        bulk_prefetch(p.log.at(slot, block_.group),
                      round_up(layout.cursor_at(layout.heads, 0), 16));
      if (takes(entries)) {
        log_ = p.log.at(slot, block_.group);
        word_ = load_bits<DType::int32>(log_);
      }
    }
  }

  /// The cursor may be moving, but any word gives entries that lie within the log.
  PLAIT_INLINE void follow_cursor() const {
    if constexpr (c.ahead > 0) {
      const int span = Cursor::of(here(word_), c.log, 0).span;
      if (span > 0) bulk_prefetch(log_ + layout.entry_at(0), span * layout.entry_bytes());
    }
  }

 private:
  /// Each has one thread of a group, counted from the end of its first block.
  enum Part : u8 { entries = 1, cursors };

  PLAIT_INLINE bool takes(Part part) const {
    return block_.first_tile == 0 && thread_id() == c.threads() - part;
  }

  const Block<c>& block_;
  int sequence_;
  Indices::Raw source_{};
  const char* log_ = nullptr;
  u32 word_ = 0;
};

}  // namespace plait::step
