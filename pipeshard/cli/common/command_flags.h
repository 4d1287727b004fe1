// The flags of the program's commands, once they are parsed.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "pipeshard/cli/common/hardware.h"
#include "pipeshard/cli/common/outputs.h"
#include "pipeshard/compiler/compile.h"
#include "pipeshard/launcher/job.h"

namespace pipeshard::cli {

inline constexpr int64_t kDefaultBuiltInBatch = 8;

// What training and inference both compile with.
struct ModelFlags {
  std::string path;
  HardwareFlags hardware;
  Parallelism parallelism;
  std::optional<int64_t> batch;
  std::map<std::string, int64_t> dims;
  Precision precision = Precision::kFloat32;
};

struct CompileFlags {
  ModelFlags model;
  Loss loss = CrossEntropy{};
  Optimizer optimizer = AdamW{};
  std::optional<double> momentum;
  std::optional<std::pair<double, double>> betas;
  std::optional<double> epsilon;
  std::string freeze;
  std::string train_only;
  std::string no_decay;
  bool deterministic = false;
  bool expert_load = false;
};

struct ExplainFlags {
  bool json = false;
  std::string html;
};

struct RunFlags {
  std::vector<std::string> data;
  bool shuffle = false;
  std::optional<int64_t> steps;  // By default, enough to use every row once.
  std::vector<std::string> eval_data;
  std::optional<int64_t> eval_every;
  std::optional<int64_t> eval_batches;
  std::string metrics;
  std::string save;
  SavedType saved_type = SavedType::kFloat32;
  std::vector<std::string> resume_notes;  // On the flags that come from a checkpoint.
  std::vector<NamedPath> other_inputs;    // The cluster file and the files of secrets.
  LaunchOptions launch;
};

struct InferFlags {
  std::vector<std::string> data;
  std::string save;
  std::vector<NamedPath> other_inputs;  // As in RunFlags.
  LaunchOptions launch;
};

struct StatusFlags {
  bool json = false;
  std::string cluster;
  Credentials credentials;
};

}  // namespace pipeshard::cli
