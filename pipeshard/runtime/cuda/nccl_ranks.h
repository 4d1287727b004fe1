#pragma once

#include <atomic>
#include <map>
#include <memory>

#include "pipeshard/runtime/communicator.h"
#include "pipeshard/runtime/cuda/communicator_context.h"

namespace pipeshard::cuda {

class NcclCommunicator;

// Makes the key that rank 0 gives to the others.
absl::StatusOr<std::string> CreateNcclKey();

// One device's ends of its NCCL communicators, none of whose calls blocks on another rank. The GPU
// must be current.
class NcclRanks {
 public:
  explicit NcclRanks(CommunicatorContext& context) : context_(context) {}

  // The result must not outlive this.
  std::unique_ptr<Communicator> Create(CommunicatorSpec spec);

  // Joins those that are new, and makes the connections that their new operations need. All
  // devices go by rising id, so the lowest unfinished one always has all of its ranks.
  absl::Status Connect(const CommunicatorKeys& keys, const std::atomic<bool>& aborted);
  // The first error that NCCL has met in the background.
  absl::Status Poll() const;
  // Ends their kernels. None can be used afterwards.
  void Abort();

  // For any thread. Rises with each communicator that connects.
  int64_t progress() const { return progress_.load(std::memory_order_relaxed); }

 private:
  friend class NcclCommunicator;

  CommunicatorContext& context_;
  std::map<int, NcclCommunicator*> communicators_;  // Those with more than one rank, by id.
  cudaStream_t warming_stream_ = nullptr;
  cudaEvent_t warmed_ = nullptr;
  std::atomic<int64_t> progress_ = 0;
};

}  // namespace pipeshard::cuda
