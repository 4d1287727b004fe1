// What a GPU gives to a communicator that has CPU ranks too.
#pragma once

#include <memory>

#include "pipeshard/runtime/communicator.h"
#include "pipeshard/runtime/cpu/backend.h"
#include "pipeshard/runtime/cuda/driver/resources.h"
#include "pipeshard/runtime/cuda/operation.h"
#include "pipeshard/runtime/transport/doorbell.h"
#include "pipeshard/runtime/transport/local_transport.h"

namespace pipeshard::cuda {

// It is used on the device's thread, and outlives the device's communicators and operations.
class CommunicatorContext {
 public:
  virtual ~CommunicatorContext() = default;

  virtual const CpuOptions& host_options() const = 0;
  virtual LocalTransport& local_transport() = 0;  // Between the GPUs of this host.
  virtual Doorbell& doorbell() = 0;
  virtual Resources& resources() = 0;

  // All members must be GPUs, and the id, which may be negative, must be unique in the job. Its key
  // is among those of rank 0's back end. The device connects it, watches it for errors and aborts
  // it. Its operations are CudaOperations, and use no NCCL if there is one member.
  virtual std::unique_ptr<Communicator> CreateNcclCommunicator(CommunicatorSpec spec) = 0;

  // FinishLoading gives the first such error, and the device then runs nothing.
  virtual void FailLoading(absl::Status error) = 0;
};

// For a GPU's end of a communicator whose members are not all GPUs. Its operations are
// CudaOperations.
std::unique_ptr<Communicator> CreateMixedCommunicator(CommunicatorSpec spec,
                                                      CommunicatorContext& context);

}  // namespace pipeshard::cuda
