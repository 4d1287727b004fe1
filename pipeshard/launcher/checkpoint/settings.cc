#include "pipeshard/launcher/checkpoint/settings.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "pipeshard/base/units.h"
#include "pipeshard/launcher/checkpoint/folder.h"
#include "pipeshard/plan/state/checkpoint_manifest.h"

namespace pipeshard {
namespace {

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

LaunchOptions WithCheckpointSettings(LaunchOptions options) {
  CheckpointOptions& checkpoints = options.checkpoints;
  CheckpointSettings stored;
  if (checkpoints.resume) stored = ReadCheckpointSettings(checkpoints.folder).value_or(stored);
  for (const auto& [name, option] :
       {std::pair("lr", &options.lr), std::pair("weight-decay", &options.weight_decay),
        std::pair("clip-norm", &options.clip_norm)}) {
    double number = 0;
    if (!option->has_value() && absl::SimpleAtod(stored.values[name], &number)) *option = number;
    if (option->has_value()) checkpoints.settings.emplace(name, FormatExactly(**option));
  }
  if (!options.weights.empty() || !options.weights_file.empty() ||
      stored.values.contains(kGivenWeightsKey)) {
    checkpoints.settings[kGivenWeightsKey] = "true";
  }
  return options;
}

}  // namespace pipeshard
