#include "pipeshard/launcher/control/collective_call.h"

#include <algorithm>

#include "pipeshard/base/file.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"

namespace pipeshard {
namespace {

using proto::GroupCollective;

// The type of each rank's input.
absl::StatusOr<std::vector<TensorType>> InputTypes(const proto::Plan& plan, int ranks,
                                                   const JobCollective& given,
                                                   GroupCollective& collective) {
  if (given.kind == JobCollective::Kind::kBarrier) {
    if (given.inputs.empty() && given.weight.empty()) return std::vector(ranks, Tensor().type());
    return InvalidArgument("a barrier takes no input");
  }
  if (!given.weight.empty()) {
    if (!given.inputs.empty()) return InvalidArgument("give inputs or a weight, not both");
    const auto state = std::ranges::find(plan.state(), given.weight, &proto::State::name);
    if (state == plan.state().end()) {
      return InvalidArgument("the model has no weight '", given.weight, "'");
    }
    collective.set_state(static_cast<int>(state - plan.state().begin()));
    return std::vector(ranks, TypeOf(*state));
  }
  if (std::ssize(given.inputs) != ranks) {
    return InvalidArgument("it has ", Plural(std::ssize(given.inputs), "input"), " for ",
                           Plural(ranks, "rank"));
  }
  std::vector<TensorType> types;
  types.reserve(ranks);
  for (const Tensor& input : given.inputs) types.push_back(input.type());
  return types;
}

}  // namespace

absl::StatusOr<CollectiveCall> CollectiveCall::Create(const proto::Plan& plan, const MeshSpan& span,
                                                      absl::Span<const JobCollective> batch) {
  CollectiveCall call(span);
  for (size_t index = 0; index < batch.size(); ++index) {
    RETURN_IF_ERROR(At(absl::StrCat("collective ", index), call.Describe(plan, batch[index])));
  }
  RETURN_IF_ERROR(CheckBatch(plan, span.ranks, call.batch_));
  call.AddInputs(batch);
  return call;
}

absl::Status CollectiveCall::Describe(const proto::Plan& plan, const JobCollective& given) {
  const int ranks = static_cast<int>(span_->ranks.size());
  GroupCollective& collective = *batch_.Add();
  collective.set_kind(static_cast<GroupCollective::Kind>(given.kind));
  collective.set_op(static_cast<int>(given.op));
  collective.set_root(given.root);
  collective.set_target(given.target);
  collective.mutable_counts()->Assign(given.counts.begin(), given.counts.end());
  ASSIGN_OR_RETURN(const std::vector<TensorType> types, InputTypes(plan, ranks, given, collective));
  const int root = std::clamp(given.root, 0, ranks - 1);  // CheckBatch refuses any other.
  collective.set_type(std::string(CodeOf(types[root].dtype)));
  input_shapes_.push_back(types[root].shape);
  for (int rank = 0; rank < ranks; ++rank) {
    const bool is_used = UsesInput(collective, rank);
    if (is_used && types[rank].dtype != types[root].dtype) {
      return InvalidArgument("rank ", root, " has ", types[root].ToString(), " and rank ", rank,
                             " has ", types[rank].ToString());
    }
    collective.add_input_counts(is_used ? NumElements(types[rank].shape) : 0);
  }
  return absl::OkStatus();
}

void CollectiveCall::AddInputs(absl::Span<const JobCollective> batch) {
  for (int rank = 0; rank < std::ssize(span_->ranks); ++rank) {
    std::string& inputs = *requests_[span_->ranks[rank].place.host].add_inputs();
    for (int index = 0; index < batch_.size(); ++index) {
      if (batch_[index].has_state() || !UsesInput(batch_[index], rank)) continue;
      absl::StrAppend(&inputs, AsText(batch[index].inputs[rank].bytes()));
    }
  }
  for (auto& [host, request] : requests_) {
    request.set_communicator(span_->communicator);
    request.mutable_stages()->Assign(span_->stages.begin(), span_->stages.end());
    *request.mutable_batch() = batch_;
  }
}

absl::StatusOr<std::vector<RankResults>> CollectiveCall::Run(PhysicalMeshGroup& group) const {
  if (batch_.empty()) return std::vector<RankResults>();
  const std::unique_ptr<TaskSeries> preparing = group.NewSeries("preparing the collectives");
  for (const auto& [host, request] : requests_) {
    preparing->Send(host, kPrepareCollectives, request);
  }
  RETURN_IF_ERROR(preparing->Wait());

  proto::RunCollectivesRequest run;
  run.set_communicator(span_->communicator);
  const std::unique_ptr<TaskSeries> running = group.NewSeries("running the collectives");
  std::map<int, const proto::RunCollectivesResponse*> responses;
  for (const auto& [host, request] : requests_) {
    responses[host] = &running->Send(host, kRunCollectives, run);
  }
  RETURN_IF_ERROR(running->Wait());

  std::vector<RankResults> results(batch_.size());
  std::map<int, int> ranks_read;  // By host.
  for (int rank = 0; rank < std::ssize(span_->ranks); ++rank) {
    const int host = span_->ranks[rank].place.host;
    const int position = ranks_read[host]++;
    absl::Span<const std::byte> rest;
    if (position < responses[host]->outputs_size())
      rest = AsBytes(responses[host]->outputs(position));
    for (int index = 0; index < batch_.size(); ++index) {
      const absl::Span<std::byte> result =
          results[index].emplace_back(ResultType(index, rank)).bytes();
      if (rest.size() < result.size()) {
        return absl::InternalError(absl::StrCat("host ", host, " sent only part of its results"));
      }
      std::ranges::copy(rest.first(result.size()), result.begin());
      rest.remove_prefix(result.size());
    }
  }
  return results;
}

TensorType CollectiveCall::ResultType(int index, int rank) const {
  const GroupCollective& collective = batch_[index];
  const DType dtype = ElementTypeOf(collective);
  const GroupCollective::Kind kind = collective.kind();
  const bool keeps_shape = kind == GroupCollective::SEND || kind == GroupCollective::BROADCAST ||
                           kind == GroupCollective::REDUCE || kind == GroupCollective::ALL_REDUCE;
  if (keeps_shape && HasOutput(collective, rank)) return {dtype, input_shapes_[index]};
  return {dtype, {OutputBytes(collective, rank) / SizeOf(dtype)}};
}

}  // namespace pipeshard
