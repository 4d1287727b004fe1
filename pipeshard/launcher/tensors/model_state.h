// Moves a plan's state between the model's files and the devices, a few megabytes at a time.
// Files are read and written in long ranges, which are cut into tiles and joined here.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "pipeshard/base/safetensors.h"
#include "pipeshard/base/tensor.h"
#include "pipeshard/launcher/saved_type.h"
#include "pipeshard/plan/state/state_reader.h"

namespace pipeshard {

class PhysicalMeshGroup;

// With `has_given_weights`, even what does not train may hold more than the model's type can.
DType TypeToSave(DType stored, proto::State::Kind kind, SavedType choice, bool has_given_weights);
// The tensors of a weights file.
std::map<std::string, TensorType> SavedTypes(const proto::Plan& plan,
                                             SavedType choice = SavedType::kFloat32,
                                             bool has_given_weights = false);

// The files that hold the model at `model_path` and its weights.
std::vector<std::string> ModelFiles(const proto::Plan& plan, const std::string& model_path);

class ModelState {
 public:
  static constexpr int64_t kRoundBytes = int64_t{4} << 20;
  // Takes some elements of a tensor, flat, from `first_element` on.
  using Sink = std::function<absl::Status(const std::string& name, int64_t first_element,
                                          const Tensor& piece)>;

  // Checks that the file at `model_path`, or else the plan's, is the one that was compiled, and
  // that every first value is there. A value comes from `replacements`, or else from the file at
  // `weights_path`, if there is one, or else from the model. `plan` must outlive the result.
  static absl::StatusOr<ModelState> Open(const proto::Plan& plan, const std::string& model_path,
                                         const NamedTensors& replacements,
                                         const std::string& weights_path);

  // Sends the first values that the devices do not make themselves, but not those of the states
  // that are `restored`. Only once.
  absl::Status Upload(PhysicalMeshGroup& group, const std::set<int>& restored);
  // Passes every saved tensor to `sink`. One that no device holds has its first value.
  absl::Status Download(PhysicalMeshGroup& group, const Sink& sink);

  struct Slice {
    int state = 0;
    Interval elements;
  };
  // Flat, and in the type of their source. After Upload, only for a state that no device holds.
  absl::StatusOr<Tensor> FirstValues(const Slice& slice);

 private:
  using Round = std::vector<Slice>;

  ModelState(const proto::Plan& plan, const std::string& model_path)
      : plan_(&plan), reader_(model_path) {}

  absl::Status OpenWeightsFile(const std::string& path);
  std::vector<Round> CutIntoRounds(const std::function<bool(int state)>& is_wanted) const;
  absl::Status UploadRound(PhysicalMeshGroup& group, const Round& round);
  absl::Status DownloadRound(PhysicalMeshGroup& group, const Round& round, const Sink& sink);

  const proto::Plan* plan_;
  StateReader reader_;
  std::map<int, Tensor> replacements_;  // By state.
  std::optional<InputFile> weights_file_;
  std::map<int, StoredTensor> in_weights_file_;  // By state.
};

}  // namespace pipeshard
