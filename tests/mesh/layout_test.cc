#include "pipeshard/mesh/layout.h"

#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

TEST(Layout, AFactorSplitsIntoUnequalTiles) {
  const Layout rows({Split{{.dim = 0, .size = 8, .inner = 16}}});
  EXPECT_EQ(rows.TileShape({128, 32}, {3}, {0}), (Shape{48, 32}));
  EXPECT_EQ(rows.TileShape({128, 32}, {3}, {1}), (Shape{48, 32}));
  EXPECT_EQ(rows.TileShape({128, 32}, {3}, {2}), (Shape{32, 32}));
}

TEST(Layout, DevicesDivideTheTileOfAMicrobatch) {
  const DimFactor batch = {.dim = 0, .size = 8};
  const Layout layout({Split{batch}, Split{batch}});
  EXPECT_EQ(layout.Tile(batch, {3, 2}, {1, 0}), (Interval{3, 5}));
  EXPECT_EQ(layout.Tile(batch, {3, 2}, {1, 1}), (Interval{5, 6}));
  EXPECT_EQ(layout.Tile(batch, {3, 4}, {2, 3}).size(), 0);
}

}  // namespace
}  // namespace pipeshard
