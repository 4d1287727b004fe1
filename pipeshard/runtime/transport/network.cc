#include "pipeshard/runtime/transport/network.h"

#include "pipeshard/base/failure/stall_detector.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/runtime/transport/grpc_transport.h"
#include "pipeshard/runtime/transport/ucx_transport.h"

namespace pipeshard {

absl::StatusOr<std::unique_ptr<Network>> CreateNetwork(const NetworkOptions& options) {
  const bool is_encrypted = options.caller.secrets.encrypts_tensors();
  if (is_encrypted && options.kind == TransportKind::kTcp) {
    return InvalidArgument(
        "the tcp transport is not encrypted; with the --tls flags, leave --transport out");
  }
  if (is_encrypted || options.kind == TransportKind::kGrpc) return GrpcTransport::Create(options);
  return CreateUcxTransport(options);
}

absl::Status AwaitAnswer(double timeout_seconds, absl::FunctionRef<bool()> is_cancelled,
                         absl::FunctionRef<absl::StatusOr<bool>()> has_answered) {
  for (StallDetector detector(timeout_seconds); !is_cancelled();) {
    ASSIGN_OR_RETURN(const bool answered, has_answered());
    if (answered) return absl::OkStatus();
    if (detector.HasStalled()) {
      return absl::DeadlineExceededError(
          absl::StrCat("no answer in ", FormatSeconds(timeout_seconds)));
    }
  }
  return absl::CancelledError("cancelled");
}

}  // namespace pipeshard
