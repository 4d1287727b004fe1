#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "pipeshard/base/safetensors.h"
#include "pipeshard/cli/common/command_flags.h"

namespace pipeshard::cli {

// Where a run's weights go. Only those of a run that has succeeded take the name of --save; any
// others get a spare file, whose name is new.
class WeightsOutput {
 public:
  explicit WeightsOutput(const RunFlags& flags) : flags_(flags) {}

  // Proves that there is room for --save, and holds it until Release.
  absl::Status Reserve(const proto::Plan& plan);
  void Release() { reservation_.reset(); }

  // Beside --save or --checkpoint, or else in the working folder, or else in a temporary one. It
  // replaces the last spare file, unless a restart has taken the job back before that.
  absl::Status SaveSpare(Job& job);
  void DropSpare();
  // The step of the spare file, if there is one, and a sentence that says where it is.
  std::optional<int64_t> spare_step() const { return spare_step_; }
  std::string DescribeSpare() const;

 private:
  const RunFlags& flags_;
  std::optional<SafetensorsWriter> reservation_;  // Never committed.
  std::string spare_path_;
  std::optional<int64_t> spare_step_;
};

}  // namespace pipeshard::cli
