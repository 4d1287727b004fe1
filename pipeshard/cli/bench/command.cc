#include <arpa/inet.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/system/free_memory.h"
#include "pipeshard/base/units.h"
#include "pipeshard/cli/bench/command.h"
#include "pipeshard/cli/bench/host.h"
#include "pipeshard/cli/bench/rank.h"
#include "pipeshard/cli/common/console.h"
#include "pipeshard/cli/common/interrupt.h"
#include "pipeshard/launcher/process/child_process.h"
#include "pipeshard/launcher/process/machine.h"
#include "pipeshard/launcher/providers/local_workers.h"

namespace pipeshard::cli {
namespace {

// Ranks notice a missing peer much sooner; this is for a host that has no peer to do so.
constexpr double kSilentHostSeconds = 600;

absl::Status CheckMesh(const VirtualMesh::LocalShape& mesh) {
  constexpr int kMaxRanks = 256;
  if (mesh.hosts < 1 || mesh.hosts > kMaxLocalHosts || mesh.devices_per_host < 1 ||
      mesh.devices_per_host > kMaxRanks / mesh.hosts) {
    return InvalidArgument("--mesh: a benchmark has from 1 to ", kMaxLocalHosts,
                           " hosts, and from 1 to ", kMaxRanks, " devices in all");
  }
  return CheckFitsThisMachine({.hosts = mesh.hosts});
}

absl::Status CheckSize(const BenchFlags& flags, int64_t bytes) {
  if (bytes % SizeOf(flags.dtype) != 0) {
    return InvalidArgument("--bytes: ", bytes, " is not a multiple of ", SizeOf(flags.dtype),
                           ", the size of a ", NameOf(flags.dtype));
  }
  // Each rank is allowed one more part for the library's staging, and 1 KiB for each operation.
  double needed = 0;
  for (int rank = 0; rank < flags.ranks(); ++rank) {
    const BenchParts parts = PartsOf(flags, rank);
    needed += (static_cast<double>(bytes) * (parts.input + parts.output + 1) + 1024) * flags.count;
  }
  const FreeMemory room = FindFreeMemory();
  if (needed <= static_cast<double>(room.bytes)) return absl::OkStatus();
  return InvalidArgument("--bytes: ", FormatBytes(bytes), " needs ",
                         FormatBytes(static_cast<int64_t>(std::min(needed, 0x1p62))),
                         " of memory, and ", room.owner, " has ", FormatBytes(room.bytes),
                         " free; use a smaller size, count or mesh");
}

absl::Status CheckFlags(const BenchFlags& flags) {
  RETURN_IF_ERROR(CheckMesh(flags.mesh));
  if (flags.op == BenchOp::kBarrier && flags.coalesce) {
    return InvalidArgument("--coalesce does not apply to a barrier, which blocks");
  }
  for (const int64_t bytes : flags.sizes) RETURN_IF_ERROR(CheckSize(flags, bytes));
  return absl::OkStatus();
}

std::vector<int64_t> SizesToTime(const BenchFlags& flags) {
  if (flags.op == BenchOp::kBarrier) return {0};
  if (flags.sizes.empty()) return {8, 64 << 10, 1 << 20};
  return flags.sizes;
}

// A loopback port that the system gives to nobody else while the socket is open. Rank 0 can still
// listen on it, since this socket never does.
struct MeetingPlace {
  Descriptor socket;
  std::string address;
};

absl::StatusOr<MeetingPlace> ReserveMeetingPlace() {
  Descriptor held(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof(address);
  const int on = 1;
  if (!held.valid() || setsockopt(held.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0 ||
      bind(held.get(), generic, size) != 0 || getsockname(held.get(), generic, &size) != 0) {
    return absl::UnavailableError(ErrnoMessage("cannot find a free port"));
  }
  return MeetingPlace{std::move(held), absl::StrCat("127.0.0.1:", ntohs(address.sin_port))};
}

// A process for each host, for as long as this lives.
class BenchHosts {
 public:
  ~BenchHosts() {
    for (const auto& child : children_) child->Kill();
  }

  absl::Status Start(const BenchFlags& flags, const std::string& address) {
    std::vector<std::string> words = flags.words;
    words[0] = ResolvePath("/proc/self/exe");
    const std::string token = RandomToken();
    for (int host = 0; host < flags.mesh.hosts; ++host) {
      const std::string assignment = absl::StrCat(host, " ", address);
      ASSIGN_OR_RETURN(auto child, ChildProcess::Start(words, {{kBenchHostVariable, assignment},
                                                               {kTokenVariable, token}}));
      children_.push_back(std::move(child));
    }
    return absl::OkStatus();
  }

  // The next size's median, of the slowest rank.
  absl::StatusOr<double> ReadSeconds(const WaitLimits& limits) {
    double slowest = 0;
    for (size_t host = 0; host < children_.size(); ++host) {
      const absl::StatusOr<std::string> line =
          children_[host]->ReadLine(limits, [this] { return CheckAlive(); });
      double seconds = 0;
      if (!line.ok()) return Blame(host, line.status());
      if (!absl::SimpleAtod(*line, &seconds)) return Blame(host, absl::InternalError(*line));
      slowest = std::max(slowest, seconds);
    }
    return slowest;
  }

 private:
  absl::Status CheckAlive() const {
    for (size_t host = 0; host < children_.size(); ++host) {
      const std::optional<WorkerFault> fault = children_[host]->FindFault();
      if (fault && fault->has_ended) {
        return absl::UnavailableError(absl::StrCat("host ", host, " ", fault->description));
      }
    }
    return absl::OkStatus();
  }

  // A host that died is the cause of whatever its peers report.
  absl::Status Blame(size_t reporter, const absl::Status& error) const {
    if (absl::IsCancelled(error)) return error;
    RETURN_IF_ERROR(CheckAlive());
    return At(absl::StrCat("host ", reporter), error);
  }

  std::vector<std::unique_ptr<ChildProcess>> children_;
};

std::string Heading(const BenchFlags& flags) {
  std::string what = flags.op_name();
  if (flags.op != BenchOp::kBarrier) absl::StrAppend(&what, " of ", NameOf(flags.dtype));
  if (flags.count > 1) {
    what = absl::StrCat(flags.count, " x ", what, flags.coalesce ? ", coalesced," : ", singly,");
  }
  return absl::StrFormat("%s on %s of %s\n%12s %14s %10s\n", what, Plural(flags.mesh.hosts, "host"),
                         Plural(flags.mesh.devices_per_host, "device"), "size", "median (us)",
                         "GB/s");
}

std::string Row(const BenchFlags& flags, int64_t bytes, double seconds) {
  const BenchParts parts = PartsOf(flags, /*rank=*/0);
  const double rate = static_cast<double>(bytes) * std::max(parts.input, parts.output) *
                      flags.count / seconds / 1e9;
  if (!flags.json) {
    return absl::StrFormat("%12s %14.2f %10.3f\n", FormatBytes(bytes), seconds * 1e6, rate);
  }
  return absl::StrFormat(
      R"({"op":"%s","type":"%s","hosts":%d,"devices_per_host":%d,"bytes":%d,"count":%d,)"
      R"("coalesced":%s,"repetitions":%d,"median_us":%.3f,"gigabytes_per_second":%.6g})"
      "\n",
      flags.op_name(), NameOf(flags.dtype), flags.mesh.hosts, flags.mesh.devices_per_host, bytes,
      flags.count, flags.coalesce ? "true" : "false", Repetitions(flags, bytes), seconds * 1e6,
      rate);
}

}  // namespace

absl::Status BenchCommand(const BenchFlags& given) {
  BenchFlags flags = given;
  flags.sizes = SizesToTime(given);
  if (const char* assignment = std::getenv(kBenchHostVariable)) RunBenchHost(flags, assignment);
  RETURN_IF_ERROR(CheckFlags(flags));
  if (flags.op == BenchOp::kBarrier && !given.sizes.empty()) {
    PrintWarning("a barrier moves no data, so it is timed once, at 0 bytes");
  }

  const WaitLimits limits = {kSilentHostSeconds, &CatchInterrupts()};
  ASSIGN_OR_RETURN(const MeetingPlace place, ReserveMeetingPlace());
  BenchHosts hosts;
  RETURN_IF_ERROR(hosts.Start(flags, place.address));
  std::string heading = flags.json ? "" : Heading(flags);
  for (const int64_t bytes : flags.sizes) {
    ASSIGN_OR_RETURN(const double seconds, hosts.ReadSeconds(limits));
    RETURN_IF_ERROR(PrintResult(std::exchange(heading, "") + Row(flags, bytes, seconds)));
  }
  return absl::OkStatus();
}

}  // namespace pipeshard::cli
