#include <algorithm>

#include "absl/strings/str_join.h"
#include "pipeshard/base/status.h"
#include "pipeshard/launcher/checkpoint/folder.h"
#include "pipeshard/launcher/checkpoint/settings.h"
#include "pipeshard/launcher/job.h"
#include "pipeshard/launcher/tensors/model_folder.h"
#include "pipeshard/launcher/tensors/model_state.h"
#include "pipeshard/plan/state/checkpoint_tiles.h"

namespace pipeshard {
namespace {

// The errors of the file that is written go to `write_status` as well.
absl::Status Extract(const std::string& checkpoint, const std::string& path, SavedType type,
                     absl::Status& write_status) {
  ASSIGN_OR_RETURN(const proto::Manifest manifest, ReadManifest(checkpoint));
  CheckpointReader reader(checkpoint, manifest);
  RETURN_IF_ERROR(reader.CheckFiles());
  const bool has_given_weights = std::ranges::count(manifest.settings().given(), kGivenWeightsKey,
                                                    &proto::Manifest::Fact::name) > 0;
  std::map<std::string, TensorType> types;
  for (const proto::Manifest::Tensor& tensor : manifest.tensors()) {
    if (const std::optional<DType> dtype = DTypeFromCode(tensor.saved_type())) {
      types[tensor.name()] = {TypeToSave(*dtype, tensor.kind(), type, has_given_weights),
                              TypeInCheckpoint(tensor).shape};
    }
  }
  absl::StatusOr<SafetensorsWriter> writer = SafetensorsWriter::Create(path, types);
  RETURN_IF_ERROR(write_status = writer.status());
  for (const proto::Manifest::Tensor& tensor : manifest.tensors()) {
    if (!types.contains(tensor.name())) continue;
    const auto write = [&](int64_t first_element, const Tensor& piece) {
      return write_status = writer->Write(tensor.name(), first_element, piece);
    };
    RETURN_IF_ERROR(reader.Read(tensor, /*ranges=*/{}, write));
  }
  RETURN_IF_ERROR(write_status = PrepareModelFolder(path, /*model_path=*/"", type));
  return write_status = writer->Commit();
}

}  // namespace

absl::StatusOr<std::string> ReadCheckpoint(const std::string& checkpoint, const StateSink& sink) {
  ASSIGN_OR_RETURN(const proto::Manifest manifest, ReadManifest(checkpoint));
  CheckpointReader reader(checkpoint, manifest);
  RETURN_IF_ERROR(reader.CheckFiles());
  for (const proto::Manifest::Tensor& tensor : manifest.tensors()) {
    RETURN_IF_ERROR(reader.Read(tensor, /*ranges=*/{}, std::bind_front(sink, tensor.name())));
  }
  return manifest.attachment();
}

absl::StatusOr<std::vector<std::string>> ExtractWeights(const std::string& checkpoint,
                                                        const std::string& path, SavedType type) {
  RETURN_IF_ERROR(CheckOutsideCheckpoints(path));
  std::map<int64_t, std::string> candidates = {{0, checkpoint}};
  if (!IsCheckpoint(checkpoint)) {
    ASSIGN_OR_RETURN(candidates, ListCheckpoints(checkpoint));
  }
  std::vector<std::string> notes;
  for (auto candidate = candidates.rbegin(); candidate != candidates.rend(); ++candidate) {
    absl::Status write_status;
    const absl::Status status = Extract(candidate->second, path, type, write_status);
    if (status.ok()) return notes;
    if (!write_status.ok() || !absl::IsDataLoss(status)) return status;
    notes.push_back(
        absl::StrCat("the checkpoint ", candidate->second, " is damaged (", status.message(), ")"));
  }
  if (notes.empty()) return InvalidArgument(checkpoint, " holds no checkpoint");
  return InvalidArgument(absl::StrJoin(notes, "; "));
}

}  // namespace pipeshard
