#include "pipeshard/launcher/checkpoint/contents.h"

#include <algorithm>
#include <map>
#include <string>

#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/plan/state/checkpoint_manifest.h"

namespace pipeshard {
namespace {

using proto::Manifest;
using proto::State;

// More than a header spends on a tile beside its key, and a manifest on its step and its own head.
constexpr int64_t kEntryBytes = 256;

bool IsCheckpointed(const State& state) { return state.saved() || ChangesInSteps(state); }

// Damage to a shared file harms every checkpoint, so a small saving is not worth one.
bool SharesFrozenFiles(const proto::Plan& plan) {
  constexpr int kLeastShare = 10;
  int64_t frozen = 0;
  int64_t changing = 0;
  for (const State& state : plan.state()) {
    if (IsCheckpointed(state)) (ChangesInSteps(state) ? changing : frozen) += TypeOf(state).bytes();
  }
  return frozen > changing / kLeastShare;
}

class ContentsBuilder {
 public:
  ContentsBuilder(const proto::Plan& plan, CheckpointContents& contents)
      : plan_(plan),
        places_(DevicePlaces(plan)),
        shares_frozen_files_(SharesFrozenFiles(plan)),
        contents_(contents) {}

  void Add(int index) {
    const State& state = plan_.state(index);
    const bool is_held = !state.locations().empty();
    Manifest::Tensor& tensor = *contents_.manifest.add_tensors();
    tensor.set_name(state.name());
    tensor.set_kind(state.kind());
    tensor.set_type(is_held ? std::string(CodeOf(ToDType(state.type()))) : state.stored_type());
    *tensor.mutable_shape() = state.shape();
    if (state.saved()) tensor.set_saved_type(state.stored_type());
    if (!is_held) return AddTile(tensor, {}, CheckpointFile::kLauncher, {.state = index});
    for (const proto::Location::Factor& factor : state.locations(0).factors()) {
      Manifest::Split& split = *tensor.add_splits();
      split.set_dim(factor.dim());
      split.set_size(factor.tiles().size());
      split.set_inner(factor.inner());
    }
    AddHeldTiles(tensor, index);
  }

 private:
  void AddHeldTiles(Manifest::Tensor& tensor, int state) {
    const proto::Location& at = plan_.state(state).locations(0);
    const proto::Mesh& mesh = plan_.meshes(at.mesh());
    const auto host_of = [&](int position) { return places_[mesh.devices(position)].host; };
    const auto load_of = [&](int position) { return bytes_by_host_[host_of(position)]; };
    const MeshPlace first = PlaceIn(mesh, 0);
    for (int rank = 0; rank < first.GroupSize(SplitAxes(at)); ++rank) {
      const MeshPlace place = first.Member(SplitAxes(at), rank);
      const int writer = std::ranges::min(place.GroupPositions(CopyAxes(at)), {}, load_of);
      AddTile(tensor, RangesOf(at, place), host_of(writer), {.state = state, .position = writer});
    }
  }

  void AddTile(Manifest::Tensor& tensor, const TileRanges& ranges, int host,
               CheckpointFile::Tile source) {
    const TileEntry entry(tensor.name(), TypeInCheckpoint(tensor), ranges);
    if (entry.type.bytes() == 0) return;
    source.tensor = contents_.manifest.tensors_size() - 1;
    source.tile = tensor.tiles_size();
    Manifest::Tile& tile = *tensor.add_tiles();
    const bool is_frozen = shares_frozen_files_ && !ChangesInSteps(plan_.state(source.state));
    tile.set_file(FileOf(host, is_frozen));
    if (!is_frozen && host != CheckpointFile::kLauncher)
      contents_.snapshot_bytes[host] += entry.type.bytes();
    for (const FactorRange& range : ranges) {
      tile.add_begins(range.held.begin);
      tile.add_ends(range.held.end);
    }
    tile.mutable_checksums()->Resize(static_cast<int>(entry.checksums()), 0);
    contents_.files[tile.file()].tiles.push_back(source);
    bytes_by_host_[host] += entry.type.bytes();
    contents_.bytes += entry.type.bytes() + std::ssize(entry.key) + kEntryBytes;
  }

  int FileOf(int host, bool is_frozen) {
    const auto [entry, is_new] =
        files_.emplace(std::pair(host, is_frozen), contents_.manifest.files_size());
    if (is_new) {
      contents_.files.push_back({host, is_frozen});
      contents_.manifest.add_files(
          absl::StrCat(host == CheckpointFile::kLauncher ? "launcher" : absl::StrCat("host-", host),
                       is_frozen ? "-frozen" : "", ".safetensors"));
    }
    return entry->second;
  }

  const proto::Plan& plan_;
  const std::vector<DevicePlace> places_;
  const bool shares_frozen_files_;
  CheckpointContents& contents_;
  std::map<int, int64_t> bytes_by_host_;
  std::map<std::pair<int, bool>, int> files_;
};

Manifest::Fact FactOf(const std::string& name, const std::string& value) {
  Manifest::Fact fact;
  fact.set_name(name);
  fact.set_value(value);
  return fact;
}

// The checkpoint has all weights, but a run that began from others is another run.
void AddModelFacts(const proto::Plan& plan, Manifest& manifest) {
  for (const proto::Plan::ModelFact& fact : plan.model_facts()) {
    *manifest.add_model_facts() = FactOf(fact.name(), fact.value());
  }
  uint64_t fingerprint = 0;
  for (const State& state : plan.state()) {
    if (state.file_range().file().empty()) continue;
    if (state.source_fingerprint() == 0) return;
    fingerprint += state.source_fingerprint();
  }
  if (fingerprint == 0) return;
  *manifest.add_model_facts() = FactOf("the fingerprint of the model's external weights",
                                       absl::StrCat(absl::Hex(fingerprint, absl::kZeroPad16)));
}

// What must be equal in two runs: a description of each thing, and its value.
using Facts = std::map<std::string, std::string>;

Facts FactsOfRun(const Manifest& manifest) {
  Facts facts = {{"the batch size", absl::StrCat(manifest.batch())},
                 {"the seed", absl::StrCat(manifest.seed())},
                 {"the loss", manifest.loss()},
                 {"the optimizer", manifest.optimizer()}};
  for (const Manifest::Fact& fact : manifest.identity()) {
    facts[absl::StrCat("'", fact.name(), "'")] = fact.value();
  }
  return facts;
}

Facts FactsOfModel(const Manifest& manifest) {
  Facts facts;
  for (const Manifest::Tensor& tensor : manifest.tensors()) {
    if (tensor.kind() == State::OPTIMIZER || tensor.kind() == State::SCALING) continue;
    facts[absl::StrCat("the model's weight '", tensor.name(), "'")] =
        absl::StrCat(ShapeToString(tensor.shape()),
                     tensor.kind() == State::TRAINED_WEIGHT ? "" : " (not trained)");
  }
  return facts;
}

Facts FactsOfModelFile(const Manifest& manifest) {
  if (manifest.model_fingerprint() == 0) return {};
  return {{"the fingerprint of the model's file",
           absl::StrCat(absl::Hex(manifest.model_fingerprint(), absl::kZeroPad16))}};
}

Facts FactsOfOptimizer(const Manifest& manifest) {
  Facts facts;
  for (const Manifest::Tensor& tensor : manifest.tensors()) {
    if (tensor.kind() != State::OPTIMIZER) continue;
    facts[absl::StrCat("the optimizer's state '", tensor.name(), "'")] =
        ShapeToString(tensor.shape());
  }
  return facts;
}

using StoredFacts = google::protobuf::RepeatedPtrField<Manifest::Fact>;

// Only those that `others` has too.
Facts SharedFacts(const char* prefix, const StoredFacts& own, const StoredFacts& others) {
  Facts facts;
  for (const Manifest::Fact& fact : own) {
    if (std::ranges::find(others, fact.name(), &Manifest::Fact::name) == others.end()) continue;
    facts[prefix + fact.name()] = fact.value();
  }
  return facts;
}

void AddDifferences(const Facts& stored, const Facts& own, std::vector<std::string>& differences) {
  Facts both = stored;
  both.insert(own.begin(), own.end());
  for (const auto& fact : both) {
    const auto value_in = [&](const Facts& facts) {
      return facts.contains(fact.first) ? facts.at(fact.first) : "absent";
    };
    if (stored.contains(fact.first) == own.contains(fact.first) &&
        value_in(stored) == value_in(own)) {
      continue;
    }
    differences.push_back(
        absl::StrCat(fact.first, " is ", value_in(stored), " there and ", value_in(own), " here"));
  }
}

}  // namespace

absl::StatusOr<CheckpointContents> PlanCheckpoints(const proto::Plan& plan, uint32_t seed,
                                                   const CheckpointOptions& options) {
  CheckpointContents contents;
  Manifest& manifest = contents.manifest;
  manifest.set_seed(seed);
  manifest.set_batch(plan.batch());
  manifest.set_model_fingerprint(plan.model_fingerprint());
  manifest.set_loss(plan.loss());
  manifest.set_optimizer(plan.optimizer());
  manifest.set_precision(plan.precision());
  for (const auto& [name, value] : options.identity) *manifest.add_identity() = FactOf(name, value);
  Manifest::Settings& settings = *manifest.mutable_settings();
  for (const auto& [name, value] : options.settings) *settings.add_given() = FactOf(name, value);
  AddModelFacts(plan, manifest);
  for (const proto::Plan::OptimizerConstant& constant : plan.optimizer_constants()) {
    *manifest.add_optimizer_constants() = FactOf(constant.name(), FormatExactly(constant.value()));
  }
  ContentsBuilder builder(plan, contents);
  for (int state = 0; state < plan.state_size(); ++state) {
    if (IsCheckpointed(plan.state(state))) builder.Add(state);
  }
  const int64_t manifest_bytes = static_cast<int64_t>(manifest.ByteSizeLong()) + kEntryBytes;
  if (manifest_bytes > kMaxManifestBytes) {
    return InvalidArgument("the manifest of a checkpoint would take ", FormatBytes(manifest_bytes),
                           ", and may take ", FormatBytes(kMaxManifestBytes));
  }
  contents.bytes += manifest_bytes;
  return contents;
}

std::vector<TileEntry> EntriesOf(const proto::Manifest& manifest, const CheckpointFile& file) {
  std::vector<TileEntry> entries;
  for (const CheckpointFile::Tile& tile : file.tiles) {
    const proto::Manifest::Tensor& tensor = manifest.tensors(tile.tensor);
    entries.push_back(EntryOf(tensor, tensor.tiles(tile.tile)));
  }
  return entries;
}

absl::Status CheckSameRun(const Manifest& stored, const Manifest& own) {
  constexpr size_t kShown = 6;
  std::vector<std::string> differences;
  const auto compare_shared = [&](const char* prefix, const StoredFacts& there,
                                  const StoredFacts& here) {
    AddDifferences(SharedFacts(prefix, there, here), SharedFacts(prefix, here, there), differences);
  };
  AddDifferences(FactsOfRun(stored), FactsOfRun(own), differences);
  compare_shared("", stored.model_facts(), own.model_facts());
  for (const auto facts_of : {FactsOfModelFile, FactsOfModel}) {
    AddDifferences(facts_of(stored), facts_of(own), differences);
  }
  compare_shared("the optimizer's ", stored.optimizer_constants(), own.optimizer_constants());
  // Any other difference would show here again, many times over.
  if (differences.empty()) {
    AddDifferences(FactsOfOptimizer(stored), FactsOfOptimizer(own), differences);
  }
  if (differences.empty()) return absl::OkStatus();
  return InvalidArgument("it is the checkpoint of another run: ",
                         JoinSome(differences, kShown, "; "));
}

std::vector<int> StatesToRestore(const proto::Plan& plan, const Manifest& stored) {
  std::map<std::string, Shape> shapes;
  for (const Manifest::Tensor& tensor : stored.tensors()) shapes[tensor.name()] = ShapeOf(tensor);
  std::vector<int> states;
  for (int index = 0; index < plan.state_size(); ++index) {
    const State& state = plan.state(index);
    const auto shape = shapes.find(state.name());
    if (IsCheckpointed(state) && !state.locations().empty() && shape != shapes.end() &&
        shape->second == ShapeOf(state)) {
      states.push_back(index);
    }
  }
  return states;
}

}  // namespace pipeshard
