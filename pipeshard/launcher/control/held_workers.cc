#include "pipeshard/launcher/control/held_workers.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <climits>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "pipeshard/base/failure/stall_detector.h"
#include "pipeshard/base/status.h"
#include "pipeshard/launcher/providers/worker_status.h"
#include "pipeshard/plan/query/planned_cluster.h"
#include "pipeshard/proto/worker.grpc.pb.h"
#include "pipeshard/rpc/channel.h"

namespace pipeshard {
namespace {

// A worker that lives grants or refuses a lease well within this, and a lost one fails sooner.
constexpr int kGrantSeconds = 30;
// A worker's connections close before its parent learns why it has ended, which says more.
constexpr std::chrono::milliseconds kTimeToLearnCause(250);

// "ada@login1, process 4711".
std::string DescribeLauncher() {
  std::array<char, HOST_NAME_MAX + 1> host = {};
  gethostname(host.data(), host.size() - 1);
  std::array<char, 4096> room = {};
  passwd entry = {};
  passwd* user = nullptr;
  getpwuid_r(getuid(), &entry, room.data(), room.size(), &user);
  return absl::StrCat(user != nullptr ? user->pw_name : absl::StrCat("user ", getuid()), "@",
                      host.data(), ", process ", getpid());
}

}  // namespace

// The HoldLease call of each host, and one thread that reads them. Thread-safe.
class HeldWorkers::Calls {
 public:
  struct State {
    bool is_granted = false;
    bool is_draining = false;
    absl::Status end;  // Why the call has ended, once it has.
    std::chrono::steady_clock::time_point end_time;
  };

  Calls(const std::vector<Endpoint>& endpoints, const Attempt& attempt)
      : streams_(endpoints.size()), open_(std::ssize(endpoints)) {
    proto::LeaseRequest request;
    request.set_description(DescribeLauncher());
    for (size_t host = 0; host < endpoints.size(); ++host) {
      const Endpoint& endpoint = endpoints[host];
      Stream& stream = streams_[host];
      stream.channel = OpenChannel(endpoint.address, endpoint.secrets, ChannelUse::kLauncher);
      stream.stub = proto::Worker::NewStub(stream.channel);
      StampCall(stream.context, {endpoint.secrets, attempt});
      stream.reader = stream.stub->AsyncHoldLease(&stream.context, request, &queue_, &stream);
    }
    thread_ = std::thread([this] { ReadAll(); });
  }

  ~Calls() {
    for (Stream& stream : streams_) stream.context.TryCancel();
    thread_.join();
  }

  // Returns when each lease is granted or refused, or the time is up.
  void AwaitGrants(const WaitLimits& limits) {
    const auto all_have_answered = [this] {
      return std::ranges::all_of(streams_, [](const Stream& stream) {
        return stream.state.is_granted || !stream.state.end.ok();
      });
    };
    std::unique_lock lock(mutex_);
    for (StallDetector stall(kGrantSeconds); !limits.cancelled() && !stall.HasStalled();) {
      if (changed_.wait_for(lock, kWatchInterval, all_have_answered)) return;
    }
  }

  State state(int host) const {
    const std::lock_guard lock(mutex_);
    return streams_[host].state;
  }
  const std::shared_ptr<grpc::Channel>& channel(int host) const { return streams_[host].channel; }

 private:
  struct Stream {
    enum class Step { kStart, kRead, kFinish };

    std::shared_ptr<grpc::Channel> channel;
    std::unique_ptr<proto::Worker::Stub> stub;
    grpc::ClientContext context;
    std::unique_ptr<grpc::ClientAsyncReader<proto::LeaseEvent>> reader;
    Step awaited = Step::kStart;
    proto::LeaseEvent event;
    grpc::Status status;
    State state;
  };

  void ReadAll() {
    void* tag = nullptr;
    bool ok = false;
    while (open_ > 0 && queue_.Next(&tag, &ok)) Advance(*static_cast<Stream*>(tag), ok);
    queue_.Shutdown();
    while (queue_.Next(&tag, &ok)) {
    }
  }

  void Advance(Stream& stream, bool ok) {
    const std::lock_guard lock(mutex_);
    changed_.notify_all();
    if (stream.awaited == Stream::Step::kFinish) {
      stream.state.end = stream.status.ok() ? absl::UnavailableError("it has ended the lease")
                                            : FromGrpc(stream.status);
      stream.state.end_time = std::chrono::steady_clock::now();
      --open_;
    } else if (!ok) {
      stream.awaited = Stream::Step::kFinish;
      stream.reader->Finish(&stream.status, &stream);
    } else {
      if (std::exchange(stream.awaited, Stream::Step::kRead) == Stream::Step::kRead) {
        stream.state = {.is_granted = true, .is_draining = stream.event.is_draining()};
      }
      stream.reader->Read(&stream.event, &stream);
    }
  }

  grpc::CompletionQueue queue_;
  mutable std::mutex mutex_;  // Guards each stream's state.
  std::condition_variable changed_;
  std::vector<Stream> streams_;
  int64_t open_;
  std::thread thread_;
};

absl::StatusOr<std::unique_ptr<HeldWorkers>> HeldWorkers::Take(std::unique_ptr<WorkerLease> workers,
                                                               const proto::Plan& plan,
                                                               const Attempt& attempt,
                                                               const WaitLimits& limits) {
  std::unique_ptr<HeldWorkers> held(new HeldWorkers(std::move(workers), attempt));
  // Only once a lease is granted has the job before it given its memory back.
  held->calls_->AwaitGrants(limits);
  const std::vector<WorkerAnswer> answers = held->Ask(plan, attempt, limits);
  if (limits.cancelled()) return absl::CancelledError("interrupted while checking the workers");
  ASSIGN_OR_RETURN(held->settings_, CheckWorkers(plan, answers));
  return held;
}

HeldWorkers::HeldWorkers(std::unique_ptr<WorkerLease> workers, const Attempt& attempt)
    : calls_(std::make_unique<Calls>(workers->endpoints(), attempt)),
      workers_(std::move(workers)) {}

HeldWorkers::~HeldWorkers() = default;

std::vector<WorkerAnswer> HeldWorkers::Ask(const proto::Plan& plan, const Attempt& attempt,
                                           const WaitLimits& limits) const {
  const std::vector<Endpoint> all = endpoints();
  const std::vector<bool> gpu_hosts = GpuHosts(plan);
  std::vector<WorkerAnswer> answers;
  std::vector<StatusQuestion> questions;
  std::vector<int> asked;
  for (int host = 0; host < std::ssize(all); ++host) {
    const Calls::State state = calls_->state(host);
    const absl::Status lease = state.is_granted || !state.end.ok()
                                   ? ExplainFirstCall(state.end)
                                   : absl::UnavailableError("it does not answer");
    answers.push_back({all[host].address, lease, proto::WorkerStatus(), workers_->gpus(host)});
    if (!lease.ok() && !absl::IsFailedPrecondition(lease)) {
      answers.back().status = lease;
      continue;
    }
    const bool lists_gpus = gpu_hosts[host] && answers.back().gpus.empty();
    questions.push_back({all[host], attempt, lists_gpus, calls_->channel(host)});
    asked.push_back(host);
  }
  const double seconds = std::max<double>(limits.timeout_seconds, kGrantSeconds);
  auto statuses = DescribeWorkers(questions, {seconds, limits.cancel});
  for (size_t i = 0; i < asked.size(); ++i) answers[asked[i]].status = std::move(statuses[i]);
  for (int host = 0; host < std::ssize(all); ++host) {
    const std::optional<WorkerFault> fault = workers_->FindFault(host);
    if (!fault || answers[host].status.ok()) continue;
    answers[host].status = absl::UnavailableError("its worker " + fault->description);
  }
  return answers;
}

bool HeldWorkers::cores_are_shared() const {
  return workers_->cores_are_shared() ||
         std::ranges::any_of(settings_, &HostSettings::cores_are_shared);
}

std::optional<WorkerFault> HeldWorkers::FindFault(int host) const {
  const std::lock_guard lock(fault_mutex_);
  std::optional<WorkerFault> fault = workers_->FindFault(host);
  const Calls::State state = calls_->state(host);
  const absl::Status& end = state.end;
  if (end.ok()) return fault;
  while (!fault && std::chrono::steady_clock::now() < state.end_time + kTimeToLearnCause) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    fault = workers_->FindFault(host);
  }
  return WorkerFault{.has_ended = true,
                     .description = fault ? fault->description
                                          : absl::StrCat("(", endpoints()[host].address,
                                                         ") was lost: ", end.message())};
}

bool HeldWorkers::IsDraining(int host) const { return calls_->state(host).is_draining; }

}  // namespace pipeshard
