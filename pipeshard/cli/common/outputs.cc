#include "pipeshard/cli/common/outputs.h"

#include <array>
#include <filesystem>

#include "absl/strings/match.h"
#include "pipeshard/base/file.h"
#include "pipeshard/base/file_magic.h"
#include "pipeshard/base/status.h"
#include "pipeshard/launcher/checkpoint/folder.h"

namespace pipeshard::cli {
namespace {

bool AreSameFile(const std::string& a, const std::string& b) {
  std::error_code error;
  return ResolvePath(a) == ResolvePath(b) || std::filesystem::equivalent(a, b, error);
}

FileKind KindOfFile(const std::string& path) {
  constexpr int64_t kHeadBytes = 10;
  std::error_code error;
  if (!std::filesystem::is_regular_file(path, error)) return FileKind::kOther;
  if (path.ends_with(".onnx") || path.ends_with(".onnx.data")) return FileKind::kModel;
  const absl::StatusOr<InputFile> file = InputFile::Open(path);
  if (!file.ok() || file->size() < kHeadBytes) return FileKind::kOther;
  const std::string head = file->Read(0, kHeadBytes).value_or("");
  if (absl::StartsWith(head, kPlanMagic)) return FileKind::kPlan;
  // In safetensors, the high bytes of the header's length come before its JSON.
  const bool is_safetensors = head.ends_with(std::string_view("\0\0\0\0{\"", 6));
  return is_safetensors || absl::StartsWith(head, kNpyMagic) ? FileKind::kTensors
                                                             : FileKind::kOther;
}

absl::Status CheckDestroysNothing(const NamedPath& output) {
  RETURN_IF_ERROR(At(output.role, CheckOutsideCheckpoints(output.path)));
  const FileKind kind = KindOfFile(output.path);
  if (kind == FileKind::kOther || kind == output.kind) return absl::OkStatus();
  return InvalidArgument(output.role, " ", output.path, " would overwrite ",
                         std::array{"", "tensors", "a plan", "a model"}[static_cast<int>(kind)],
                         " with a file of another kind; choose another name");
}

absl::Status CheckIsNotInput(const NamedPath& output, const NamedPath& input) {
  if (input.path.empty() || !AreSameFile(output.path, input.path)) return absl::OkStatus();
  return InvalidArgument(output.role, " ", output.path, " would overwrite ", input.role,
                         "; choose another name");
}

}  // namespace

absl::Status CheckOutputsAreDistinct(const std::vector<NamedPath>& outputs,
                                     std::vector<NamedPath> inputs,
                                     const std::vector<std::string>& model_files) {
  for (const std::string& file : model_files) inputs.push_back({"a file of the model", file});
  for (const NamedPath& output : outputs) {
    if (output.path.empty()) continue;
    for (const NamedPath& input : inputs) RETURN_IF_ERROR(CheckIsNotInput(output, input));
    RETURN_IF_ERROR(CheckDestroysNothing(output));
    inputs.push_back({"the file of " + output.role, output.path});
  }
  return absl::OkStatus();
}

}  // namespace pipeshard::cli
