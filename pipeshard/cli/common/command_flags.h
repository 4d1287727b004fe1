// The flags of the program's commands, once they are parsed.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "pipeshard/cli/common/hardware.h"
#include "pipeshard/compiler/compile.h"
#include "pipeshard/launcher/job.h"

namespace pipeshard::cli {

inline constexpr int64_t kDefaultGptBatch = 8;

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
  LaunchOptions launch;
};

struct InferFlags {
  std::vector<std::string> data;
  std::string save;
  LaunchOptions launch;
};

struct StatusFlags {
  bool json = false;
  std::string cluster;
  Credentials credentials;
};

}  // namespace pipeshard::cli
