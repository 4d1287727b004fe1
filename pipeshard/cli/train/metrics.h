#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "pipeshard/base/file.h"
#include "pipeshard/launcher/job.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard::cli {

// A JSON line for each step.
class MetricsFile {
 public:
  // Whether Open is likely to work. Nothing is changed.
  static absl::Status CheckWritable(const std::string& path);
  // Whether Open would keep nothing of a file.
  static bool WouldBeEmptied(const std::string& path, int64_t kept_steps);
  // Keeps only the lines of the first `kept_steps` steps, unless the file is standard output or
  // standard error.
  static absl::StatusOr<MetricsFile> Open(const std::string& path, const proto::Plan& plan,
                                          int64_t kept_steps);

  // A line that cannot be written whole is dropped, with a warning the first time.
  void Append(const StepResult& result, std::optional<double> eval_loss);
  // For a job that will repeat the steps after that one. A file loses their lines. A stream cannot,
  // so it does not get them again.
  void GoBackTo(int64_t step);

 private:
  MetricsFile(std::string path, Descriptor descriptor, const proto::Plan& plan);

  std::string path_;
  Descriptor descriptor_;
  int64_t rows_;
  int64_t tokens_ = 0;     // In a step; 0 unless the labels are sequences of classes.
  int64_t last_step_ = 0;  // That has a line.
  bool has_warned_ = false;
};

}  // namespace pipeshard::cli
