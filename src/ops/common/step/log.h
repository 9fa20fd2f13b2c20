// Deferred writes: the format of a log, for every kernel and the CPU.
//
// A slot's state is its base, which is in the pool, followed by the live entries of its log:
//
//   S = S * decay[j] + value[j] * vector[j]^T      for each live j in turn
//
// A value is the delta rule's corrected v times the scale of k, in fp32. Mamba's is dt * x, kept as
// its two factors, which is as exact in half the bytes. A vector is B, or k as it came. A step
// appends its tokens, but if they do not fit it first folds the log into the base.
//
// Blocks never wait for each other. Every eight rows have a cursor of their own, and all of a
// slot's are equal, so no block reads one that another moves. Vectors and decays serve several
// blocks, so they have two sides: a fold reads one while the new tokens go to the other.
#pragma once

#include "core/base.h"

namespace plait::step {

inline constexpr int max_log = 16;
inline constexpr int cursor_rows = 8;

enum class LogKind : u8 { mamba2, delta_rule, kda };

/// The bytes of one group's entry. The first entry's place has the cursors.
struct LogLayout {
  int heads, head_dim, dstate, element_bytes;
  LogKind kind;

  constexpr int value_bytes() const { return kind == LogKind::mamba2 ? element_bytes : 4; }
  constexpr int vector_bytes() const { return round_up(dstate * element_bytes, 16); }
  constexpr int head_decays() const { return kind == LogKind::kda ? dstate : 1; }
  /// Mamba's dt follows its decay. KDA's decays are padded to move 16 bytes at a time.
  constexpr int head_gates() const {
    if (kind == LogKind::kda) return round_up(dstate, 4);
    return kind == LogKind::mamba2 ? 2 : 1;
  }
  constexpr int row_of(int head, int channel) const {
    return head * round_up(head_dim, cursor_rows) + channel;
  }
  constexpr int value_at(int head, int channel) const {
    return value_bytes() * row_of(head, channel);
  }
  /// `channel` is a multiple of `cursor_rows`.
  constexpr int cursor_at(int head, int channel) const {
    return row_of(head, channel) / (cursor_rows / 4);
  }
  constexpr int vector_at(int side) const { return value_at(heads, 0) + side * vector_bytes(); }
  constexpr int decay_at(int side, int head) const {
    return vector_at(2) + side * round_up(4 * heads * head_gates(), 16) + 4 * head * head_gates();
  }
  /// Each kind's is more than the last one's, so that a log's width tells its kind.
  constexpr int entry_bytes() const {
    int bytes = 0;
    for (int each = 0; each <= static_cast<int>(kind); ++each) {
      const LogLayout other{heads, head_dim, dstate, element_bytes, static_cast<LogKind>(each)};
      bytes = greater(round_up(other.decay_at(2, 0), 32), bytes + 32);
    }
    return bytes;
  }
  constexpr int entry_at(int entry) const { return (1 + entry) * entry_bytes(); }
};

/// As stored: 16 bits of `live`, 5 each of the settled entries and of the last step's drafts, which
/// follow them, and `side`. Zero is an empty log.
struct Cursor {
  u32 live;  ///< A bit for each entry. A tree's rejected drafts leave gaps.
  int span;  ///< The entries up to the last live one.
  int side;

  /// `accepted` has a bit for each draft to keep, or is 0 to keep the last and its ancestors. Any
  /// word gives a cursor within the log's `length`.
  static PLAIT_INLINE Cursor of(u32 word, int length, u32 accepted) {
    const u32 settled = lesser<u32>(word >> 16 & 31, max_log);
    const u32 drafts = ((1U << lesser<u32>(word >> 21 & 31, max_log)) - 1) << settled;
    const u32 chosen = accepted == 0 ? word : (word & ~drafts) | (accepted << settled & drafts);
    const u32 live = chosen & ((1U << length) - 1);
    return {live, bit_width(live), static_cast<int>(word >> 26 & 1)};
  }

  /// `word` with this one's live entries. Its drafts are still drafts, so a later count overrules.
  PLAIT_INLINE u32 chosen_in(u32 word) const { return (word & ~0xffffU) | live; }

  PLAIT_INLINE bool has(int entry) const { return (live >> entry & 1) != 0; }
  PLAIT_INLINE bool folds_for(int tokens, int length) const { return span + tokens > length; }
  /// Where a step of that many tokens appends.
  PLAIT_INLINE Cursor before(int tokens, int length) const {
    return folds_for(tokens, length) ? Cursor{0, 0, side ^ 1} : *this;
  }

  /// With `drafts` appended, of which those in `path` are live until the caller says otherwise.
  PLAIT_INLINE u32 word(int drafts = 0, u32 path = 0) const {
    return live | path << span | span << 16 | drafts << 21 | side << 26;
  }
};

}  // namespace plait::step
