#include "pipeshard/mesh/cluster_file.h"

#include <cmath>

#include "absl/strings/str_replace.h"
#include "pipeshard/mesh/host_addresses.h"
#include "pipeshard/mesh/virtual_mesh.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

using testing::ElementsAre;

constexpr const char* kMixed = R"(version: 1
# Two new hosts, and an old one.
hosts { count: 2  devices: 8  kind: "a100-80gb" }
hosts { devices: 3  kind: "v100-16gb"  speed: 0.5  bf16_tflops: 80  memory_gib: 1.5 }
between_hosts { gigabits_per_second: 25  latency_microseconds: 30 }
)";

TEST(ClusterFile, FiguresAreTheKindsUnlessStated) {
  ASSERT_OK_AND_ASSIGN(const Cluster cluster, ParseCluster(kMixed));
  ASSERT_OK_AND_ASSIGN(const Cluster newer, PresetCluster("a100-80gb", 1, 1));
  ASSERT_OK_AND_ASSIGN(const Cluster older, PresetCluster("v100-16gb", 1, 1));
  EXPECT_THAT(cluster.devices_per_host, ElementsAre(8, 8, 3));
  EXPECT_EQ(cluster.DeviceOf(1), newer.device);
  EXPECT_EQ(cluster.DeviceOf(2).flops_per_second, older.device.flops_per_second / 2);
  EXPECT_EQ(cluster.DeviceOf(2).bf16_flops_per_second, 40e12);
  EXPECT_EQ(cluster.DeviceOf(2).memory_bytes, 3 << 29);
  EXPECT_EQ(cluster.inside_host, older.inside_host);
  EXPECT_EQ(cluster.between_hosts, (Link{3.125e9, 30e-6}));
}

TEST(ClusterFile, TheShortestFileDescribesDefaultCpus) {
  ASSERT_OK_AND_ASSIGN(const Cluster cluster, ParseCluster("hosts { devices: 2 }"));
  EXPECT_EQ(cluster, Cluster{.devices_per_host = {2}});
}

TEST(ClusterFile, AddressesCountHostsAndSurvivePrinting) {
  const ScratchFolder folder;
  const std::string path = folder.Write(
      "hosts",
      R"(hosts { address: ["a:1", "b:1"] devices: 2 } hosts { address: "c:1" devices: 1 })");
  ASSERT_OK_AND_ASSIGN(const Cluster cluster, LoadCluster(path));
  EXPECT_THAT(cluster.devices_per_host, ElementsAre(2, 2, 1));
  const std::string printed = PrintClusterAt(cluster, LoadHostAddresses(path).value());
  EXPECT_THAT(LoadHostAddresses(folder.Write("printed", printed)).value(),
              ElementsAre("a:1", "b:1", "c:1"));
}

TEST(ClusterFile, EveryHostHasOneAddressOrNoneHasAny) {
  EXPECT_TRUE(IsRefused(ParseCluster("hosts { address: 'a:1' devices: 1 }\nhosts { devices: 1 }"),
                        "line 2: these hosts have no address"));
  EXPECT_TRUE(
      IsRefused(ParseCluster("hosts { address: 'a:1' count: 2 devices: 1 }"), "count is 2"));
  EXPECT_TRUE(IsRefused(ParseCluster("hosts { address: 'a:1, b:1' devices: 1 }"), "list several"));
}

TEST(ClusterFile, PrintingKeepsEveryFigure) {
  ASSERT_OK_AND_ASSIGN(Cluster mixed, ParseCluster(kMixed));
  mixed.device_of_host[1].memory_bytes = 123'456'789;
  mixed.step_overhead_seconds = 0;
  std::vector<Cluster> clusters = {mixed};
  for (const char* kind : {"cpu", "v100-16gb", "a100-80gb", "h100-80gb"}) {
    ASSERT_OK_AND_ASSIGN(clusters.emplace_back(), PresetCluster(kind, 128, 8));
  }
  for (const Cluster& cluster : clusters) {
    const std::string text = PrintCluster(cluster);
    ASSERT_OK_AND_ASSIGN(const Cluster parsed, ParseCluster(text));
    EXPECT_EQ(parsed, cluster) << text;
    EXPECT_LT(text.size(), 2000);
  }
}

TEST(ClusterFile, AByteOrderMarkAndLineEndsChangeNothing) {
  const ScratchFolder folder;
  for (const char* end : {"\r\n", "\r"}) {
    const std::string text = "\xEF\xBB\xBF" + absl::StrReplaceAll(kMixed, {{"\n", end}});
    ASSERT_OK_AND_ASSIGN(const Cluster loaded, LoadCluster(folder.Write("cluster.txt", text)));
    EXPECT_EQ(loaded, *ParseCluster(kMixed));
  }
}

TEST(ClusterFile, ErrorsNameTheLineAndTheCause) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "no hosts"},
      {"version: 2\nracks { }", "line 1: this release reads version 1"},
      {"hosts {\n  device: 2 }", "no field named \"device\""},
      {"hosts {\n  devices: two }", "line 2, column 12"},
      {"\nhosts { count: 2 }", "line 2: hosts need `devices: N`"},
      {"hosts { devices: 1\n count: 0 }", "line 2: count must be at least 1"},
      {"hosts { devices: 1 }\nhosts { devices: 1\n kind: 'tpu' }", "line 3: 'tpu' is not one of"},
      {"hosts { devices: 1\n speed: 0 }", "line 2: speed must be"},
      {"hosts { devices: 1\n memory_gib: -1 }", "line 2: memory_gib must be"},
      {"hosts { devices: 1\n bf16_tflops: nan }", "line 2: bf16_tflops must be"},
      {"hosts { devices: 1 }\ninside_host {\n gigabits_per_second: inf }", "line 3: gigabits"},
      {"inside_host { gigabits_per_second: 8 gigabytes_per_second: 1 }", "along with"},
      {"hosts { count: 2000000000 devices: 2000000000 }", "at most 65536 devices"},
      {"hosts { devices: 65536 }\nhosts { devices: 1 }", "line 2: a cluster may have at most"},
      {std::string("\xFF\xFEh\0", 4), "save it as UTF-8"},
      {std::string((32 << 20) + 1, ' '), "at most 32"},
  };
  for (const auto& [text, cause] : cases) EXPECT_TRUE(IsRefused(ParseCluster(text), cause));
}

TEST(Cluster, AMeshRefusesEveryImpossibleFigure) {
  const auto refuses = [](Cluster cluster, const char* cause) {
    cluster.devices_per_host = {1, 1};
    return IsRefused(VirtualMesh::Create(cluster), cause);
  };
  EXPECT_TRUE(refuses({.device = {.bf16_flops_per_second = 0}}, "bf16_tflops"));
  EXPECT_TRUE(refuses({.device = {.kernel_seconds = NAN}}, "kernel_microseconds"));
  EXPECT_TRUE(refuses({.inside_host = {1e9, -1}}, "inside_host: latency"));
  EXPECT_TRUE(refuses({.between_hosts = {}}, "between_hosts: gigabytes_per_second"));
  EXPECT_TRUE(refuses({.device_of_host = {{}, {.memory_bytes = -1}}}, "host 1: memory_gib"));
  EXPECT_TRUE(refuses({.device_of_host = {DeviceSpec{}}}, "2 hosts, but"));
  EXPECT_TRUE(refuses({.step_overhead_seconds = INFINITY}, "step_overhead"));
}

}  // namespace
}  // namespace pipeshard
