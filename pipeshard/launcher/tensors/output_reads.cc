#include "pipeshard/launcher/tensors/output_reads.h"

#include <algorithm>
#include <utility>

#include "pipeshard/base/file.h"
#include "pipeshard/base/ids.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/query/programs.h"

namespace pipeshard {
namespace {

struct Holder {
  int host = 0;
  DeviceId device;
  int yield = 0;
};

// By output and rows.
std::map<std::pair<int, Interval>, std::vector<Holder>> FindHolders(const proto::Plan& plan) {
  const std::vector<DevicePlace> places = DevicePlaces(plan);
  const proto::Program& program = ProgramOfSteps(plan);
  std::map<std::pair<int, Interval>, std::vector<Holder>> holders;
  for (int device = 0; device < std::ssize(places); ++device) {
    const DevicePlace& place = places[device];
    if (!place.mesh.valid()) continue;
    const auto& yields = MeshOf(program, place.mesh).yields();
    for (int index = 0; index < yields.size(); ++index) {
      const Interval rows = YieldRows(plan, yields[index], place.position);
      if (rows.size() == 0) continue;
      holders[{yields[index].output(), rows}].push_back({place.host, DeviceId(device), index});
    }
  }
  return holders;
}

}  // namespace

absl::StatusOr<OutputReads> OutputReads::Create(const proto::Plan& plan) {
  OutputReads result(plan);
  std::vector<int64_t> bytes_by_host(plan.devices_per_host_size());
  for (const auto& [tile, holders] : FindHolders(plan)) {
    const auto& [output, rows] = tile;
    const Holder holder =
        std::ranges::min(holders, {}, [&](const Holder& each) { return bytes_by_host[each.host]; });
    bytes_by_host[holder.host] += rows.size() * OutputRowBytes(plan.outputs(output));
    if (bytes_by_host[holder.host] > kMaxCallBytes) {
      return InvalidArgument("host ", holder.host, " would return more than ",
                             FormatBytes(kMaxCallBytes),
                             " of outputs for a batch; use a smaller batch");
    }
    proto::RunProgramRequest& request = result.requests_[holder.host];
    result.reads_.push_back({output, rows, holder.host, request.reads_size()});
    proto::RunProgramRequest::YieldRead& read = *request.add_reads();
    read.set_device(holder.device.value());
    read.set_yield(holder.yield);
  }
  return result;
}

absl::Status OutputReads::CheckRows(int64_t rows) const {
  if (rows == plan_->batch()) return absl::OkStatus();
  for (const proto::MeshProgram& code : ProgramOfSteps(*plan_).meshes()) {
    for (const proto::Yield& yield : code.yields()) {
      const proto::Output& output = plan_->outputs(yield.output());
      if (yield.has_tiling() && OutputRows(output) % plan_->batch() == 0) continue;
      return InvalidArgument("it has ", Plural(rows, "row"), " and needs all ", plan_->batch(),
                             ", since the output '", output.name(), "' is not made row by row");
    }
  }
  if (!plan_->needs_whole_batches()) return absl::OkStatus();
  return InvalidArgument("it has ", Plural(rows, "row"), " and needs all ", plan_->batch(),
                         ", since the model's rows depend on each other");
}

absl::StatusOr<NamedTensors> OutputReads::Join(
    const std::map<int, const proto::RunProgramResponse*>& responses, int64_t rows) const {
  NamedTensors outputs;
  for (const proto::Output& output : plan_->outputs()) {
    TensorType type = TypeOf(output);
    if (rows < plan_->batch()) type.shape[0] = type.shape[0] / plan_->batch() * rows;
    outputs[output.name()] = Tensor(type);
  }
  for (const Read& read : reads_) {
    const proto::Output& output = plan_->outputs(read.output);
    const int64_t row_bytes = OutputRowBytes(output);
    const auto& yields = responses.at(read.host)->yields();
    if (read.index >= yields.size() ||
        std::ssize(yields[read.index]) != read.rows.size() * row_bytes) {
      return absl::InternalError(absl::StrCat("a worker sent only part of '", output.name(), "'"));
    }
    absl::Span<std::byte> rest = outputs.at(output.name()).bytes();
    rest.remove_prefix(std::min<size_t>(rest.size(), read.rows.begin * row_bytes));
    std::ranges::copy(AsBytes(yields[read.index]).subspan(0, rest.size()), rest.begin());
  }
  return outputs;
}

}  // namespace pipeshard
