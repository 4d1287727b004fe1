// A GPU's batch of collectives, as one in host memory and the copies to and from there.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "pipeshard/runtime/communicator.h"

namespace pipeshard::cuda {

class StagedBatch {
 public:
  StagedBatch(int rank, int ranks) : rank_(rank), ranks_(ranks) {}

  void Add(const Collective& collective);
  // For a collective in which the rank moves no data, and only checks that its peers agree.
  void AddWithoutData(const Collective& collective);

  int64_t bytes() const { return bytes_; }
  // The batch for a CpuCommunicator, if the staging memory begins there.
  std::vector<Collective> OnHost(std::byte* staging) const;

  // `staging` must be pinned.
  absl::Status CopyInputs(std::byte* staging, cudaStream_t stream) const;
  absl::Status CopyOutputs(const std::byte* staging, cudaStream_t stream) const;

 private:
  // A run of the staging memory. The repeats of a message lie there without gaps.
  struct Area {
    int64_t offset = 0;
    int64_t row_bytes = 0;
  };
  struct Entry {
    Collective collective;
    Area input;
    Area output;
  };

  Area Reserve(const Collective& collective, int64_t count);

  int rank_;
  int ranks_;
  int64_t bytes_ = 0;
  std::vector<Entry> entries_;
};

}  // namespace pipeshard::cuda
