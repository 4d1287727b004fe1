#include <cstdlib>
#include <nlohmann/json.hpp>

#include "pipeshard/base/status.h"
#include "pipeshard/base/system/cores.h"
#include "pipeshard/base/system/free_memory.h"
#include "pipeshard/base/units.h"
#include "pipeshard/cli/commands.h"
#include "pipeshard/cli/common/console.h"
#include "pipeshard/launcher/providers/cluster_status.h"
#include "pipeshard/mesh/host_addresses.h"
#include "pipeshard/rpc/authority.h"
#include "pipeshard/runtime/loader/cuda_module.h"

namespace pipeshard::cli {
namespace {

using Gpus = absl::StatusOr<std::vector<GpuDescription>>;
using Json = nlohmann::ordered_json;

Gpus ListGpus() {
  ASSIGN_OR_RETURN(const CudaModule* module, LoadCudaModule());
  return module->ListGpus();
}

// FindGpus reads this line.
std::string AsJson(const FreeMemory& memory, const Gpus& gpus) {
  Json status = {{"version", 1},
                 {"cores", UsableCores()},
                 {"free_bytes", memory.is_known() ? Json(memory.bytes) : Json()},
                 {"gpus", Json::array()}};
  for (const GpuDescription& gpu : gpus.value_or(std::vector<GpuDescription>())) {
    status["gpus"].push_back({{"name", gpu.name},
                              {"uuid", gpu.uuid},
                              {"architecture", gpu.architecture},
                              {"memory_bytes", gpu.memory_bytes},
                              {"free_bytes", gpu.free_bytes}});
  }
  if (!gpus.ok()) status["no_gpus"] = std::string(gpus.status().message());
  return status.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string AsWords(const FreeMemory& memory, const Gpus& gpus) {
  std::string text = absl::StrCat("Cores   ", UsableCores(), "\n");
  if (memory.is_known()) {
    absl::StrAppend(&text, "Memory  ", FormatBytes(memory.bytes), " free in ", memory.owner, "\n");
  }
  if (!gpus.ok()) return absl::StrCat(text, "GPUs    none: ", gpus.status().message(), "\n");
  int number = 0;
  for (const GpuDescription& gpu : *gpus) {
    absl::StrAppend(&text, "GPU ", number++, "   ", gpu.name, ", sm_", gpu.architecture, ", ",
                    FormatBytes(gpu.free_bytes), " free of ", FormatBytes(gpu.memory_bytes), "\n");
  }
  return text;
}

absl::Status ShowDaemons(const StatusFlags& flags) {
  ASSIGN_OR_RETURN(const std::vector<std::string> addresses, LoadHostAddresses(flags.cluster));
  if (addresses.empty()) {
    return InvalidArgument(flags.cluster, " gives no address, so it names no daemon to ask");
  }
  ASSIGN_OR_RETURN(Secrets secrets, LoadSecrets(flags.credentials));
  ASSIGN_OR_RETURN(secrets, WithTokenTls(std::move(secrets)));
  ASSIGN_OR_RETURN(const ClusterStatus status, At(flags.cluster, AskDaemons(addresses, secrets)));
  RETURN_IF_ERROR(PrintResult(flags.json ? status.json : status.words));
  if (status.silent_hosts == 0) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat(
      status.silent_hosts, " of ", Plural(std::ssize(addresses), "host"), " gave no status"));
}

}  // namespace

absl::Status StatusCommand(const StatusFlags& flags) {
  if (!flags.cluster.empty()) return ShowDaemons(flags);
  return PrintResult((flags.json ? AsJson : AsWords)(FindFreeMemory(), ListGpus()));
}

}  // namespace pipeshard::cli
