// The program's commands, with their flags already parsed.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "pipeshard/compiler/compile.h"
#include "pipeshard/launcher/cli/hardware.h"
#include "pipeshard/launcher/job.h"

namespace pipeshard::cli {

inline constexpr int64_t kDefaultGptBatch = 8;

struct CompileFlags {
  std::string model;
  HardwareFlags hardware;
  Parallelism parallelism;
  std::optional<int64_t> batch;
  std::map<std::string, int64_t> dims;
  Loss loss = CrossEntropy{};
  Optimizer optimizer = AdamW{};
  std::string freeze;
  Precision precision = Precision::kFloat32;
};

struct ExplainFlags {
  bool json = false;
  std::string html;
};

struct RunFlags {
  std::string data;
  std::optional<int64_t> steps;  // By default, enough to use every row once.
  std::string metrics;
  std::string save;
  LaunchOptions launch;
};

struct BenchFlags;

absl::Status BenchCommand(const BenchFlags& flags);
absl::Status CompileCommand(const CompileFlags& flags, const std::string& plan_path);
absl::Status ExplainCommand(const std::string& plan_path, const ExplainFlags& flags);
absl::Status RunCommand(const std::string& plan_path, const RunFlags& flags);
absl::Status TrainCommand(const CompileFlags& compile_flags, const RunFlags& run_flags);
// Returns on SIGINT or SIGTERM.
absl::Status WorkerCommand(const std::string& listen);

}  // namespace pipeshard::cli
