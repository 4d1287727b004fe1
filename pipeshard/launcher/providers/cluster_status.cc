#include "pipeshard/launcher/providers/cluster_status.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/launcher/providers/worker_status.h"
#include "pipeshard/mesh/host_addresses.h"
#include "pipeshard/plan/explain/words.h"

namespace pipeshard {
namespace {

using StatusJson = nlohmann::ordered_json;
using StatusAnswer = absl::StatusOr<proto::WorkerStatus>;

const char* StateOf(const StatusAnswer& answer) {
  if (!answer.ok()) return absl::IsUnavailable(answer.status()) ? "unreachable" : "refused";
  if (answer->is_draining()) return "draining";
  return answer->has_job() ? "busy" : "idle";
}

StatusJson JobAsJson(const proto::WorkerStatus::Job& job) {
  StatusJson series = StatusJson::array();
  for (const proto::WorkerStatus::OpenCall& call : job.open_calls()) {
    series.push_back(
        {{"name", call.series()}, {"call", call.method()}, {"seconds", call.seconds()}});
  }
  return {{"id", job.id()},           {"attempt", job.attempt()}, {"launcher", job.description()},
          {"seconds", job.seconds()}, {"runs", job.runs()},       {"open_series", series}};
}

// While a job holds them, a daemon does not ask its GPUs for their free memory.
StatusJson GpusAsJson(const proto::WorkerStatus& status) {
  StatusJson gpus = StatusJson::array();
  for (const proto::WorkerStatus::Gpu& gpu : status.gpus()) {
    gpus.push_back(
        {{"name", gpu.name()},
         {"uuid", gpu.uuid()},
         {"architecture", gpu.architecture()},
         {"memory_bytes", gpu.memory_bytes()},
         {"free_bytes", status.has_job() ? StatusJson() : StatusJson(gpu.free_bytes())}});
  }
  return gpus;
}

StatusJson HostAsJson(const std::string& address, const StatusAnswer& answer) {
  StatusJson host = {{"address", address}, {"state", StateOf(answer)}};
  if (!answer.ok()) {
    host["error"] = std::string(answer.status().message());
    return host;
  }
  host["release"] = answer->version();
  host["cores"] = answer->cores();
  host["cpu_devices"] =
      answer->has_cpu_devices() ? StatusJson(answer->cpu_devices()) : StatusJson();
  host["free_bytes"] = answer->has_free_bytes() ? StatusJson(answer->free_bytes()) : StatusJson();
  host["gpus"] = GpusAsJson(*answer);
  if (!answer->no_gpus().empty()) host["no_gpus"] = answer->no_gpus();
  host["jobs_served"] = answer->jobs_served();
  host["job"] = answer->has_job() ? JobAsJson(answer->job()) : StatusJson();
  return host;
}

// The parts come from another machine.
template <typename... Parts>
void AddStatusRow(std::string& text, const std::string& label, const Parts&... parts) {
  absl::StrAppendFormat(&text, "  %-8s%s\n", label, explain::Printable(absl::StrCat(parts...)));
}

void AddDeviceRows(std::string& text, const proto::WorkerStatus& status) {
  AddStatusRow(text, "Cores", status.cores(),
               status.has_cpu_devices()
                   ? absl::StrCat(", for at most ", Plural(status.cpu_devices(), "CPU device"))
                   : "");
  if (status.has_free_bytes()) {
    AddStatusRow(text, "Memory", FormatBytes(status.free_bytes()), " free");
  }
  if (status.gpus().empty()) AddStatusRow(text, "GPUs", "none: ", status.no_gpus());
  for (int number = 0; number < status.gpus_size(); ++number) {
    const proto::WorkerStatus::Gpu& gpu = status.gpus(number);
    AddStatusRow(text, absl::StrCat("GPU ", number), gpu.name(), ", sm_", gpu.architecture(), ", ",
                 status.has_job() ? "" : FormatBytes(gpu.free_bytes()) + " free of ",
                 FormatBytes(gpu.memory_bytes()));
  }
}

std::string HostAsWords(int host, const std::string& address, const StatusAnswer& answer) {
  std::string text = absl::StrCat("Host ", host, " at ", address, ": ", StateOf(answer), "\n");
  if (!answer.ok()) {
    AddStatusRow(text, "Error", answer.status().message());
    return text;
  }
  AddStatusRow(text, "Version", answer->version(), ", ", Plural(answer->jobs_served(), "job"),
               " so far");
  AddDeviceRows(text, *answer);
  if (!answer->has_job()) return text;
  const proto::WorkerStatus::Job& job = answer->job();
  AddStatusRow(text, "Job", job.id(), ", attempt ", job.attempt(), ", of ", job.description(),
               ", for ", FormatSeconds(job.seconds()));
  for (const proto::WorkerStatus::OpenCall& call : job.open_calls()) {
    AddStatusRow(text, "Series", call.series(), ": ", call.method(), ", open for ",
                 FormatSeconds(call.seconds()));
  }
  return text;
}

}  // namespace

absl::StatusOr<ClusterStatus> AskDaemons(const std::vector<std::string>& addresses,
                                         const Secrets& secrets) {
  constexpr double kListingSeconds = 30;  // Opening a host's GPUs takes seconds.
  RETURN_IF_ERROR(CheckDaemonAddresses(addresses));
  std::vector<StatusQuestion> questions;
  for (const std::string& address : addresses) {
    questions.push_back({.endpoint = {address, secrets}, .lists_gpus = true});
  }
  const std::vector<StatusAnswer> answers = DescribeWorkers(questions, {kListingSeconds});
  ClusterStatus status;
  StatusJson json = {{"version", 1}, {"hosts", StatusJson::array()}};
  for (int host = 0; host < std::ssize(addresses); ++host) {
    if (!answers[host].ok()) ++status.silent_hosts;
    status.words += HostAsWords(host, addresses[host], answers[host]);
    json["hosts"].push_back(HostAsJson(addresses[host], answers[host]));
  }
  status.json = json.dump(-1, ' ', false, StatusJson::error_handler_t::replace) + "\n";
  return status;
}

}  // namespace pipeshard
