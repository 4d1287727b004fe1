#include "pipeshard/plan/cost/link_cost.h"

#include "gmock/gmock.h"

namespace pipeshard {
namespace {

const Cluster kTwoHostsOfFour = {
    .devices_per_host = {4, 4}, .inside_host = {100, 1}, .between_hosts = {10, 7}};
const std::vector<int> kHostsOfEight = {0, 0, 0, 0, 1, 1, 1, 1};

double GatherSeconds(int columns, int axes, double bytes) {
  const CollectiveTraffic traffic(GroupsAlong(kHostsOfEight, columns, axes), kTwoHostsOfFour);
  return CollectiveSeconds(traffic.link, proto::Collective::ALL_GATHER, bytes);
}

TEST(LinkCost, GroupsFollowTheirAxes) {
  const std::vector<int> places = {0, 1, 2, 3, 4, 5};
  EXPECT_EQ(GroupsAlong(places, 3, proto::COLUMN_AXIS), (DeviceGroups{{0, 1, 2}, {3, 4, 5}}));
  EXPECT_EQ(GroupsAlong(places, 3, proto::ROW_AXIS), (DeviceGroups{{0, 3}, {1, 4}, {2, 5}}));
  EXPECT_EQ(GroupsAlong(places, 3, proto::BOTH_AXES), DeviceGroups{places});
}

TEST(LinkCost, TheGroupsOfAHostShareItsLink) {
  EXPECT_DOUBLE_EQ(GatherSeconds(4, proto::COLUMN_AXIS, 400), 2 * 1 + 300 / 100.0);
  EXPECT_DOUBLE_EQ(GatherSeconds(4, proto::ROW_AXIS, 400), 7 + 4 * 200 / 10.0);
  EXPECT_DOUBLE_EQ(GatherSeconds(4, proto::BOTH_AXES, 400), 2 + 7 + 300 / 100.0 + 200 / 10.0);
  EXPECT_EQ(GatherSeconds(1, proto::COLUMN_AXIS, 400), 0);
}

}  // namespace
}  // namespace pipeshard
