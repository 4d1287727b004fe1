// What the launcher and the workers both derive from a collective of a job's communicator.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/proto/collective.pb.h"

namespace pipeshard {

using GroupCollectives = google::protobuf::RepeatedPtrField<proto::GroupCollective>;

inline constexpr int kMaxJobCommunicators = 64;
// Of a host's inputs in one batch, and of its outputs. Each travel in one protobuf message.
inline constexpr int64_t kMaxHostBatchBytes = int64_t{1} << 30;

struct GroupRank {
  int device = 0;
  DevicePlace place;
};

// The devices of those stages, in order and each once. Refuses stages that are missing or named
// twice.
absl::StatusOr<std::vector<GroupRank>> RanksOfStages(const proto::Plan& plan,
                                                     absl::Span<const int> stages);

// Whether the ranks can run the batch. Every host comes to the same answer.
absl::Status CheckBatch(const proto::Plan& plan, absl::Span<const GroupRank> ranks,
                        const GroupCollectives& batch);

// Any collective will do.
bool UsesInput(const proto::GroupCollective& collective, int rank);
bool HasOutput(const proto::GroupCollective& collective, int rank);

// The rest expect a collective that has been checked.
DType ElementTypeOf(const proto::GroupCollective& collective);
int64_t InputBytes(const proto::GroupCollective& collective, int rank);
int64_t OutputBytes(const proto::GroupCollective& collective, int rank);
// For a kind with parts: the size of each part of the whole, or of `rank`'s input to an all-to-all.
std::vector<int64_t> PartCounts(const proto::GroupCollective& collective, int rank);
// The size of each part of `rank`'s output of an all-to-all.
std::vector<int64_t> ReceivedCounts(const proto::GroupCollective& collective, int rank);

}  // namespace pipeshard
