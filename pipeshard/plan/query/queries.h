// Facts that follow from a plan, and the names that its users share. Unless it says otherwise, a
// function expects a verified plan.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "pipeshard/base/ids.h"
#include "pipeshard/base/shape.h"
#include "pipeshard/mesh/layout.h"
#include "pipeshard/plan/query/mesh_place.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

inline constexpr const char* kCreateStateProgram = "create_state";
inline constexpr const char* kTrainProgram = "train";
// For each batch but the last of a step over several: "train" without the norm and the update.
inline constexpr const char* kAccumulateProgram = "accumulate";
inline constexpr const char* kEvaluateProgram = "evaluate";
inline constexpr const char* kInferProgram = "infer";

// Inputs that the launcher supplies.
inline constexpr const char* kLearningRateSetting = "@lr";
inline constexpr const char* kWeightDecaySetting = "@weight_decay";
inline constexpr const char* kClipNormSetting = "@clip_norm";
inline constexpr const char* kSeedSetting = "@seed";
inline constexpr const char* kStepSetting = "@step";  // From 1; skipped steps count.
inline constexpr const char* kTrainingSetting =
    "@training";  // 1 in a training step, and otherwise 0.
// The only one that is no scalar: for each row that is fed, its number in the user's batch.
inline constexpr const char* kRowOrderSetting = "@row_order";

// The betas are given by what they lack of 1, which float32 holds far better.
inline constexpr const char* kBeta1GapSetting = "@1-beta1";
inline constexpr const char* kBeta2GapSetting = "@1-beta2";
inline constexpr const char* kEpsilonSetting = "@epsilon";
inline constexpr const char* kMomentumSetting = "@momentum";
// For a step over several batches: 1 if a batch has one before it, and its weight
// in the step's mean unless its labels are counted.
inline constexpr const char* kFollowsBatchSetting = "@follows_batch";
inline constexpr const char* kBatchWeightSetting = "@batch_weight";

// The name of an optimizer's setting or constant for a group of parameters.
inline std::string ForGroup(const char* name, int group) {
  return group == 0 ? name : name + (" of group " + std::to_string(group));
}

inline constexpr const char* kLabelsInput = "labels";
inline constexpr int64_t kIgnoredLabel = -100;

inline constexpr const char* kLossFetch = "loss";
// The labels that the loss is the mean of. Only where some can be ignored.
inline constexpr const char* kLabelCountFetch = "label_count";
inline constexpr const char* kGradNormFetch = "grad_norm";
inline constexpr const char* kUpdatedFetch = "updated";
inline constexpr absl::string_view kMetricFetchPrefix = "metric ";
// Metrics too. The name of a mixture follows, a space, and the number of an expert.
inline constexpr absl::string_view kLoadFetchPrefix = "metric @load ";
// A weight's name and this name the state that carries its gradient through a step's batches.
inline constexpr const char* kGradientSoFar = "@gradient_so_far";

inline constexpr int64_t kBufferAlignment = 64;
inline constexpr int kMaxStreams = 8;

inline DType ToDType(proto::ElementType type) { return static_cast<DType>(type); }
inline proto::ElementType ToProto(DType dtype) { return static_cast<proto::ElementType>(dtype); }

// For views, inputs and state.
template <typename Message>
Shape ShapeOf(const Message& message) {
  return {message.shape().begin(), message.shape().end()};
}
template <typename Message>
TensorType TypeOf(const Message& message) {
  return {ToDType(message.type()), ShapeOf(message)};
}

// Whether the strides are row-major without gaps. Those of unit dimensions do not matter.
bool IsDense(absl::Span<const int64_t> shape, absl::Span<const int64_t> strides);

// From the first byte that a view touches to just past its last.
Interval ByteRange(const proto::View& view);
// Whether those ranges of two views of one task share a byte.
bool Overlap(const proto::View& one, const proto::View& other);

inline IdRange<MeshId> MeshIds(const proto::Plan& plan) {
  return IdRange<MeshId>(plan.meshes_size());
}
inline const proto::Mesh& MeshOf(const proto::Plan& plan, MeshId mesh) {
  return plan.meshes(mesh.value());
}
inline const proto::MeshProgram& MeshOf(const proto::Program& program, MeshId mesh) {
  return program.meshes(mesh.value());
}

// The bytes of a mesh's buffers and its scratch.
int64_t ArenaBytes(const proto::Mesh& mesh);
// All that each of its devices must have free.
inline int64_t DeviceBytes(const proto::Mesh& mesh) {
  return ArenaBytes(mesh) + mesh.communicator_bytes();
}

inline AxisSizes SizesOf(const proto::Mesh& mesh) {
  return {mesh.shape().begin(), mesh.shape().end()};
}

inline MeshPlace PlaceIn(const proto::Mesh& mesh, int position) {
  return {SizesOf(mesh), position};
}

// Whether the launcher supplies its first value, and not the program that creates state.
inline bool IsInBatch(const proto::Input& input) {
  return !input.is_setting() || input.is_in_batch();
}

inline bool HasSource(const proto::State& state) {
  return state.source_case() != proto::State::SOURCE_NOT_SET;
}

// The task that the device at `position` of its mesh runs.
int TaskAt(const proto::TaskSet& set, int position);

// The rows of its input that a feed gives the device at `position`; a setting has one row.
Interval FeedRows(const proto::Plan& plan, const proto::Feed& feed, int position);
int64_t RowBytes(const proto::Input& input);
int64_t FeedBytes(const proto::Plan& plan, const proto::Feed& feed, int position);

inline int64_t AllReduceBytes(const proto::AllReduce& all_reduce) {
  return all_reduce.count() * int64_t{sizeof(float)};
}

// Null if there is none. Any plan will do.
const proto::Program* FindProgram(const proto::Plan& plan, absl::string_view name);

struct DevicePlace {
  int host = 0;
  MeshId mesh = {};  // None for an idle device.
  int position = 0;
};

// Indexed by device.
std::vector<DevicePlace> DevicePlaces(const proto::Plan& plan);

std::vector<MeshId> GroupMeshes(const proto::Plan& plan, int group);
// The devices of a group, by rank.
std::vector<DeviceId> GroupDevices(const proto::Plan& plan, int group);
// The same for the devices of a mesh that differ from one only along `axes`.
std::vector<DeviceId> DevicesAlong(const proto::Mesh& mesh, int position, MeshAxes axes);

// "update", or "forward of stage 2".
std::string Describe(const proto::TaskSet& set);
// "receive from mesh 0, microbatch 3".
std::string Describe(const proto::Plan& plan, const proto::Instruction& instruction);

// Whether a training step may change it.
inline bool ChangesInSteps(const proto::State& state) {
  return state.kind() == proto::State::TRAINED_WEIGHT || state.kind() == proto::State::OPTIMIZER ||
         state.kind() == proto::State::SCALING || state.is_updated();
}

}  // namespace pipeshard
