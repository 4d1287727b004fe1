#include "pipeshard/launcher/model_state.h"

#include <algorithm>
#include <set>

#include "pipeshard/base/status.h"
#include "pipeshard/launcher/physical_mesh.h"

namespace pipeshard {
namespace {

absl::Status CheckModelFile(const proto::Plan& plan, const std::string& path) {
  const absl::StatusOr<InputFile> file = InputFile::Open(path);
  if (!file.ok()) {
    return InvalidArgument("the plan needs its model: ", file.status().message(),
                           "; if it has moved, name it with --model");
  }
  if (file->size() > 0) {
    ASSIGN_OR_RETURN(const auto bytes, file->Map());
    if (Fingerprint({bytes.get(), static_cast<size_t>(file->size())}) == plan.model_fingerprint()) {
      return absl::OkStatus();
    }
  }
  return InvalidArgument(path, " is not the model that the plan was compiled from; compile again");
}

proto::StatePieces::Piece PieceOf(const proto::Plan& plan, int state, Interval elements) {
  const int64_t size = SizeOf(ToDType(plan.state(state).type()));
  proto::StatePieces::Piece piece;
  piece.set_state(state);
  piece.set_offset(elements.begin * size);
  piece.set_bytes(elements.size() * size);
  return piece;
}

std::string TaskName(const proto::Plan& plan, const proto::StatePieces& pieces) {
  const std::string& first = plan.state(pieces.pieces(0).state()).name();
  const int others = pieces.pieces_size() - 1;
  return absl::StrCat("'", first, "'", others > 0 ? absl::StrCat(" and ", others, " more") : "");
}

// Passes a worker's answer on, if it holds what was asked for.
absl::Status Unpack(const proto::Plan& plan, const proto::StatePieces& request,
                    const proto::StatePieces& response, const ModelState::Sink& sink) {
  for (int i = 0; i < request.pieces_size(); ++i) {
    const proto::StatePieces::Piece& asked = request.pieces(i);
    const proto::State& state = plan.state(asked.state());
    if (i >= response.pieces_size() || std::ssize(response.pieces(i).data()) != asked.bytes()) {
      return absl::InternalError(absl::StrCat("a worker sent only part of '", state.name(), "'"));
    }
    const DType dtype = ToDType(state.type());
    Tensor piece(TensorType{dtype, {asked.bytes() / SizeOf(dtype)}});
    std::ranges::copy(AsBytes(response.pieces(i).data()), piece.bytes().begin());
    RETURN_IF_ERROR(sink(state.name(), asked.offset() / SizeOf(dtype), piece));
  }
  return absl::OkStatus();
}

}  // namespace

std::map<std::string, TensorType> SavedTypes(const proto::Plan& plan) {
  std::map<std::string, TensorType> types;
  for (const proto::State& state : plan.state()) {
    if (state.saved()) types[state.name()] = StoredType(state);
  }
  return types;
}

std::vector<std::string> ModelFiles(const proto::Plan& plan, const std::string& model_path) {
  if (model_path.empty()) return {};
  const StateReader reader(model_path);
  std::set<std::string> files = {model_path};
  for (const proto::State& state : plan.state()) {
    if (state.has_file_range()) files.insert(reader.PathOf(state));
  }
  return {files.begin(), files.end()};
}

absl::StatusOr<ModelState> ModelState::Open(const proto::Plan& plan, const std::string& model_path,
                                            const NamedTensors& replacements) {
  if (plan.model_path().empty() && !model_path.empty()) {
    return InvalidArgument("the plan was not compiled from a file, so it cannot use ", model_path);
  }
  const std::string& path = model_path.empty() ? plan.model_path() : model_path;
  if (!path.empty()) RETURN_IF_ERROR(CheckModelFile(plan, path));
  ModelState result(plan, path);
  for (const proto::State& state : plan.state()) RETURN_IF_ERROR(result.reader_.Check(state));
  for (const auto& [name, value] : replacements) RETURN_IF_ERROR(result.Replace(name, value));
  return result;
}

absl::Status ModelState::Replace(const std::string& name, const Tensor& value) {
  const auto state = std::ranges::find(plan_->state(), name, &proto::State::name);
  if (state == plan_->state().end()) return InvalidArgument("the model has no weight '", name, "'");
  const TensorType type = TypeOf(*state);
  if (value.shape() != type.shape || IsFloat(value.dtype()) != IsFloat(type.dtype)) {
    return InvalidArgument("weight '", name, "' is ", type.ToString(), ", not ",
                           value.type().ToString());
  }
  replacements_[static_cast<int>(state - plan_->state().begin())] = value;
  return absl::OkStatus();
}

std::vector<ModelState::Round> ModelState::CutIntoRounds(
    const std::function<bool(int state)>& is_wanted) const {
  std::vector<Round> rounds;
  int64_t room = 0;
  for (int state = 0; state < plan_->state_size(); ++state) {
    if (!is_wanted(state)) continue;
    const TensorType type = TypeOf(plan_->state(state));
    const int64_t count = NumElements(type.shape);
    const int64_t size = SizeOf(type.dtype);
    for (int64_t begin = 0; begin < count;) {
      if (room < size) {
        rounds.emplace_back();
        room = kRoundBytes;
      }
      const int64_t taken = std::min(count - begin, room / size);
      rounds.back().push_back({state, {begin, begin + taken}});
      begin += taken;
      room -= taken * size;
    }
  }
  return rounds;
}

absl::StatusOr<Tensor> ModelState::FirstValues(const Slice& slice) {
  const auto replacement = replacements_.find(slice.state);
  if (replacement == replacements_.end()) {
    return reader_.Read(plan_->state(slice.state), slice.elements);
  }
  const Tensor& whole = replacement->second;
  Tensor piece(TensorType{whole.dtype(), {slice.elements.size()}});
  std::ranges::copy(
      whole.bytes().subspan(slice.elements.begin * SizeOf(whole.dtype()), piece.bytes().size()),
      piece.bytes().begin());
  return piece;
}

absl::Status ModelState::Upload(PhysicalMeshGroup& group) {
  const auto is_held = [&](int state) { return !plan_->state(state).locations().empty(); };
  const auto is_sent = [&](int state) {
    const bool has_source = plan_->state(state).source_case() != proto::State::SOURCE_NOT_SET;
    return is_held(state) && (has_source || replacements_.contains(state));
  };
  for (const Round& round : CutIntoRounds(is_sent)) RETURN_IF_ERROR(UploadRound(group, round));
  std::erase_if(replacements_, [&](const auto& entry) { return is_held(entry.first); });
  return absl::OkStatus();
}

absl::Status ModelState::UploadRound(PhysicalMeshGroup& group, const Round& round) {
  std::map<int, proto::StatePieces> requests;
  for (const Slice& slice : round) {
    const proto::State& state = plan_->state(slice.state);
    ASSIGN_OR_RETURN(const Tensor values, FirstValues(slice));
    proto::StatePieces::Piece piece = PieceOf(*plan_, slice.state, slice.elements);
    piece.set_data(std::string(AsText(values.As(ToDType(state.type())).bytes())));
    std::set<int> hosts;
    for (const proto::Location& location : state.locations()) {
      const std::vector<int>& members = group.mesh(location.mesh()).hosts();
      hosts.insert(members.begin(), members.end());
    }
    for (int host : hosts) *requests[host].add_pieces() = piece;
  }
  const std::unique_ptr<TaskSeries> series = group.NewSeries("sending the weights");
  for (const auto& [host, request] : requests) {
    series->Send(host, TaskName(*plan_, request), kWriteState, request);
  }
  return series->Wait();
}

absl::Status ModelState::Download(PhysicalMeshGroup& group, const Sink& sink) {
  for (const Round& round : CutIntoRounds([&](int state) { return plan_->state(state).saved(); })) {
    RETURN_IF_ERROR(DownloadRound(group, round, sink));
  }
  return absl::OkStatus();
}

absl::Status ModelState::DownloadRound(PhysicalMeshGroup& group, const Round& round,
                                       const Sink& sink) {
  std::map<int, proto::StatePieces> requests;
  for (const Slice& slice : round) {
    const proto::State& state = plan_->state(slice.state);
    if (state.locations().empty()) {
      ASSIGN_OR_RETURN(const Tensor values, FirstValues(slice));
      RETURN_IF_ERROR(sink(state.name(), slice.elements.begin, values));
    } else {
      const int host = group.mesh(state.locations(0).mesh()).hosts().front();
      *requests[host].add_pieces() = PieceOf(*plan_, slice.state, slice.elements);
    }
  }
  const std::unique_ptr<TaskSeries> series = group.NewSeries("collecting the weights");
  std::map<int, const proto::StatePieces*> responses;
  for (const auto& [host, request] : requests) {
    responses[host] = &series->Send(host, TaskName(*plan_, request), kReadState, request);
  }
  RETURN_IF_ERROR(series->Wait());
  for (const auto& [host, request] : requests) {
    RETURN_IF_ERROR(Unpack(*plan_, request, *responses[host], sink));
  }
  return absl::OkStatus();
}

}  // namespace pipeshard
