// What `pipeshard bench` times.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "pipeshard/base/dtype.h"
#include "pipeshard/base/transport_kind.h"
#include "pipeshard/cli/common/flag_values.h"
#include "pipeshard/mesh/virtual_mesh.h"

namespace pipeshard::cli {

enum class BenchOp : uint8_t {
  kSendReceive,
  kBroadcast,
  kReduce,
  kAllReduce,
  kAllGather,
  kReduceScatter,
  kGather,
  kScatter,
  kAllToAll,
  kBarrier,
};

// In the order of the enumeration.
inline Choices<BenchOp> BenchOps() {
  return {{"send-recv", BenchOp::kSendReceive}, {"broadcast", BenchOp::kBroadcast},
          {"reduce", BenchOp::kReduce},         {"all-reduce", BenchOp::kAllReduce},
          {"all-gather", BenchOp::kAllGather},  {"reduce-scatter", BenchOp::kReduceScatter},
          {"gather", BenchOp::kGather},         {"scatter", BenchOp::kScatter},
          {"all-to-all", BenchOp::kAllToAll},   {"barrier", BenchOp::kBarrier}};
}

struct BenchFlags {
  int ranks() const { return mesh.hosts * mesh.devices_per_host; }
  std::string op_name() const { return BenchOps()[static_cast<int>(op)].first; }

  BenchOp op = BenchOp::kAllReduce;
  VirtualMesh::LocalShape mesh = {.hosts = 1, .devices_per_host = 2};
  std::vector<int64_t> sizes;  // In bytes, of a tensor or of one rank's part of it.
  DType dtype = DType::kFloat32;
  TransportKind transport = TransportKind::kAutomatic;
  int count = 1;  // Operations in one timed call, each on buffers of its own.
  bool coalesce = false;
  bool json = false;
  std::vector<std::string> words;  // The command line, which the hosts' processes get too.
};

}  // namespace pipeshard::cli
