#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "pipeshard/runtime/operation.h"

namespace pipeshard {

// An operation as a CPU stream runs it: in pieces, none of which waits.
class CpuOperation : public Operation {
 public:
  enum class Step {
    kBlocked,  // The device's doorbell rings when it is worth trying again.
    kMoved,
    kFinished,  // The next call of Advance starts the operation afresh.
  };

  // Runs at most one kernel, or one round of a collective.
  virtual absl::StatusOr<Step> Advance() = 0;

  // Whether Advance runs kernels. Transfers go before those, since peers wait for them.
  virtual bool computes() const = 0;

  // The ranks that it is blocked on, for a message; empty if there are none.
  virtual std::string MissingRanks() const = 0;
};

}  // namespace pipeshard
