#include "pipeshard/launcher/providers/worker_status.h"

#include <algorithm>
#include <chrono>

#include "absl/strings/match.h"
#include "pipeshard/base/status.h"
#include "pipeshard/proto/worker.grpc.pb.h"
#include "pipeshard/rpc/channel.h"
#include "pipeshard/rpc/version.h"

namespace pipeshard {
namespace {

struct StatusCall {
  std::unique_ptr<proto::Worker::Stub> stub;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientAsyncResponseReader<proto::WorkerStatus>> reader;
  proto::WorkerStatus answer;
  grpc::Status status;

  void Start(const StatusQuestion& question, double seconds, grpc::CompletionQueue& queue) {
    constexpr double kMostSeconds = 1e6;  // A clock holds it.
    const Endpoint& endpoint = question.endpoint;
    stub = proto::Worker::NewStub(
        question.channel != nullptr
            ? question.channel
            : OpenChannel(endpoint.address, endpoint.secrets, ChannelUse::kLauncher));
    StampCall(context, {endpoint.secrets, question.attempt});
    if (question.lists_gpus) context.AddMetadata(kListGpusKey, "1");
    const auto milliseconds = static_cast<int64_t>(std::min(seconds, kMostSeconds) * 1000);
    context.set_deadline(std::chrono::system_clock::now() +
                         std::chrono::milliseconds(milliseconds));
    reader = stub->AsyncDescribe(&context, {}, &queue);
    reader->Finish(&answer, &status, this);
  }
};

}  // namespace

std::vector<absl::StatusOr<proto::WorkerStatus>> DescribeWorkers(
    const std::vector<StatusQuestion>& questions, const WaitLimits& limits) {
  grpc::CompletionQueue queue;
  std::vector<StatusCall> calls(questions.size());
  for (size_t i = 0; i < calls.size(); ++i) {
    calls[i].Start(questions[i], limits.timeout_seconds, queue);
  }
  queue.Shutdown();
  void* tag = nullptr;
  bool ok = false;
  constexpr std::chrono::milliseconds kLookForCancel(50);
  while (queue.AsyncNext(&tag, &ok, std::chrono::system_clock::now() + kLookForCancel) !=
         grpc::CompletionQueue::SHUTDOWN) {
    if (!limits.cancelled()) continue;
    for (StatusCall& call : calls) call.context.TryCancel();
  }
  std::vector<absl::StatusOr<proto::WorkerStatus>> answers;
  for (StatusCall& call : calls) {
    if (call.status.ok()) {
      answers.emplace_back(std::move(call.answer));
    } else {
      answers.emplace_back(ExplainFirstCall(FromGrpc(call.status)));
    }
  }
  return answers;
}

absl::Status ExplainFirstCall(const absl::Status& status) {
  const absl::string_view message = status.message();
  if (absl::IsUnauthenticated(status)) {
    return absl::UnauthenticatedError(
        absl::StrCat(message, "; give it in --token-file or $PIPESHARD_TOKEN"));
  }
  if (absl::IsUnimplemented(status)) {
    return InvalidArgument("what listens there is no worker of this version of Pipeshard");
  }
  if (absl::IsDeadlineExceeded(status)) return absl::UnavailableError("it does not answer");
  if (!absl::IsUnavailable(status)) return status;
  if (absl::StartsWith(message, "DNS resolution failed")) {
    return absl::UnavailableError("its name cannot be resolved");
  }
  if (absl::StrContains(message, "Connection refused")) {
    return absl::UnavailableError("nothing listens there; is `pipeshard worker` running?");
  }
  if (absl::StrContains(message, "handshake failed")) {
    return absl::UnauthenticatedError(
        "its token or TLS settings are not this launcher's; give its token in --token-file or "
        "$PIPESHARD_TOKEN");
  }
  if (absl::StartsWith(message, "failed to connect")) {
    return absl::UnavailableError(absl::StrCat(
        "it is out of reach or frozen, or it needs a token or other TLS settings (", message, ")"));
  }
  return status;
}

}  // namespace pipeshard
