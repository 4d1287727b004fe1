// The program's commands.
#pragma once

#include <string>

#include "pipeshard/cli/common/command_flags.h"

namespace pipeshard::cli {

absl::Status CompileCommand(const CompileFlags& flags, const std::string& plan_path);
absl::Status ExplainCommand(const std::string& plan_path, const ExplainFlags& flags);
absl::Status InferCommand(const ModelFlags& model_flags, const InferFlags& flags);
absl::Status RunCommand(const std::string& plan_path, const RunFlags& flags);
absl::Status StatusCommand(const StatusFlags& flags);
absl::Status TrainCommand(const CompileFlags& compile_flags, const RunFlags& run_flags);
absl::Status WeightsCommand(const std::string& checkpoint, const std::string& path, SavedType type);

}  // namespace pipeshard::cli
