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
#include "pipeshard/launcher/job.h"
#include "pipeshard/plan/state/state_reader.h"

namespace pipeshard {

class PhysicalMeshGroup;
namespace proto {
class StatePieces;
}

// With `has_given_weights`, even what does not train may hold more than the model's type can.
DType TypeToSave(DType stored, proto::State::Kind kind, SavedType choice, bool has_given_weights);
// The tensors of a weights file.
std::map<std::string, TensorType> SavedTypes(const proto::Plan& plan,
                                             SavedType choice = SavedType::kFloat32,
                                             bool has_given_weights = false);

// The files that hold the model at `model_path` and its weights.
std::vector<std::string> ModelFiles(const proto::Plan& plan, const std::string& model_path);

absl::StatusOr<std::set<int>> FindStates(const proto::Plan& plan,
                                         const std::vector<std::string>& names);

class ModelState {
 public:
  static constexpr int64_t kRoundBytes = int64_t{4} << 20;

  // Checks that the model's file is the one that was compiled, and that every first value is there.
  // `plan` must outlive the result.
  static absl::StatusOr<ModelState> Open(const proto::Plan& plan, const LaunchOptions& options);

  // Sends the first values that the devices do not make themselves, but not those of the states
  // that are `restored`. Only once.
  absl::Status Upload(PhysicalMeshGroup& group, const std::set<int>& restored);
  absl::Status Overwrite(PhysicalMeshGroup& group, const std::set<int>& states,
                         const StateSupplier& read);
  // A state that no device holds has its first value.
  absl::Status Download(PhysicalMeshGroup& group, const std::set<int>& states,
                        const StateSink& sink);
  // Those that a plan's program "accumulate" has just left, under their weights' names.
  static absl::Status DownloadGradients(const proto::Plan& plan, PhysicalMeshGroup& group,
                                        const StateSink& sink);

  struct Slice {
    int state = 0;
    Interval elements;
  };
  // Flat, and in the type of their source. After Upload, only for a state that no device holds.
  absl::StatusOr<Tensor> FirstValues(const Slice& slice);

 private:
  using Round = std::vector<Slice>;
  using SliceReader = absl::FunctionRef<absl::StatusOr<Tensor>(const Slice&)>;

  ModelState(const proto::Plan& plan, const std::string& model_path)
      : plan_(&plan), reader_(model_path) {}

  absl::Status OpenWeightsFile(const std::string& path);
  std::vector<Round> CutIntoRounds(const std::function<bool(int state)>& is_wanted) const;
  absl::Status CheckAllAreGiven() const;
  absl::StatusOr<Tensor> Supply(const StateSupplier& read, const Slice& slice) const;
  absl::Status UploadRounds(PhysicalMeshGroup& group, const std::vector<Round>& rounds,
                            SliceReader read) const;
  // By host.
  absl::StatusOr<std::map<int, proto::StatePieces>> WritesOf(PhysicalMeshGroup& group,
                                                             const Round& round,
                                                             SliceReader read) const;
  absl::Status DownloadRound(PhysicalMeshGroup& group, const Round& round, const StateSink& sink);

  const proto::Plan* plan_;
  StateReader reader_;
  bool is_of_latest_plan_ = false;
  std::set<int> supplied_;
  StateSupplier supplier_;
  std::map<int, Tensor> replacements_;  // By state.
  std::optional<InputFile> weights_file_;
  std::map<int, StoredTensor> in_weights_file_;  // By state.
};

}  // namespace pipeshard
