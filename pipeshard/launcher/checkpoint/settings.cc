#include "pipeshard/launcher/checkpoint/settings.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "pipeshard/base/units.h"
#include "pipeshard/launcher/checkpoint/folder.h"
#include "pipeshard/plan/state/checkpoint_manifest.h"

namespace pipeshard {
namespace {

// By the names under which checkpoints store them.
std::map<std::string, std::optional<double>*> InheritedNumbers(LaunchOptions& options) {
  return {{"lr", &options.lr},
          {"weight-decay", &options.weight_decay},
          {"clip-norm", &options.clip_norm}};
}

CheckpointSettings SettingsIn(const proto::Manifest& manifest) {
  CheckpointSettings settings = {.values = {{"batch", absl::StrCat(manifest.batch())},
                                            {"seed", absl::StrCat(manifest.seed())},
                                            {"loss", manifest.loss()},
                                            {"optimizer", manifest.optimizer()},
                                            {"precision", manifest.precision()}},
                                 .is_complete = manifest.has_settings()};
  for (const proto::Manifest::Fact& fact : manifest.settings().given()) {
    settings.values.emplace(fact.name(), fact.value());
  }
  return settings;
}

}  // namespace

std::optional<CheckpointSettings> ReadCheckpointSettings(const std::string& folder) {
  const auto checkpoints = ListCheckpoints(folder);
  if (!checkpoints.ok()) return std::nullopt;
  for (auto newest = checkpoints->rbegin(); newest != checkpoints->rend(); ++newest) {
    const absl::StatusOr<proto::Manifest> manifest = ReadManifest(newest->second);
    if (manifest.ok()) return SettingsIn(*manifest);
  }
  return std::nullopt;
}

void InheritSettings(const CheckpointSettings& stored, LaunchOptions& options) {
  for (const auto& [name, option] : InheritedNumbers(options)) {
    if (option->has_value() || !stored.values.contains(name)) continue;
    if (double number = 0; absl::SimpleAtod(stored.values.at(name), &number)) *option = number;
  }
  if (stored.values.contains(kGivenWeightsKey)) {
    options.checkpoints.settings[kGivenWeightsKey] = "true";
  }
}

LaunchOptions WithCheckpointSettings(LaunchOptions options) {
  CheckpointOptions& checkpoints = options.checkpoints;
  if (checkpoints.resume) {
    if (const auto stored = ReadCheckpointSettings(checkpoints.folder)) {
      InheritSettings(*stored, options);
    }
  }
  for (const auto& [name, option] : InheritedNumbers(options)) {
    if (option->has_value()) checkpoints.settings.emplace(name, FormatExactly(**option));
  }
  if (HasGivenWeights(options)) checkpoints.settings[kGivenWeightsKey] = "true";
  return options;
}

bool HasGivenWeights(const LaunchOptions& options) {
  return !options.weights.empty() || !options.weights_file.empty() ||
         !options.supplied.names.empty() || options.checkpoints.settings.contains(kGivenWeightsKey);
}

}  // namespace pipeshard
