#include "pipeshard/launcher/local_workers.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <random>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "pipeshard/base/cores.h"
#include "pipeshard/base/status.h"
#include "pipeshard/launcher/child_process.h"
#include "pipeshard/launcher/machine.h"

namespace pipeshard {
namespace {

class LocalLease final : public WorkerLease {
 public:
  explicit LocalLease(bool cores_are_shared) : cores_are_shared_(cores_are_shared) {}
  // All are killed before any is waited for, so that none has time to miss its peers.
  ~LocalLease() override {
    for (const auto& child : children_) child->Kill();
  }

  absl::Status Start(const std::string& program, int hosts, const WaitLimits& limits) {
    const std::string token = RandomToken();
    for (int host = 0; host < hosts; ++host) {
      ASSIGN_OR_RETURN(auto child, ChildProcess::Start(
                                       {program, "worker", "--listen", "127.0.0.1:0"},
                                       {{kTokenVariable, token}, {kExitWithInputVariable, "1"}}));
      children_.push_back(std::move(child));
    }
    for (int host = 0; host < hosts; ++host) {
      const std::string place = absl::StrCat("the worker of host ", host, " did not start");
      ASSIGN_OR_RETURN(const std::string line, At(place, children_[host]->ReadLine(limits)));
      absl::string_view address = line;
      if (!absl::ConsumePrefix(&address, kListeningPrefix)) {
        return absl::UnavailableError(
            absl::StrCat(place, ": ", program, " printed '", line, "' in place of its address"));
      }
      endpoints_.push_back({std::string(address), token});
    }
    return absl::OkStatus();
  }

  std::vector<Endpoint> endpoints() const override { return endpoints_; }
  bool cores_are_shared() const override { return cores_are_shared_; }
  std::optional<WorkerFault> FindFault(int host) const override {
    return children_[host]->FindFault();
  }

 private:
  bool cores_are_shared_;
  std::vector<std::unique_ptr<ChildProcess>> children_;
  std::vector<Endpoint> endpoints_;
};

}  // namespace

std::string RandomToken() {
  std::random_device source("/dev/urandom");
  return absl::StrFormat("%08x%08x%08x%08x", source(), source(), source(), source());
}

void ExitWhenInputEnds() {
  char ignored = 0;
  ssize_t count = 0;
  do {
    count = read(STDIN_FILENO, &ignored, 1);
  } while (count > 0 || (count < 0 && errno == EINTR));
  _exit(0);
}

LocalWorkerProvider::LocalWorkerProvider(std::string program) : program_(std::move(program)) {
  if (!program_.empty()) return;
  const char* chosen = std::getenv("PIPESHARD_WORKER");
  program_ = chosen != nullptr ? chosen : PIPESHARD_WORKER_PROGRAM;
}

absl::StatusOr<std::unique_ptr<WorkerLease>> LocalWorkerProvider::Acquire(
    const proto::Plan& plan, const WaitLimits& limits) {
  const MachineNeeds needs = NeedsOf(plan);
  RETURN_IF_ERROR(CheckFitsThisMachine(needs));
  auto lease = std::make_unique<LocalLease>(needs.devices > UsableCores());
  RETURN_IF_ERROR(lease->Start(program_, needs.hosts, limits));
  return lease;
}

}  // namespace pipeshard
