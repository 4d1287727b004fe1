// The program's commands, with their flags already parsed.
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
  std::optional<int64_t> checkpoint_every;
  int max_restarts = 0;
  double autosave_seconds = 600;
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

struct BenchFlags;

absl::Status BenchCommand(const BenchFlags& flags);
absl::Status CompileCommand(const CompileFlags& flags, const std::string& plan_path);
absl::Status ExplainCommand(const std::string& plan_path, const ExplainFlags& flags);
absl::Status InferCommand(const ModelFlags& model_flags, const InferFlags& flags);
absl::Status RunCommand(const std::string& plan_path, const RunFlags& flags);
absl::Status StatusCommand(const StatusFlags& flags);
absl::Status TrainCommand(const CompileFlags& compile_flags, const RunFlags& run_flags);
absl::Status WeightsCommand(const std::string& checkpoint, const std::string& path, SavedType type);

}  // namespace pipeshard::cli
