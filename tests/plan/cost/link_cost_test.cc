#include "pipeshard/plan/cost/link_cost.h"

#include "gmock/gmock.h"
#include "tests/support/two_axes.h"

namespace pipeshard {
namespace {

const Cluster kTwoHostsOfFour = {
    .devices_per_host = {4, 4}, .inside_host = {100, 1}, .between_hosts = {10, 7}};
const std::vector<int> kHostsOfEight = {0, 0, 0, 0, 1, 1, 1, 1};

double GatherSeconds(int columns, int axes, double bytes) {
  const CollectiveTraffic traffic(GroupsAlong(kHostsOfEight, {8 / columns, columns}, axes),
                                  kTwoHostsOfFour);
  return CollectiveSeconds(traffic.link, proto::Collective::ALL_GATHER, bytes);
}

TEST(LinkCost, GroupsFollowTheirAxes) {
  const std::vector<int> places = {0, 1, 2, 3, 4, 5};
  EXPECT_EQ(GroupsAlong(places, {2, 3}, kColumnAxis), (DeviceGroups{{0, 1, 2}, {3, 4, 5}}));
  EXPECT_EQ(GroupsAlong(places, {2, 3}, kRowAxis), (DeviceGroups{{0, 3}, {1, 4}, {2, 5}}));
  EXPECT_EQ(GroupsAlong(places, {2, 3}, kBothAxes), DeviceGroups{places});
}

TEST(LinkCost, TheGroupsOfAHostShareItsLink) {
  EXPECT_DOUBLE_EQ(GatherSeconds(4, kColumnAxis, 400), 2 * 1 + 300 / 100.0);
  EXPECT_DOUBLE_EQ(GatherSeconds(4, kRowAxis, 400), 7 + 4 * 200 / 10.0);
  EXPECT_DOUBLE_EQ(GatherSeconds(4, kBothAxes, 400), 2 + 7 + 300 / 100.0 + 200 / 10.0);
  EXPECT_EQ(GatherSeconds(1, kColumnAxis, 400), 0);
}

}  // namespace
}  // namespace pipeshard
