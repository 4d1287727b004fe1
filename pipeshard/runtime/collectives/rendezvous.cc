#include "pipeshard/runtime/collectives/rendezvous.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

#include "absl/strings/str_join.h"
#include "pipeshard/base/failure/stall_detector.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/proto/rendezvous.grpc.pb.h"
#include "pipeshard/runtime/transport/grpc_server.h"
#include "pipeshard/runtime/transport/grpc_support.h"

namespace pipeshard::collectives::internal {
namespace {

using WallClock = std::chrono::system_clock;
using Seconds = std::chrono::duration<double>;

// How long an answer gets to reach its caller, past the deadline or before the server stops.
constexpr std::chrono::milliseconds kAnswerTime(300);
constexpr double kLongestWaitSeconds = 1e8;  // Keeps the clock's arithmetic in range.
constexpr size_t kMaxMissingInMessage = 16;

WallClock::time_point After(double seconds) {
  const double bounded = seconds > 0 ? std::min(seconds, kLongestWaitSeconds) : 0;
  return WallClock::now() + std::chrono::duration_cast<WallClock::duration>(Seconds(bounded));
}

// The first error ends the meetings for everyone.
class MeetingService final : public proto::Rendezvous::Service {
 public:
  explicit MeetingService(ProcessOptions options) : options_(std::move(options)) {}

  grpc::Status Meet(grpc::ServerContext* context, const proto::Arrival* arrival,
                    proto::Meeting* meeting) override {
    if (!AuthenticateCall(*context, {options_.token}).ok()) {
      return ToGrpc(absl::UnauthenticatedError("rank 0 has another token"));
    }
    return ToGrpc(Attend(*arrival, *meeting));
  }

  absl::Status Attend(const proto::Arrival& arrival, proto::Meeting& meeting) {
    std::unique_lock lock(mutex_);
    Arrivals& arrivals = rounds_[arrival.round()];
    error_.Update(Admit(arrival, arrivals));
    const auto is_full = [&] { return std::ssize(arrivals) == options_.size; };
    const auto is_over = [&] { return is_full() || !error_.ok(); };
    if (!changed_.wait_until(lock, After(arrival.seconds()), is_over)) error_ = Absent(arrivals);
    changed_.notify_all();
    RETURN_IF_ERROR(error_);
    for (const auto& [rank, each] : arrivals) *meeting.add_arrivals() = each;
    return absl::OkStatus();
  }

  void Close() {
    const std::lock_guard lock(mutex_);
    error_.Update(absl::UnavailableError("rank 0 has left"));
    changed_.notify_all();
  }

 private:
  using Arrivals = std::map<int, proto::Arrival>;

  absl::Status Admit(const proto::Arrival& arrival, Arrivals& arrivals) const {
    const int rank = arrival.rank();
    if (arrival.size() != options_.size || rank < 0 || rank >= options_.size) {
      return InvalidArgument("rank 0 expects ", Plural(options_.size, "rank"), ", but rank ", rank,
                             " expects ", arrival.size());
    }
    if (arrival.transport() != static_cast<int>(options_.transport)) {
      return InvalidArgument("rank 0 and rank ", rank, " ask for different transports");
    }
    if (arrivals.emplace(rank, arrival).second) return absl::OkStatus();
    return InvalidArgument("two processes say that they are rank ", rank);
  }

  absl::Status Absent(const Arrivals& arrivals) const {
    std::vector<std::string> names;
    for (int rank = 0; rank < options_.size && names.size() <= kMaxMissingInMessage; ++rank) {
      if (arrivals.contains(rank)) continue;
      names.push_back(names.size() == kMaxMissingInMessage ? "others"
                                                           : absl::StrCat("rank ", rank));
    }
    return absl::DeadlineExceededError(
        absl::StrCat(absl::StrJoin(names, " and "), " did not come in time"));
  }

  const ProcessOptions options_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<int, Arrivals> rounds_;
  absl::Status error_;
};

class GrpcRendezvous final : public Rendezvous {
 public:
  GrpcRendezvous(const ProcessOptions& options, Secrets secrets)
      : options_(options), secrets_(std::move(secrets)), service_(options) {}
  ~GrpcRendezvous() override { service_.Close(); }

  absl::Status Listen() {
    ASSIGN_OR_RETURN(server_, GrpcServer::Start(options_.address, secrets_, &service_));
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<RankInfo>> Meet(const RankInfo& own) override {
    proto::Arrival arrival = ArrivalOf(own);
    proto::Meeting meeting;
    const absl::Status status =
        server_ == nullptr ? Call(arrival, meeting) : service_.Attend(arrival, meeting);
    if (!status.ok() && server_ != nullptr) std::this_thread::sleep_for(kAnswerTime);
    RETURN_IF_ERROR(At(absl::StrCat("meeting at ", options_.address), status));
    if (meeting.arrivals_size() != options_.size) {
      return absl::InternalError(absl::StrCat(options_.address, " did not list every rank"));
    }
    ++round_;
    std::vector<RankInfo> ranks;
    for (const proto::Arrival& each : meeting.arrivals()) {
      ranks.push_back({each.host(), each.has_island() ? std::optional(each.island()) : std::nullopt,
                       each.network_address()});
    }
    return ranks;
  }

 private:
  proto::Arrival ArrivalOf(const RankInfo& info) const {
    proto::Arrival arrival;
    arrival.set_round(round_);
    arrival.set_rank(options_.rank);
    arrival.set_size(options_.size);
    arrival.set_seconds(options_.timeout_seconds);
    arrival.set_transport(static_cast<int>(options_.transport));
    arrival.set_host(info.host);
    if (info.island) arrival.set_island(*info.island);
    arrival.set_network_address(info.network_address);
    return arrival;
  }

  absl::Status Call(proto::Arrival& arrival, proto::Meeting& meeting) {
    const WallClock::time_point deadline = After(options_.timeout_seconds);
    const absl::Status silence = absl::DeadlineExceededError(
        absl::StrCat("rank 0 did not answer in ", FormatSeconds(options_.timeout_seconds),
                     secrets_.uses_tls() ? ", or has another token" : ""));
    if (channel_ == nullptr && !Dial(deadline)) return silence;
    grpc::ClientContext context;
    StampCall(context, {secrets_});
    context.set_deadline(deadline + kAnswerTime);
    arrival.set_seconds(Seconds(deadline - WallClock::now()).count());
    const absl::Status status =
        FromGrpc(proto::Rendezvous::NewStub(channel_)->Meet(&context, arrival, &meeting));
    if (!status.ok() && WallClock::now() >= context.deadline()) return silence;
    return absl::IsUnavailable(status) ? At("rank 0 is lost", status) : status;
  }

  // Rank 0 may start last. A fresh channel tries again sooner than gRPC's back-off would.
  bool Dial(WallClock::time_point deadline) {
    while (WallClock::now() < deadline) {
      channel_ = OpenChannel(options_.address, secrets_, ChannelUse::kPeer);
      grpc_connectivity_state state = channel_->GetState(/*try_to_connect=*/true);
      while (state != GRPC_CHANNEL_READY && state != GRPC_CHANNEL_TRANSIENT_FAILURE &&
             channel_->WaitForStateChange(state, deadline)) {
        state = channel_->GetState(/*try_to_connect=*/true);
      }
      if (state == GRPC_CHANNEL_READY) return true;
      std::this_thread::sleep_for(kWatchInterval);
    }
    return false;
  }

  const ProcessOptions options_;
  const Secrets secrets_;
  int round_ = 0;
  MeetingService service_;
  std::unique_ptr<GrpcServer> server_;      // On rank 0.
  std::shared_ptr<grpc::Channel> channel_;  // On the others.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Rendezvous>> Rendezvous::Open(const ProcessOptions& options,
                                                             const Secrets& secrets) {
  auto rendezvous = std::make_unique<GrpcRendezvous>(options, secrets);
  if (options.rank == 0) RETURN_IF_ERROR(rendezvous->Listen());
  return rendezvous;
}

}  // namespace pipeshard::collectives::internal
