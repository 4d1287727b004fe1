#include "pipeshard/cli/bench/host.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <thread>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "pipeshard/base/failure/first_error.h"
#include "pipeshard/base/status.h"
#include "pipeshard/cli/bench/rank.h"
#include "pipeshard/cli/common/console.h"
#include "pipeshard/launcher/providers/local_workers.h"
#include "pipeshard/runtime/collectives.h"
#include "pipeshard/runtime/executor/thread_team.h"

namespace pipeshard::cli {
namespace {

class BenchHost {
 public:
  explicit BenchHost(const BenchFlags& flags)
      : flags_(flags), ranks_(flags.mesh.devices_per_host) {}

  absl::Status Run(const std::string& assignment) {
    const std::pair<std::string, std::string> fields = absl::StrSplit(assignment, ' ');
    ASSIGN_OR_RETURN(const int64_t host, ParseInteger(fields.first, 0, flags_.mesh.hosts - 1));
    ASSIGN_OR_RETURN(threads_, ThreadTeam::Create(flags_.mesh.devices_per_host));
    RETURN_IF_ERROR(flags_.mesh.hosts == 1 ? Gather()
                                           : Meet(static_cast<int>(host), fields.second));
    for (const int64_t bytes : flags_.sizes) {
      std::vector<double> seconds(ranks_.size());
      RETURN_IF_ERROR(OnEachDevice([&](int device) -> absl::Status {
        collectives::Communicator& communicator = *ranks_[device];
        const absl::StatusOr<double> median = TimeOnRank(flags_, bytes, communicator);
        if (!median.ok()) communicator.Abort(median.status().message());
        seconds[device] = median.value_or(0);
        return median.status();
      }));
      RETURN_IF_ERROR(PrintResult(absl::StrFormat("%.9e\n", std::ranges::max(seconds))));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Gather() {
    ASSIGN_OR_RETURN(std::vector<collectives::Communicator> all,
                     collectives::Communicator::ForThreads(flags_.ranks()));
    std::ranges::move(all, ranks_.begin());
    return absl::OkStatus();
  }

  absl::Status Meet(int host, const std::string& address) {
    return OnEachDevice([&](int device) -> absl::Status {
      collectives::ProcessOptions options;
      options.address = address;
      options.rank = host * flags_.mesh.devices_per_host + device;
      options.size = flags_.ranks();
      options.token = std::string(absl::NullSafeStringView(std::getenv(kTokenVariable)));
      options.transport = static_cast<decltype(options.transport)>(flags_.transport);
      options.island = host;
      ASSIGN_OR_RETURN(ranks_[device], collectives::Communicator::Connect(options));
      return absl::OkStatus();
    });
  }

  // Returns the error that came first.
  absl::Status OnEachDevice(absl::FunctionRef<absl::Status(int device)> work) {
    FirstError error;
    threads_->Start([&](int device) { error.Report(work(device)); });
    threads_->Wait();
    return error.status();
  }

  const BenchFlags& flags_;
  std::vector<std::optional<collectives::Communicator>> ranks_;
  std::unique_ptr<ThreadTeam> threads_;
};

}  // namespace

void RunBenchHost(const BenchFlags& flags, const std::string& assignment) {
  std::thread(ExitWhenInputEnds).detach();
  BenchHost host(flags);
  const absl::Status status = host.Run(assignment);
  if (!status.ok()) PrintOutcome(absl::StrReplaceAll(status.message(), {{"\n", ";"}}) + "\n");
  while (true) pause();
}

}  // namespace pipeshard::cli
