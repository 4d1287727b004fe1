#include "pipeshard/launcher/tensors/model_state.h"

#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "pipeshard/base/status.h"
#include "pipeshard/launcher/control/physical_mesh.h"
#include "pipeshard/plan/state/state_tile.h"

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

absl::Status CheckSource(StateReader& reader, const proto::State& state) {
  RETURN_IF_ERROR(reader.Check(state));
  if (state.source_fingerprint() == 0 || !state.has_file_range()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const uint64_t fingerprint, reader.SampleFingerprint(state));
  if (fingerprint == state.source_fingerprint()) return absl::OkStatus();
  return InvalidArgument(reader.PathOf(state), " has other values for '", state.name(),
                         "' than the plan was compiled with; compile again");
}

// The state that a value of that name and type can replace.
absl::StatusOr<int> StateToReplace(const proto::Plan& plan, const std::string& name,
                                   const TensorType& given) {
  const auto state = std::ranges::find(plan.state(), name, &proto::State::name);
  if (state == plan.state().end()) return InvalidArgument("the model has no weight '", name, "'");
  const TensorType type = TypeOf(*state);
  if (given.shape != type.shape || IsFloat(given.dtype) != IsFloat(type.dtype)) {
    return InvalidArgument("weight '", name, "' is ", type.ToString(), ", not ", given.ToString());
  }
  return static_cast<int>(state - plan.state().begin());
}

absl::StatusOr<Tensor> InTypeOf(const proto::State& state, Tensor values) {
  if (values.dtype() == ToDType(state.type())) return values;
  Tensor converted = values.As(ToDType(state.type()));
  if (state.type() == proto::BFLOAT16 &&
      !std::ranges::equal(converted.As(values.dtype()).bytes(), values.bytes())) {
    return InvalidArgument("the plan keeps the frozen '", state.name(), "' in bfloat16, which ",
                           "would round its given values; compile the model in float32");
  }
  return converted;
}

// What one tile holds of some elements of a state.
struct Share {
  StateTile tile;
  proto::StatePieces::Piece piece;  // Without data or positions.
  std::vector<int> holders;         // The positions of the devices with that tile.
};

// Leaves out the tiles that hold none of them.
std::vector<Share> SharesOf(const proto::Plan& plan, int state, int location, Interval elements) {
  const proto::Location& at = plan.state(state).locations(location);
  const MeshPlace first = PlaceIn(plan.meshes(at.mesh()), 0);
  std::vector<Share> shares;
  for (int rank = 0; rank < first.GroupSize(SplitAxes(at)); ++rank) {
    const MeshPlace place = first.Member(SplitAxes(at), rank);
    const StateTile tile(plan.state(state), at, place);
    const Interval bytes = tile.BytesOf(elements);
    if (bytes.size() == 0) continue;
    proto::StatePieces::Piece piece;
    piece.set_state(state);
    piece.set_location(location);
    piece.set_offset(bytes.begin);
    piece.set_bytes(bytes.size());
    shares.push_back({tile, std::move(piece), place.GroupPositions(CopyAxes(at))});
  }
  return shares;
}

// A host gets a share once, however many of its devices hold it. `hosts` is by position.
void AddWrites(Share share, const std::vector<int>& hosts,
               std::map<int, proto::StatePieces>& requests) {
  std::map<int, std::vector<int>> positions;
  for (const int position : share.holders) positions[hosts[position]].push_back(position);
  for (const auto& [host, own] : positions) {
    proto::StatePieces::Piece& piece = *requests[host].add_pieces();
    if (host == positions.rbegin()->first) {
      piece.Swap(&share.piece);
    } else {
      piece = share.piece;
    }
    piece.mutable_positions()->Add(own.begin(), own.end());
  }
}

// A share that has been asked for.
struct Asked {
  Share share;
  int host = 0;
  int index = 0;  // Among the pieces of that host's request.
};

Asked AskFirstHolder(Share share, const std::vector<int>& hosts,
                     std::map<int, proto::StatePieces>& requests) {
  const int host = hosts[share.holders.front()];
  share.piece.add_positions(share.holders.front());
  *requests[host].add_pieces() = share.piece;
  return {std::move(share), host, requests[host].pieces_size() - 1};
}

std::string TaskName(const proto::Plan& plan, const proto::StatePieces& pieces) {
  const std::string& first = plan.state(pieces.pieces(0).state()).name();
  const int others = pieces.pieces_size() - 1;
  return absl::StrCat("'", first, "'", others > 0 ? absl::StrCat(" and ", others, " more") : "");
}

// Joins the workers' answers, if they hold what was asked for.
absl::StatusOr<Tensor> Join(const proto::State& state, Interval elements,
                            const std::vector<Asked>& shares,
                            const std::map<int, const proto::StatePieces*>& responses) {
  Tensor values(TensorType{ToDType(state.type()), {elements.size()}});
  for (const auto& [share, host, index] : shares) {
    const auto& pieces = responses.at(host)->pieces();
    if (index >= pieces.size() || std::ssize(pieces[index].data()) != share.piece.bytes()) {
      return absl::InternalError(absl::StrCat("a worker sent only part of '", state.name(), "'"));
    }
    share.tile.Paste(elements, AsBytes(pieces[index].data()), values.bytes());
  }
  return values;
}

}  // namespace

DType TypeToSave(DType stored, proto::State::Kind kind, SavedType choice, bool has_given_weights) {
  const bool may_be_finer =
      kind == proto::State::TRAINED_WEIGHT || (has_given_weights && IsFloat(stored));
  const bool widens = may_be_finer && choice == SavedType::kFloat32;
  return widens && stored != DType::kFloat64 ? DType::kFloat32 : stored;
}

std::map<std::string, TensorType> SavedTypes(const proto::Plan& plan, SavedType choice,
                                             bool has_given_weights) {
  std::map<std::string, TensorType> types;
  for (const proto::State& state : plan.state()) {
    if (!state.saved()) continue;
    types[state.name()] = {
        TypeToSave(StoredType(state).dtype, state.kind(), choice, has_given_weights),
        ShapeOf(state)};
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

absl::StatusOr<std::set<int>> FindStates(const proto::Plan& plan,
                                         const std::vector<std::string>& names) {
  std::map<std::string, int> known;
  for (int state = 0; state < plan.state_size(); ++state) known[plan.state(state).name()] = state;
  std::set<int> states;
  for (const std::string& name : names) {
    if (!known.contains(name)) return InvalidArgument("the plan has no state '", name, "'");
    states.insert(known[name]);
  }
  return states;
}

absl::StatusOr<ModelState> ModelState::Open(const proto::Plan& plan, const LaunchOptions& options) {
  const std::string& model_path = options.model_path;
  if (plan.model_path().empty() && !model_path.empty()) {
    return InvalidArgument("the plan was not compiled from a file, so it cannot use ", model_path);
  }
  const std::string& path = model_path.empty() ? plan.model_path() : model_path;
  if (!path.empty()) RETURN_IF_ERROR(CheckModelFile(plan, path));
  ModelState result(plan, path);
  for (const proto::State& state : plan.state())
    RETURN_IF_ERROR(CheckSource(result.reader_, state));
  for (const auto& [name, value] : options.weights) {
    ASSIGN_OR_RETURN(const int state, StateToReplace(plan, name, value.type()));
    result.replacements_[state] = value;
  }
  if (!options.weights_file.empty()) RETURN_IF_ERROR(result.OpenWeightsFile(options.weights_file));
  ASSIGN_OR_RETURN(result.supplied_, FindStates(plan, options.supplied.names));
  result.supplier_ = options.supplied.read;
  RETURN_IF_ERROR(result.CheckAllAreGiven());
  return result;
}

absl::Status ModelState::CheckAllAreGiven() const {
  for (int state = 0; state < plan_->state_size(); ++state) {
    if (plan_->state(state).is_given() && !supplied_.contains(state) &&
        !replacements_.contains(state) && !in_weights_file_.contains(state)) {
      return InvalidArgument("the plan has no values for '", plan_->state(state).name(),
                             "'; give it a file of weights that has them");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> ModelState::Supply(const StateSupplier& read, const Slice& slice) const {
  const std::string& name = plan_->state(slice.state).name();
  ASSIGN_OR_RETURN(Tensor piece, read(name, slice.elements.begin, slice.elements.size()));
  if (NumElements(piece.shape()) == slice.elements.size()) return piece;
  return InvalidArgument("'", name, "' has other sizes than the plan was compiled with");
}

absl::Status ModelState::OpenWeightsFile(const std::string& path) {
  ASSIGN_OR_RETURN(weights_file_, InputFile::Open(path));
  ASSIGN_OR_RETURN(const StoredTensors header, ReadSafetensorsHeader(*weights_file_));
  if (header.empty()) return InvalidArgument(path, " holds no weights");
  for (const auto& [name, stored] : header) {
    ASSIGN_OR_RETURN(const int state, At(path, StateToReplace(*plan_, name, stored.type)));
    if (!plan_->state(state).saved() && !plan_->state(state).is_given()) {
      return InvalidArgument(path, ": the model has no weight '", name, "'");
    }
    in_weights_file_[state] = stored;
  }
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
  if (supplied_.contains(slice.state)) return Supply(supplier_, slice);
  if (const auto given = replacements_.find(slice.state); given != replacements_.end()) {
    const Tensor& whole = given->second;
    Tensor piece(TensorType{whole.dtype(), {slice.elements.size()}});
    std::ranges::copy(
        whole.bytes().subspan(slice.elements.begin * SizeOf(whole.dtype()), piece.bytes().size()),
        piece.bytes().begin());
    return piece;
  }
  if (const auto stored = in_weights_file_.find(slice.state); stored != in_weights_file_.end()) {
    const auto& [type, offset] = stored->second;
    Tensor piece(TensorType{type.dtype, {slice.elements.size()}});
    RETURN_IF_ERROR(
        weights_file_->Read(offset + slice.elements.begin * SizeOf(type.dtype), piece.bytes()));
    return piece;
  }
  return reader_.Read(plan_->state(slice.state), slice.elements);
}

absl::Status ModelState::Upload(PhysicalMeshGroup& group, const std::set<int>& restored) {
  const auto is_held = [&](int state) { return !plan_->state(state).locations().empty(); };
  const auto is_sent = [&](int state) {
    return is_held(state) && !restored.contains(state) &&
           (HasSource(plan_->state(state)) || replacements_.contains(state) ||
            in_weights_file_.contains(state) || supplied_.contains(state));
  };
  RETURN_IF_ERROR(
      UploadRounds(group, CutIntoRounds(is_sent), std::bind_front(&ModelState::FirstValues, this)));
  std::erase_if(replacements_, [&](const auto& entry) { return is_held(entry.first); });
  return absl::OkStatus();
}

absl::Status ModelState::Overwrite(PhysicalMeshGroup& group, const std::set<int>& states,
                                   const StateSupplier& read) {
  const auto is_sent = [&](int state) {
    return states.contains(state) && !plan_->state(state).locations().empty();
  };
  return UploadRounds(group, CutIntoRounds(is_sent),
                      std::bind_front(&ModelState::Supply, this, read));
}

// The next round is read while the workers take in the last.
absl::Status ModelState::UploadRounds(PhysicalMeshGroup& group, const std::vector<Round>& rounds,
                                      SliceReader read) const {
  std::unique_ptr<TaskSeries> series;
  for (const Round& round : rounds) {
    const absl::StatusOr<std::map<int, proto::StatePieces>> requests = WritesOf(group, round, read);
    if (series != nullptr) RETURN_IF_ERROR(series->Wait());
    RETURN_IF_ERROR(requests.status());
    series = group.NewSeries("sending the weights");
    for (const auto& [host, request] : *requests) {
      series->Send(host, TaskName(*plan_, request), kWriteState, request);
    }
  }
  return series == nullptr ? absl::OkStatus() : series->Wait();
}

absl::StatusOr<std::map<int, proto::StatePieces>> ModelState::WritesOf(PhysicalMeshGroup& group,
                                                                       const Round& round,
                                                                       SliceReader read) const {
  std::map<int, proto::StatePieces> requests;
  for (const Slice& slice : round) {
    const proto::State& state = plan_->state(slice.state);
    ASSIGN_OR_RETURN(Tensor values, read(slice));
    ASSIGN_OR_RETURN(values, InTypeOf(state, std::move(values)));
    for (int location = 0; location < state.locations_size(); ++location) {
      for (Share& share : SharesOf(*plan_, slice.state, location, slice.elements)) {
        std::string& data = *share.piece.mutable_data();
        data.resize(share.piece.bytes());
        share.tile.Cut(slice.elements, values.bytes(), AsWritableBytes(data));
        AddWrites(std::move(share), group.mesh(MeshId(state.locations(location).mesh())).hosts(),
                  requests);
      }
    }
  }
  return requests;
}

absl::Status ModelState::Download(PhysicalMeshGroup& group, const std::set<int>& states,
                                  const StateSink& sink) {
  for (const Round& round : CutIntoRounds([&](int state) { return states.contains(state); })) {
    RETURN_IF_ERROR(DownloadRound(group, round, sink));
  }
  return absl::OkStatus();
}

absl::Status ModelState::DownloadGradients(const proto::Plan& plan, PhysicalMeshGroup& group,
                                           const StateSink& sink) {
  ModelState latest(plan, /*model_path=*/"");
  latest.is_of_latest_plan_ = true;
  std::set<int> sums;
  for (int state = 0; state < plan.state_size(); ++state) {
    if (absl::EndsWith(plan.state(state).name(), kGradientSoFar)) sums.insert(state);
  }
  return latest.Download(
      group, sums, [&](const std::string& name, int64_t first, const Tensor& piece) {
        return sink(std::string(absl::StripSuffix(name, kGradientSoFar)), first, piece);
      });
}

absl::Status ModelState::DownloadRound(PhysicalMeshGroup& group, const Round& round,
                                       const StateSink& sink) {
  std::map<int, proto::StatePieces> requests;
  std::vector<std::vector<Asked>> asked;  // By slice.
  for (const Slice& slice : round) {
    std::vector<Asked>& own = asked.emplace_back();
    const auto& locations = plan_->state(slice.state).locations();
    if (locations.empty()) continue;
    for (Share& share : SharesOf(*plan_, slice.state, 0, slice.elements)) {
      share.piece.set_is_of_latest_plan(is_of_latest_plan_);
      own.push_back(AskFirstHolder(std::move(share),
                                   group.mesh(MeshId(locations[0].mesh())).hosts(), requests));
    }
  }
  const std::unique_ptr<TaskSeries> series = group.NewSeries("collecting the weights");
  std::map<int, const proto::StatePieces*> responses;
  for (const auto& [host, request] : requests) {
    responses[host] = &series->Send(host, TaskName(*plan_, request), kReadState, request);
  }
  RETURN_IF_ERROR(series->Wait());
  for (size_t i = 0; i < round.size(); ++i) {
    const Slice& slice = round[i];
    const proto::State& state = plan_->state(slice.state);
    ASSIGN_OR_RETURN(const Tensor values, state.locations().empty()
                                              ? FirstValues(slice)
                                              : Join(state, slice.elements, asked[i], responses));
    RETURN_IF_ERROR(sink(state.name(), slice.elements.begin, values));
  }
  return absl::OkStatus();
}

}  // namespace pipeshard
