#include "pipeshard/mesh/virtual_mesh.h"

#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

using testing::ElementsAre;

TEST(VirtualMesh, SlicesKeepTheClustersNumbers) {
  ASSERT_OK_AND_ASSIGN(const VirtualMesh mesh, VirtualMesh::Local({3, 4}));
  ASSERT_OK_AND_ASSIGN(const VirtualMesh slice, mesh.Slice({1, 3}, {1, 3}));
  EXPECT_EQ(slice.ToString(), "host 1: 5 6; host 2: 9 10");
  ASSERT_OK_AND_ASSIGN(const VirtualMesh corner, slice.Slice({1, 2}, {1, 2}));
  EXPECT_THAT(corner.devices(), ElementsAre(10));
}

TEST(VirtualMesh, PartsMayBeUnequalAndSpanHosts) {
  ASSERT_OK_AND_ASSIGN(const VirtualMesh mesh, VirtualMesh::Create({.devices_per_host = {2, 5}}));
  ASSERT_OK_AND_ASSIGN(const std::vector<VirtualMesh> parts, mesh.Split(3));
  EXPECT_THAT(parts[0].devices_per_host(), ElementsAre(2, 1));
  EXPECT_THAT(parts[1].devices(), ElementsAre(3, 4));
  EXPECT_THAT(parts[2].devices(), ElementsAre(5, 6));
  EXPECT_EQ(parts[1].LinkTo(parts[2]).bytes_per_second,
            mesh.cluster().inside_host.bytes_per_second);
  EXPECT_EQ(parts[0].LinkTo(parts[1]).bytes_per_second,
            mesh.cluster().between_hosts.bytes_per_second);
}

TEST(VirtualMesh, AViewGroupsDevicesAlongEachAxis) {
  ASSERT_OK_AND_ASSIGN(const VirtualMesh mesh, VirtualMesh::Local({2, 3}));
  ASSERT_OK_AND_ASSIGN(const LogicalMesh view, mesh.View(3, 2));
  EXPECT_EQ(view.ToString(), "[[0,1],[2,3],[4,5]]");
  EXPECT_THAT(view.Groups(0), ElementsAre(ElementsAre(0, 2, 4), ElementsAre(1, 3, 5)));
}

TEST(VirtualMesh, ImpossibleShapesAreRefused) {
  EXPECT_TRUE(IsRefused(VirtualMesh::Local({0, 1}), "at least one host"));
  EXPECT_TRUE(IsRefused(VirtualMesh::Local({1, -1}), "at least one device"));
  EXPECT_TRUE(IsRefused(VirtualMesh::Local({INT32_MAX, INT32_MAX}), "at most 65536"));
  EXPECT_TRUE(IsRefused(VirtualMesh::Local({257, 256}), "at most 65536"));
  ASSERT_OK_AND_ASSIGN(const VirtualMesh mesh, VirtualMesh::Local({2, 2}));
  EXPECT_TRUE(IsRefused(mesh.Slice({1, 3}, {0, 1}), "hosts 1 up to 3 of 2 hosts"));
  EXPECT_TRUE(IsRefused(mesh.Slice({0, 1}, {1, 1}), "devices 1 up to 1"));
  EXPECT_TRUE(IsRefused(mesh.Split(5), "4 devices into 5"));
  EXPECT_TRUE(IsRefused(mesh.View(-2, -2), "cannot view"));
}

}  // namespace
}  // namespace pipeshard
