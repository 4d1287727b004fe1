#include "pipeshard/cli/train/resumed_flags.h"

#include <array>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "pipeshard/cli/common/storage_watchdog.h"
#include "pipeshard/launcher/checkpoint/settings.h"

namespace pipeshard::cli {
namespace {

using FlagValues = std::map<std::string, std::string>;

// Checkpoints store these names.
constexpr std::array kCarriedFlags = {"batch",          "loss",          "optimizer",
                                      "momentum",       "betas",         "eps",
                                      "freeze",         "train-only",    "no-decay",
                                      "precision",      "deterministic", "shuffle",
                                      "seed",           "steps",         "lr",
                                      "warmup",         "lr-schedule",   "weight-decay",
                                      "clip-norm",      "save-dtype",    "checkpoint-every",
                                      "checkpoint-keep"};

CLI::Option* FindFlag(CLI::App& command, const std::string& name) {
  return command.get_option_no_throw("--" + name);
}

FlagValues GivenFlags(CLI::App& command) {
  FlagValues given;
  for (const char* name : kCarriedFlags) {
    const CLI::Option* flag = FindFlag(command, name);
    if (flag != nullptr && flag->count() > 0) given[name] = flag->results().back();
  }
  return given;
}

bool AreSameValue(const std::string& a, const std::string& b) {
  double first = 0;
  double second = 0;
  if (absl::SimpleAtod(a, &first) && absl::SimpleAtod(b, &second)) return first == second;
  return absl::EqualsIgnoreCase(a, b);
}

void NoteDifferences(const FlagValues& given, const CheckpointSettings& stored,
                     std::vector<std::string>& notes) {
  for (const auto& [name, value] : given) {
    const auto earlier = stored.values.find(name);
    if (earlier == stored.values.end() ? !stored.is_complete : AreSameValue(earlier->second, value))
      continue;
    notes.push_back(absl::StrCat("--", name, " is ", value, ", and the checkpoint's run had ",
                                 earlier == stored.values.end() ? "the default" : earlier->second));
  }
  if (stored.is_complete) return;
  notes.emplace_back(
      "the checkpoint does not record its run's rate, schedule, decay or clipping, so those are as "
      "given now");
}

void TakeLeftOut(CLI::App& command, const FlagValues& stored, FlagValues& values,
                 std::vector<std::string>& notes) {
  // Another optimizer is refused by name, which its constants must not get ahead of.
  const bool is_same_optimizer =
      !values.contains("optimizer") || AreSameValue(values["optimizer"], stored.at("optimizer"));
  std::vector<std::string> taken;
  for (const std::string name : kCarriedFlags) {
    const bool is_constant = name == "momentum" || name == "betas" || name == "eps";
    if (!stored.contains(name) || values.contains(name) || (is_constant && !is_same_optimizer))
      continue;
    values[name] = stored.at(name);
    CLI::Option* flag = FindFlag(command, name);
    if (flag == nullptr) continue;  // A plan has fixed it.
    flag->add_result(stored.at(name))->run_callback();
    taken.push_back(
        absl::StrCat("--", name, flag->get_expected_min() == 0 ? "" : " " + stored.at(name)));
  }
  if (!taken.empty()) notes.push_back("from the checkpoint: " + absl::StrJoin(taken, " "));
}

}  // namespace

void CarryFlagsOver(CLI::App& command, RunFlags& flags) {
  CheckpointOptions& checkpoints = flags.launch.checkpoints;
  if (checkpoints.folder.empty()) return;
  checkpoints.settings = GivenFlags(command);
  if (!checkpoints.resume) return;
  const StorageWatchdog watchdog(flags.launch.timeout_seconds);
  const std::optional<CheckpointSettings> stored = ReadCheckpointSettings(checkpoints.folder);
  if (!stored) return;
  NoteDifferences(checkpoints.settings, *stored, flags.resume_notes);
  TakeLeftOut(command, stored->values, checkpoints.settings, flags.resume_notes);
  InheritSettings(*stored, flags.launch);
}

}  // namespace pipeshard::cli
