// A cluster that is accepted must also survive printing, since a plan stores it that way.
#include "pipeshard/base/check.h"
#include "pipeshard/mesh/cluster_file.h"
#include "tests/fuzz/support.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using pipeshard::ParseCluster;
  using pipeshard::PrintCluster;
  const auto cluster = ParseCluster(pipeshard::fuzz::TextOf(data, size));
  if (cluster.ok()) {
    const std::string printed = PrintCluster(*cluster);
    PIPESHARD_CHECK(PrintCluster(ParseCluster(printed).value()) == printed);
  }
  return pipeshard::fuzz::Judge(cluster.status());
}
