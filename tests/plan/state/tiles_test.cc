// The arithmetic of tiles and routes, against counting one element at a time.
#include <numeric>
#include <random>
#include <set>

#include "pipeshard/plan/state/state_tile.h"
#include "pipeshard/plan/verify/route_access.h"
#include "tests/runtime/support/plan_builder.h"
#include "tests/support/status_matchers.h"
#include "tests/support/two_axes.h"

namespace pipeshard {
namespace {

using testing::ElementsAre;

TEST(MeshPlaceTest, GroupsRunAlongTheirAxes) {
  const MeshPlace place = {.shape = {2, 3}, .position = 5};
  EXPECT_THAT(place.GroupPositions(kNoAxis), ElementsAre(5));
  EXPECT_THAT(place.GroupPositions(kRowAxis), ElementsAre(2, 5));
  EXPECT_THAT(place.GroupPositions(kColumnAxis), ElementsAre(3, 4, 5));
  EXPECT_THAT(place.GroupPositions(kBothAxes), ElementsAre(0, 1, 2, 3, 4, 5));
  for (const auto axes : {kNoAxis, kRowAxis, kColumnAxis, kBothAxes}) {
    EXPECT_EQ(place.GroupPositions(axes)[place.Rank(axes)], 5);
  }
}

TEST(MeshPlaceTest, TilesAreThoseOfALayout) {
  for (const auto axes : {kNoAxis, kRowAxis, kColumnAxis, kBothAxes}) {
    for (int64_t size = 0; size < 30; ++size) {
      const DimFactor factor = {.size = size};
      const auto along = [&](int axis) {
        return (axes & axis) != 0 ? AxisLayout(Split{factor}) : Replicated{};
      };
      const Layout layout({along(kRowAxis), along(kColumnAxis)});
      for (int position = 0; position < 12; ++position) {
        ASSERT_EQ((MeshPlace{{3, 4}, position}.Tile(TilesAlong(axes, size))),
                  layout.Tile(factor, {3, 4}, {position / 4, position % 4}));
      }
    }
  }
}

bool Holds(const Shape& shape, const proto::Location& location, const MeshPlace& place,
           int64_t element) {
  return std::ranges::all_of(location.factors(), [&](const proto::Location::Factor& factor) {
    const int64_t along_dim = element / DenseStrides(shape)[factor.dim()] % shape[factor.dim()];
    const int64_t index = along_dim / factor.inner() % factor.tiles().size();
    const Interval tile = place.Tile(factor.tiles());
    return index >= tile.begin && index < tile.end;
  });
}

absl::Span<std::byte> AsSpan(std::vector<int64_t>& values) {
  return {reinterpret_cast<std::byte*>(values.data()), values.size() * sizeof(int64_t)};
}

void ExpectToCutAndPaste(const proto::State& state, const MeshPlace& place, Interval range) {
  const proto::Location& location = state.locations(0);
  int64_t before = 0;
  std::vector<int64_t> whole;
  std::vector<int64_t> share;
  std::vector<int64_t> pasted;
  for (int64_t element = 0; element < range.end; ++element) {
    const bool is_held = Holds(ShapeOf(state), location, place, element);
    if (element < range.begin) {
      before += is_held ? 1 : 0;
      continue;
    }
    whole.push_back(element);
    pasted.push_back(is_held ? element : -1);
    if (is_held) share.push_back(element);
  }
  const StateTile tile(state, location, place);
  ASSERT_EQ(tile.BytesOf(range), (Interval{8 * before, 8 * (before + std::ssize(share))}));
  std::vector<int64_t> cut(share.size());
  tile.Cut(range, AsSpan(whole), AsSpan(cut));
  EXPECT_EQ(cut, share);
  std::ranges::fill(whole, -1);
  tile.Paste(range, AsSpan(share), AsSpan(whole));
  EXPECT_EQ(whole, pasted);
}

TEST(StateTileTest, CutsAndPastesAnyRange) {
  const std::vector<std::vector<proto::Location::Factor>> layouts = {
      {},
      {Factor(0, kBothAxes, 5)},
      {Factor(1, kRowAxis, 2, 3)},
      {Factor(2, kColumnAxis, 2), Factor(0, kRowAxis, 5)},
      {Factor(1, kRowAxis, 3), Factor(1, kColumnAxis, 2, 6)},
      {Factor(1, kRowAxis, 1, 3), Factor(1, kColumnAxis, 4, 3)}};
  std::mt19937 random(1);
  for (const auto& factors : layouts) {
    PlanBuilder plan({1}, {{0}}, 1);
    proto::State& state = plan.Shard(0, {5, 12, 2}, factors);
    state.set_type(proto::INT64);
    ASSERT_OK(CheckFactors(state, state.locations(0)));
    for (int trial = 0; trial < 60; ++trial) {
      const auto begin = static_cast<int64_t>(random() % 120);
      const Interval range = {begin, begin + static_cast<int64_t>(random() % (121 - begin))};
      ExpectToCutAndPaste(state, {{2, 3}, trial % 6}, trial < 6 ? Interval{0, 120} : range);
    }
  }
}

TEST(RouteAccessTest, WritesAreExact) {
  std::mt19937 random(2);
  const auto pick = [&](int count) { return static_cast<int64_t>(random() % count); };
  int accepted = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    proto::Route route;
    std::multiset<int64_t> floats;
    for (int i = 0; i < 3; ++i) {
      const int64_t offset = pick(6), size = pick(3), repeats = pick(3), stride = 1 + 2 * pick(3);
      *route.add_pieces() = Repeated(Piece(0, 0, 0, offset, size), repeats, 0, stride);
      for (int64_t j = 0; j < size * (repeats + 1); ++j) {
        floats.insert(offset + j / size * stride + j % size);
      }
    }
    const absl::StatusOr<RouteAccess> access = AccessOf(route);
    ASSERT_EQ(access.ok(), std::ranges::adjacent_find(floats) == floats.end())
        << route.DebugString();
    if (!access.ok()) continue;
    ++accepted;
    for (int64_t i = 0; i < 20; ++i) {
      ASSERT_EQ(access->writes.at(0).Contains({4 * i, 4 * i + 4}), floats.contains(i));
    }
  }
  EXPECT_GT(accepted, 500);
}

TEST(RouteAccessTest, RepeatsThatInterleaveAreNeverCounted) {
  constexpr int64_t kRows = int64_t{1} << 40;
  proto::Route route;
  *route.add_pieces() = Repeated(Piece(1, 0, 0, 3, 2), kRows - 1, 2, 5);
  EXPECT_TRUE(IsRefused(AccessOf(route), "scatters more than"));
  *route.add_pieces() = Repeated(Piece(0, 0, 0, 0, 3), kRows - 1, 3, 5);
  ASSERT_OK_AND_ASSIGN(const RouteAccess access, AccessOf(route));
  EXPECT_TRUE(access.writes.at(0).Contains({0, kRows * 5 * 4}));
  EXPECT_EQ(access.reads.at(1).end(), kRows * 2 * 4);
}

}  // namespace
}  // namespace pipeshard
