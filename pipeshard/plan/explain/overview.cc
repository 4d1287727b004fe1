#include "pipeshard/plan/explain/overview.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "pipeshard/base/numeric.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/cost/kernel_cost.h"
#include "pipeshard/plan/explain/words.h"

namespace pipeshard::explain {
namespace {

// Of different things, a sentence names this many.
constexpr size_t kMostNamed = 3;

std::string FlopsText(double flops_per_second) {
  return flops_per_second >= 1e12 ? absl::StrFormat("%.4g TFLOP/s", flops_per_second / 1e12)
                                  : absl::StrFormat("%.3g GFLOP/s", flops_per_second / 1e9);
}

std::string DevicePhrase(const DeviceSpec& device, int64_t count, const std::string& precision) {
  const DType operands = precision == "fp32"   ? DType::kFloat32
                         : precision == "bf16" ? DType::kBFloat16
                                               : DType::kFloat8E4M3;
  return absl::StrFormat("%s: %s products at %s, %s at %.4g GB/s",
                         Plural(count, device.kind + " device"), precision,
                         FlopsText(FlopsPerSecond(operands, device)),
                         device.memory_bytes > 0 ? FormatBytes(device.memory_bytes) + " of memory"
                                                 : "unlimited memory",
                         device.memory_bytes_per_second / 1e9);
}

}  // namespace

std::string StagesPhrase(const proto::Plan& plan) {
  std::vector<std::string> texts;
  std::map<std::string, int> counts;
  for (const proto::Stage& stage : plan.stages()) {
    const std::string text = AxesOf(plan, stage);
    if (counts[text]++ == 0) texts.push_back(text);
  }
  const std::string stages =
      Plural(plan.stages_size(), "stage") + (plan.stages_size() > plan.meshes_size()
                                                 ? " on " + Plural(plan.meshes_size(), "mesh", "es")
                                                 : "");
  if (texts.size() == 1)
    return absl::StrCat(stages, plan.stages_size() > 1 ? ", each " : ", ", texts[0]);
  if (texts.size() > kMostNamed) return absl::StrCat(stages, " of ", texts.size(), " kinds");
  for (std::string& text : texts) text = absl::StrCat(counts[text], " of ", text);
  return absl::StrCat(stages, ": ", absl::StrJoin(texts, ", "));
}

std::string SpeedPhrase(const Facts& facts) {
  const proto::Plan& plan = facts.plan;
  const double seconds = plan.predicted_step_seconds();
  if (!(seconds > 0)) return StepTime(seconds);
  const int64_t tokens = CountTokens(plan);
  const double rate = static_cast<double>(tokens > 0 ? tokens : plan.batch()) / seconds;
  std::string text =
      absl::StrCat(StepTime(seconds), ", ",
                   rate < 100 ? absl::StrFormat("%.3g", rate) : FormatCount(SaturateToInt64(rate)),
                   tokens > 0 ? " tokens" : " rows", " a second");
  if (facts.ShareOfPeak() > 0) {
    absl::StrAppend(&text, ", ", Percent(facts.ShareOfPeak(), 1), " of the ",
                    plan.precision() == "fp32" ? "fp32" : "bf16", " peak");
  }
  return text;
}

std::string TimePhrase(const Facts& facts) {
  const auto [kernels, collectives, idle] = facts.Times();
  std::vector<std::string> parts;
  for (const auto& [seconds, name] :
       {std::pair(kernels.products, "products"), std::pair(kernels.attention, "attention"),
        std::pair(kernels.others, "other kernels"), std::pair(collectives, "collectives"),
        std::pair(idle, "idle")}) {
    if (seconds > 0) parts.push_back(Percent(seconds, facts.simulation.step_seconds) + " " + name);
  }
  return absl::StrJoin(parts, ", ");
}

std::string SkippingPhrase(const proto::Plan& plan) {
  const auto [all, skipping] = CountProducts(plan);
  if (skipping == 0) return "0 products skip rows";
  return absl::StrCat(skipping, " of ", Plural(all, "product"),
                      " skip rows that cannot matter, which the prediction leaves out");
}

std::vector<std::string> HardwarePhrases(const Facts& facts) {
  const Cluster& cluster = facts.cluster;
  std::map<DeviceSpec, int64_t> counts;
  for (int host = 0; host < std::ssize(cluster.devices_per_host); ++host)
    counts[cluster.DeviceOf(host)] += cluster.devices_per_host[host];
  std::vector<std::string> phrases;
  for (const auto& [device, count] : counts) {
    if (phrases.size() == kMostNamed) {
      phrases.push_back("and " + Plural(std::ssize(counts) - kMostNamed, "other kind") +
                        " of device");
      break;
    }
    phrases.push_back(DevicePhrase(device, count, facts.plan.precision()));
  }
  phrases.push_back(
      absl::StrFormat("%.4g GB/s for each device inside a host, and %.5g Gbit/s for each host",
                      cluster.inside_host.bytes_per_second / 1e9,
                      cluster.between_hosts.bytes_per_second * 8 / 1e9));
  return phrases;
}

}  // namespace pipeshard::explain
