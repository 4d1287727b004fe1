#include "pipeshard/launcher/providers/remote_workers.h"

#include <algorithm>
#include <chrono>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/stopwatch.h"
#include "pipeshard/base/units.h"
#include "pipeshard/launcher/process/watched_process.h"
#include "pipeshard/launcher/providers/local_workers.h"
#include "pipeshard/launcher/providers/worker_keeper.h"
#include "pipeshard/proto/plan.pb.h"
#include "pipeshard/rpc/authority.h"

namespace pipeshard {
namespace {

using Keepers = std::vector<std::unique_ptr<WatchedProcess>>;

class RemoteLease final : public WorkerLease {
 public:
  RemoteLease(const char* tool, Keepers keepers, std::vector<Endpoint> endpoints,
              std::vector<std::string> notes, std::set<int>& signalled)
      : tool_(tool),
        keepers_(std::move(keepers)),
        endpoints_(std::move(endpoints)),
        notes_(std::move(notes)),
        signalled_(signalled) {}

  ~RemoteLease() override {
    for (const auto& keeper : keepers_) keeper->BeginEnding();
    for (int host = 0; host < std::ssize(keepers_); ++host) {
      keepers_[host]->End();
      if (keepers_[host]->FindReport(kSignalledReport)) signalled_.insert(host);
    }
  }

  std::vector<Endpoint> endpoints() const override { return endpoints_; }
  // The workers themselves tell of their cores and GPUs.
  bool cores_are_shared() const override { return false; }
  std::vector<int> gpus(int /*host*/) const override { return {}; }
  std::vector<std::string> notes() const override { return notes_; }

  std::optional<WorkerFault> FindFault(int host) const override {
    const WatchedProcess& keeper = *keepers_[host];
    const bool has_ended = keeper.has_ended();
    if (const auto end = keeper.FindReport(kEndedReport)) return WorkerFault{true, *end};
    if (!has_ended) return std::nullopt;
    return WorkerFault{true, absl::StrCat("was lost, since ", tool_, " ", keeper.DescribeEnd())};
  }

 private:
  const char* tool_;
  Keepers keepers_;
  std::vector<Endpoint> endpoints_;
  std::vector<std::string> notes_;
  std::set<int>& signalled_;
};

struct RemoteSeat {
  RemoteHost host;
  int number = 0;                          // In the last plan.
  std::unique_ptr<WatchedProcess> keeper;  // Until a lease takes it.
  std::optional<std::string> address;      // Once its worker listens.
  std::string failure;                     // Of the latest try.
  bool is_certified = false;               // The key of its present keeper.
};

struct StartPatience {
  double retry_seconds = 0;  // How long a failed start is tried again.
  // How long after the first worker the others may take. A busy Slurm delays all alike.
  double lag_seconds = 0;
};

bool HasListeningWorker(const RemoteSeat& seat) { return seat.address.has_value(); }

bool ListensOnLoopback(const RemoteSeat& seat) {
  return absl::StartsWith(*seat.address, "127.") || absl::StartsWith(*seat.address, "[::1]");
}

class RemoteProvider final : public WorkerProvider {
 public:
  RemoteProvider(std::unique_ptr<RemoteHostSource> source, WorkerSetup setup, std::string interface)
      : source_(std::move(source)), setup_(std::move(setup)), interface_(std::move(interface)) {
    setup_.secrets.token = RandomToken();
  }
  ~RemoteProvider() override {
    for (const RemoteSeat& seat : seats_) {
      if (seat.keeper) seat.keeper->BeginEnding();
    }
  }

  absl::StatusOr<std::unique_ptr<WorkerLease>> Acquire(const proto::Plan& plan,
                                                       const WaitLimits& limits) override {
    if (!setup_.secrets.uses_tls()) RETURN_IF_ERROR(FoundAuthority());
    if (!has_obtained_) RETURN_IF_ERROR(ObtainSeats(plan, limits));
    if (std::ssize(seats_) != plan.devices_per_host_size()) {
      return InvalidArgument("the plan has ", Plural(plan.devices_per_host_size(), "host"),
                             ", and ", source_->tool(), " has ", seats_.size());
    }
    for (int host = 0; host < std::ssize(seats_); ++host) seats_[host].number = host;
    RETURN_IF_ERROR(StartWorkers(limits, {.lag_seconds = limits.timeout_seconds}));
    if (const std::string failures = DescribeFailures(); !failures.empty()) {
      return absl::UnavailableError(failures);
    }
    RETURN_IF_ERROR(CheckReachEachOther());
    return HandOver();
  }

  // The proof that a host can have a worker is a new one, which the next lease gets.
  absl::StatusOr<std::vector<int>> FindRemainingHosts(const WaitLimits& limits) override {
    if (!signalled_.empty() && source_->signals_whole_jobs()) {
      return absl::FailedPreconditionError("a signal to the workers has told the job to end");
    }
    for (const int host : std::exchange(signalled_, {})) GiveUp(host);
    if (seats_.empty()) return absl::FailedPreconditionError("no host remains");
    RETURN_IF_ERROR(StartWorkers(limits, {.retry_seconds = 5, .lag_seconds = 15}));
    const std::string failures = DescribeFailures();
    if (std::ranges::none_of(seats_, HasListeningWorker)) {
      return absl::FailedPreconditionError("no host remains: " + failures);
    }
    std::erase_if(seats_, [](const RemoteSeat& seat) { return !seat.address; });
    if (!failures.empty()) notes_.push_back(failures);
    std::vector<int> remaining;
    remaining.reserve(seats_.size());
    for (const RemoteSeat& seat : seats_) remaining.push_back(seat.number);
    return remaining;
  }

  void GiveUp(int host) override {
    std::erase_if(seats_, [&](const RemoteSeat& seat) { return seat.number == host; });
  }

 private:
  absl::Status FoundAuthority() {
    ASSIGN_OR_RETURN(authority_, Authority::Random());
    return authority_->Enroll(setup_.secrets);
  }

  absl::Status CertifyKeeper(RemoteSeat& seat) const {
    if (!authority_ || !seat.keeper || seat.is_certified) return absl::OkStatus();
    const std::optional<std::string> report = seat.keeper->FindReport(kPublicKeyReport);
    if (!report) return absl::OkStatus();
    const std::vector<std::string> key = SplitFields(*report);
    ASSIGN_OR_RETURN(const std::string certificate,
                     At(seat.host.label, authority_->Certify(key.empty() ? "" : key[0])));
    seat.keeper->SendLine(JoinFields({certificate}));
    seat.is_certified = true;
    return absl::OkStatus();
  }

  // No error is kUnavailable, which would stand for a lost worker.
  absl::Status ObtainSeats(const proto::Plan& plan, const WaitLimits& limits) {
    absl::StatusOr<std::vector<RemoteHost>> hosts = source_->Obtain(plan, limits);
    if (absl::IsUnavailable(hosts.status())) {
      return absl::FailedPreconditionError(hosts.status().message());
    }
    RETURN_IF_ERROR(hosts.status());
    for (RemoteHost& host : *hosts) seats_.push_back({std::move(host)});
    has_obtained_ = true;
    return absl::OkStatus();
  }

  // Afterwards each seat has an address or a failure.
  absl::Status StartWorkers(const WaitLimits& limits, const StartPatience& patience) {
    const Stopwatch waiting;
    RETURN_IF_ERROR(StartKeepers());
    double deadline = limits.timeout_seconds;
    for (Stopwatch pause; waiting.seconds() < deadline;) {
      if (limits.cancelled()) return absl::CancelledError("interrupted");
      const bool may_retry = waiting.seconds() < patience.retry_seconds;
      if (may_retry && pause.seconds() > 1) {
        pause.Restart();
        RETURN_IF_ERROR(StartKeepers());
      }
      bool is_settled = true;
      for (RemoteSeat& seat : seats_) {
        RETURN_IF_ERROR(CertifyKeeper(seat));
        Observe(seat);
        is_settled &= seat.address || (!seat.keeper && !may_retry);
      }
      if (is_settled) break;
      if (std::ranges::any_of(seats_, HasListeningWorker)) {
        deadline = std::min(deadline, waiting.seconds() + patience.lag_seconds);
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    AbandonLateKeepers(deadline);
    return absl::OkStatus();
  }

  void AbandonLateKeepers(double seconds) {
    for (RemoteSeat& seat : seats_) {
      if (seat.address || !seat.keeper) continue;
      seat.failure = absl::StrCat(source_->tool(), " did not start it within ",
                                  FormatSeconds(seconds), seat.keeper->QuoteWords());
      seat.keeper->BeginEnding();
      abandoned_.push_back(std::move(seat.keeper));
    }
  }

  absl::Status StartKeepers() {
    for (RemoteSeat& seat : seats_) {
      if (seat.keeper) continue;
      seat.is_certified = false;
      const KeeperOrders orders = {DigestOf(setup_.secrets.token),
                                   authority_ ? authority_->certificate() : "", seat.host.ip,
                                   interface_, setup_.flags};
      ASSIGN_OR_RETURN(seat.keeper,
                       WatchedProcess::Start(seat.host.command,
                                             {EncodeOrders(orders), seat.host.command_detaches}));
    }
    return absl::OkStatus();
  }

  void Observe(RemoteSeat& seat) const {
    if (!seat.keeper || seat.address) return;
    const bool has_ended = seat.keeper->has_ended();
    seat.address = seat.keeper->FindReport(kListeningReport);
    if (seat.address || !has_ended) return;
    seat.failure = absl::StrCat(source_->tool(), " ", seat.keeper->DescribeEnd());
    seat.keeper.reset();
  }

  std::string DescribeFailures() const {
    std::vector<std::string> lines;
    for (const RemoteSeat& seat : seats_) {
      if (seat.address) continue;
      lines.push_back(absl::StrCat("the worker of host ", seat.number, " (", seat.host.label,
                                   ") did not start: ", seat.failure));
    }
    return absl::StrJoin(lines, "\n");
  }

  absl::Status CheckReachEachOther() const {
    const auto inner = std::ranges::find_if(seats_, ListensOnLoopback);
    const auto outer = std::ranges::find_if_not(seats_, ListensOnLoopback);
    if (inner == seats_.end() || outer == seats_.end()) return absl::OkStatus();
    return InvalidArgument("the worker on ", inner->host.label, " listens on ", *inner->address,
                           ", which ", outer->host.label,
                           " cannot reach; name the network that they share with --interface");
  }

  std::unique_ptr<WorkerLease> HandOver() {
    Keepers keepers;
    std::vector<Endpoint> endpoints;
    std::vector<std::string> places;
    for (RemoteSeat& seat : seats_) {
      std::string address = *std::exchange(seat.address, std::nullopt);
      if (!authority_ && interface_.empty()) {
        address.replace(0, address.rfind(':'), seat.host.name);
      }
      places.push_back(absl::StrCat(seat.host.label, " (", address, ")"));
      endpoints.push_back({std::move(address), setup_.secrets});
      seat.keeper->RelayWords(seat.host.label + ": ");
      keepers.push_back(std::move(seat.keeper));
    }
    notes_.push_back("the workers run on " + absl::StrJoin(places, ", "));
    return std::make_unique<RemoteLease>(source_->tool(), std::move(keepers), std::move(endpoints),
                                         std::exchange(notes_, {}), signalled_);
  }

  const std::unique_ptr<RemoteHostSource> source_;  // It outlives the keepers below.
  WorkerSetup setup_;
  const std::string interface_;
  std::optional<Authority> authority_;  // Of this job alone, unless the user has one.
  bool has_obtained_ = false;
  std::vector<RemoteSeat> seats_;
  Keepers abandoned_;               // They end by themselves, and nothing waits for that.
  std::set<int> signalled_;         // Hosts of the last lease.
  std::vector<std::string> notes_;  // For the next lease.
};

}  // namespace

std::unique_ptr<WorkerProvider> CreateRemoteProvider(std::unique_ptr<RemoteHostSource> source,
                                                     WorkerSetup setup, std::string interface) {
  return std::make_unique<RemoteProvider>(std::move(source), std::move(setup),
                                          std::move(interface));
}

absl::Status CheckAreOptions(const char* tool, const std::vector<std::string>& words) {
  bool may_be_value = false;  // As after "-i".
  for (const std::string& word : words) {
    const bool is_option = word.size() > 1 && word[0] == '-' && word != "--";
    if (!is_option && !may_be_value) {
      return InvalidArgument("'", word, "' is not an option of ", tool,
                             "; write an option and its value as one word");
    }
    may_be_value = is_option && word.size() == 2;
  }
  return absl::OkStatus();
}

}  // namespace pipeshard
