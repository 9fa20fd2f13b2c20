// The prefill kernel's schedule, which only a GPU runs: every slice is taken once, and evenly.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <random>
#include <vector>

#include "ops/attention/paged_attention/prefill_schedule.h"

namespace plait::attention {
namespace {

struct Request {
  int tokens, length;
};

class Scheduled {
 public:
  Scheduled(const std::vector<Request>& requests, int kv_heads, int group,
            const Partition& partition, int window = max_length) {
    for (const auto [tokens, length] : requests) {
      offsets_.push_back(offsets_.back() + tokens);
      lengths_.push_back(length);
    }
    c_.prefill = c_.ragged = c_.equal_parts = true;
    c_.group = group;
    c_.rows = 16;
    c_.row_warps = 8;
    c_.slice = 128;
    p_.batch.packing = {indices_of(offsets_), offsets_.back(), static_cast<int>(requests.size())};
    p_.batch.lengths = indices_of(lengths_);
    p_.batch.capacity = max_length;
    p_.cache.heads = kv_heads;
    p_.sliding_window = window;
    p_.partition = partition;
    for (int block = 0; block < partition.blocks; ++block) pieces_.push_back(pieces_of(block));
  }

  void expect_every_slice_once() const {
    std::map<std::array<int, 3>, std::vector<Slices>> taken;
    for (int block = 0; block < p_.partition.blocks; ++block) {
      int headers[2] = {};
      for (const Piece& piece : pieces_[block]) {
        const auto [tile, part, parts] = piece.header;
        auto& found = taken[{tile.sequence, tile.first_head, tile.first_row}];
        EXPECT_EQ(part, std::ssize(found));
        found.push_back(piece.slices);
        if (parts == 1) continue;
        EXPECT_EQ(++headers[header_of(0, part)], 1);
        EXPECT_LE(block - part + parts, p_.partition.blocks);
      }
    }
    i64 tiles = 0;
    for (int i = 0; i < p_.batch.packing.sequences; ++i)
      tiles +=
          i64{p_.cache.heads} * ceil_div(sequence_of(c_, p_, i).tokens * c_.group, c_.tile_rows());
    EXPECT_EQ(std::ssize(taken), tiles);
    for (const auto& pieces : pieces_) {
      for (const Piece& piece : pieces) {
        const QueryTile& tile = piece.header.tile;
        const auto& parts = taken[{tile.sequence, tile.first_head, tile.first_row}];
        EXPECT_EQ(std::ssize(parts), piece.header.parts);
        expect_to_tile(parts, slices_of(c_, piece.mask.any));
      }
    }
  }

  /// The busiest block's work over the mean. A piece costs a slice more than it has.
  double imbalance() const {
    std::vector<int> loads;
    for (const auto& pieces : pieces_) {
      loads.push_back(0);
      for (const Piece& piece : pieces) loads.back() += piece.slices.end - piece.slices.first + 1;
    }
    return std::ranges::max(loads) * p_.partition.blocks /
           std::accumulate(loads.begin(), loads.end(), 0.0);
  }

 private:
  static Indices indices_of(std::vector<int>& values) {
    return {{reinterpret_cast<char*>(values.data()), {4, 0}}, 4};
  }

  static void expect_to_tile(std::vector<Slices> parts, Slices whole) {
    std::ranges::sort(parts, {}, [](Slices slices) { return std::pair{slices.first, slices.end}; });
    for (const Slices part : parts) {
      EXPECT_EQ(part.first, whole.first);
      whole.first = part.end;
    }
    EXPECT_EQ(whole.first, whole.end);
  }

  std::vector<Piece> pieces_of(int block) const {
    const int sequences = p_.batch.packing.sequences;
    const auto cost_of = [&](int i) { return sequence_cost(c_, p_, sequence_of(c_, p_, i)); };
    CostTotals all;
    for (int i = 0; i < sequences; ++i) all.add(c_, cost_of(i));
    const Shares shares = shares_of(c_, p_, all);
    std::vector<Piece> pieces;
    const auto keep = [&](const Piece& piece) { pieces.push_back(piece); };
    if (const i64 position = shares.start_of(block); position < all.total) {
      int first = 0;
      i64 skipped = position;
      while (skipped >= cost_of(first).total) skipped -= cost_of(first++).total;
      for_pieces_on_line(
          c_, p_, {sequence_of(c_, p_, first), shares, skipped, all.total - position}, block, keep);
    }
    for (int i = 0; i < sequences; ++i)
      for_dealt_tiles(c_, p_, sequence_of(c_, p_, i), block, keep);
    return pieces;
  }

  Params p_{};
  std::vector<int> offsets_{0}, lengths_;
  Config c_{};
  std::vector<std::vector<Piece>> pieces_;
};

Partition partition_for(int blocks, int whole_cost) {
  return {.blocks = blocks,
          .head_tiles = 1,
          .gap = 128,
          .least_share = 256,
          .whole_cost = whole_cost,
          .tolerated = 1,
          .per_block = 1.0 / blocks};
}

TEST(PrefillSchedule, TakesEverySliceOnce) {
  std::mt19937 random(0);  // NOLINT(cert-msc32-c, cert-msc51-cpp)
  const auto one_of = [&](std::vector<int> values) { return values[random() % values.size()]; };
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<Request> requests(one_of({1, 1, 2, 5, 20}));
    for (Request& request : requests) {
      request.tokens = static_cast<int>(random() % one_of({2, 40, 900}));
      request.length = request.tokens + static_cast<int>(random() % one_of({1, 2000, 1 << 29})) - 3;
    }
    if (trial % 4 == 0) std::ranges::fill(requests, requests[0]);
    SCOPED_TRACE(trial);
    Scheduled(requests, one_of({1, 2, 3}), one_of({1, 6, 16}),
              partition_for(one_of({1, 7, 132}), one_of({0, 640})),
              one_of({100, 4096, max_length, max_length}))
        .expect_every_slice_once();
  }
}

TEST(PrefillSchedule, GivesBlocksEqualWork) {
  std::vector<Request> mixed(60, {1, 5000});
  mixed.push_back({700, 9000});
  const std::vector<Request> batches[] = {{{8192, 8192}},
                                          {{3000, 3000}},
                                          {{2048, 32768}},
                                          {{384, 8192}},
                                          {{512, 8192}},
                                          {{16, 100000}},
                                          std::vector<Request>(8, {1024, 1024}),
                                          {{300, 300}, {5000, 5000}, {2000, 7000}, {900, 900}},
                                          mixed};
  for (const auto& requests : batches) {
    for (const int group : {6, 8, 16})
      EXPECT_LT(Scheduled(requests, 2, group, partition_for(132, 640)).imbalance(), 1.125)
          << requests[0].tokens << ' ' << group;
  }
}

}  // namespace
}  // namespace plait::attention
