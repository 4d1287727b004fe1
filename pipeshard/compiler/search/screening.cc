#include "pipeshard/compiler/search/screening.h"

#include <algorithm>
#include <cmath>

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/search/device_groups.h"

namespace pipeshard {
namespace {

bool HasDataAxis(const Grid& grid) {
  return !grid.kinds.empty() && grid.kinds[0] == AxisKind::kData;
}
int ReplicasOf(const Grid& grid) { return HasDataAxis(grid) ? grid.shape[0] : 1; }

// Of a replica, the devices that may split its rows.
int RowDevicesOf(const Grid& grid) {
  int devices = 1;
  for (size_t axis = HasDataAxis(grid) ? 1 : 0; axis < grid.shape.size(); ++axis) {
    const AxisKind kind = grid.kinds[axis];
    devices *= kind == AxisKind::kAny || AlwaysSplitsBatch(kind) ? grid.shape[axis] : 1;
  }
  return devices;
}

// After 1, 2, 4 and so on, multiples of the devices that may split them.
int64_t MoreRows(int64_t rows, int devices) {
  return rows < devices ? std::min<int64_t>(2 * rows, devices) : 2 * rows;
}

double RowsOfADevice(const ShardedChain& sharding, int64_t rows) {
  return static_cast<double>(CeilDiv(rows, sharding.row_devices));
}

// Whether that many runs of the places, each as long as it can be, reach the end.
bool CanCut(const std::vector<double>& before, int stages, double longest) {
  auto place = before.begin();
  for (int stage = 0; stage < stages; ++stage)
    place = std::upper_bound(place, before.end(), *place + longest) - 1;
  return place + 1 == before.end();
}

// The several stages of a mesh partly even each other out.
double MeshImbalance(double of_stages, double rounds) {
  return 1 + (of_stages - 1) / std::sqrt(rounds);
}

// The microbatches that the first mesh and the last one hold, each for all of its stages.
std::pair<double, double> HoldingsOf(const PipelineShape& shape) {
  const double meshes = shape.meshes;
  const double rounds = shape.stages / meshes;
  std::pair<double, double> held = {meshes, 1};
  if (shape.schedule == Schedule::kZeroBubbleH1) held = {meshes, 1 + 0.7 * (meshes - 1)};
  if (shape.schedule == Schedule::kZeroBubbleV) held = {meshes, meshes};
  if (shape.schedule == Schedule::kInterleaved)
    held = {meshes + (meshes - 1) / rounds, meshes - (meshes - 1) / rounds};
  const double all = shape.microbatches;
  if (shape.schedule == Schedule::kGPipe || shape.joins) return {all, all};
  return {std::min(held.first, all), std::min(held.second, all)};
}

}  // namespace

// An assignment with its microbatches and its sharding of state.
class Screener::Model {
 public:
  // Adds a run of meshes that each take as much of the chain as keeps their pace. `setting` is that
  // of such a mesh, and `replica` the sharding of one of its replicas.
  void Add(const MeshRun& run, const MeshSetting& setting, const ShardedChain& replica,
           const Screener& screener, int microbatches) {
    const int64_t devices = int64_t{ReplicasOf(run.grid)} * replica.row_devices;
    const double solved = RowsOfADevice(replica, replica.setting.microbatch_rows);
    const double largest = static_cast<double>(CeilDiv(setting.microbatch_rows, devices)) / solved;
    const double mean = MeanRows(screener.request_.batch, microbatches, devices) / solved;
    const ShardedChain::Totals& totals = replica.places.back();
    Price price = {mean * totals.before.forward, mean * totals.before.backward,
                   mean * totals.before.weight_gradient};
    price.saved_bytes = largest * totals.before.saved_bytes;
    const Pricer pricer = screener.search_.PricerFor(setting);
    for (const auto& [own, count] : replica.weights) {
      WeightUse weight = own;
      weight.forward_seconds *= mean;
      if (HasDataAxis(run.grid)) {
        weight.split_axes <<= 1;
        weight.partial_axes = weight.partial_axes << 1 | 1;
      }
      price.Add(pricer.WeightPrice(weight), count);
    }
    const ShardedChain::Totals& cut = NarrowCut(replica);
    const int per_host = screener.per_host_;
    const CutLink link = {&screener.mesh_.cluster(),
                          static_cast<int>(CeilDiv(run.first.size(), per_host))};
    const double volume = mean * cut.crossing_volume * ReplicasOf(run.grid);
    kinds_.push_back({price, largest * totals.layer_input_bytes,
                      static_cast<double>(setting.device.memory_bytes),
                      CommunicatorBytes(*link.cluster, setting.device,
                                        replica.communicators + (HasDataAxis(run.grid) ? 1 : 0) +
                                            CommunicatorsBetween(run.count))});
    rate_ += run.count / std::max(price.seconds(), 1e-12);
    near_seconds_ =
        std::max(near_seconds_, CutLink{link.cluster}.Seconds(mean * cut.crossing_bytes, 0));
    far_seconds_ = std::max(far_seconds_, link.Seconds(mean * cut.crossing_bytes, volume));
    // Sharded state spreads a tied weight's gradient over all devices of a mesh.
    const double tied =
        screener.tied_bytes_ *
        (setting.state == StateSharding::kNone ? ReplicasOf(run.grid) * replica.row_devices : 1);
    near_tied_seconds_ =
        CutLink{link.cluster}.Seconds(tied / static_cast<double>(run.first.size()), 0);
    far_tied_seconds_ = link.Seconds(0, tied);
    devices_ += run.count * run.first.size();
    hosts_ = CeilDiv(devices_, per_host);
  }

  void Estimate(const PipelineShape& shape, const std::optional<Recompute>& recompute,
                double imbalance, double memory_scale, Sketch& sketch) const {
    Price mesh;  // The slowest.
    for (const Kind& kind : kinds_) {
      const double share = 1 / (rate_ * std::max(kind.price.seconds(), 1e-12));
      Price own;
      own.Add(kind.price, share);
      own.state_bytes += kind.communicator_bytes;
      own.backward += own.forward * Fit(shape, recompute, own, share * kind.checkpoint_bytes,
                                        kind.byte_limit / memory_scale, sketch);
      if (own.seconds() + own.once >= mesh.seconds() + mesh.once) mesh = own;
    }
    sketch.seconds =
        PassSeconds(shape, mesh, imbalance) * Friction(std::ssize(kinds_) - 1, shape.meshes) +
        ExposedSeconds(mesh, 0);
    if (shape.MeshOf(0) != shape.MeshOf(shape.stages - 1))
      sketch.seconds += hosts_ > 1 ? far_tied_seconds_ : near_tied_seconds_;
  }

 private:
  struct Kind {
    Price price;  // Of the whole chain.
    double checkpoint_bytes = 0;
    double byte_limit = 0;
    double communicator_bytes = 0;
  };

  // The narrowest of a few places in the middle.
  static const ShardedChain::Totals& NarrowCut(const ShardedChain& sharding) {
    constexpr size_t kLooks = 8;
    const size_t inner = sharding.places.size() - 2;
    if (inner == 0) return sharding.places[0];
    const size_t count = std::min(kLooks, inner);
    const auto middle =
        absl::MakeConstSpan(sharding.places).subspan(1 + (inner - count) / 2, count);
    return *std::ranges::min_element(middle, {}, &ShardedChain::Totals::crossing_bytes);
  }

  // Returns the share of the layers that the average mesh recomputes.
  static double Fit(const PipelineShape& shape, const std::optional<Recompute>& recompute,
                    const Price& mesh, double checkpoints, double limit, Sketch& sketch) {
    constexpr int kSamples = 4;
    if (limit == 0) return recompute == Recompute::kAll ? 1 : 0;
    const auto [most, least] = HoldingsOf(shape);
    const double leanest =
        recompute == Recompute::kNone ? mesh.saved_bytes : std::min(checkpoints, mesh.saved_bytes);
    sketch.fullness =
        std::max(sketch.fullness, (mesh.state_bytes + (most + least) / 2 * leanest) / limit);
    if (recompute) return recompute == Recompute::kAll ? 1 : 0;
    double share = 0;
    for (int sample = 0; sample < kSamples; ++sample) {
      const double held = least + (most - least) * (sample + 0.5) / kSamples;
      const double excess = mesh.state_bytes + held * mesh.saved_bytes - limit;
      share += std::clamp(excess / std::max(held * (mesh.saved_bytes - leanest), 1.0), 0.0, 1.0);
    }
    sketch.saves_memory |= share > 0;
    return share / kSamples;
  }

  double PassSeconds(const PipelineShape& shape, const Price& mesh, double imbalance) const {
    const double work = mesh.seconds();
    if (shape.meshes == 1) return shape.microbatches * work;
    const double rounds = static_cast<double>(shape.stages) / shape.meshes;
    const double transfer = hosts_ > 1 ? far_seconds_ : near_seconds_;
    const double slowest = work * MeshImbalance(imbalance, rounds);
    // A host in the middle sends both ways over one link, and under GPipe the two ways take turns.
    const double ways =
        (hosts_ > 2 && shape.meshes > 2) || shape.schedule == Schedule::kGPipe ? 2 : 1;
    const double pace = std::max(slowest, ways * rounds * transfer);
    const double urgent = work - (SplitsBackward(shape.schedule) ? mesh.weight_gradient : 0);
    const double idle = SplitsBackward(shape.schedule)
                            ? std::max(urgent - mesh.weight_gradient, mesh.forward)
                            : work;
    const double hops = static_cast<double>(std::min<int64_t>(hosts_, shape.meshes) - 1);
    const double way = hops * far_seconds_ + (shape.meshes - 1 - hops) * near_seconds_;
    const double filled = shape.microbatches * pace + (shape.meshes - 1) * idle / rounds + way;
    // The first microbatch goes there and back before the first mesh can finish any.
    const double chained = shape.meshes * urgent + 2 * rounds * way +
                           (shape.microbatches - 1) * (work - mesh.forward) / rounds;
    return std::max(filled, chained);
  }

  std::vector<Kind> kinds_;
  double rate_ = 0;               // Microbatches a second.
  double near_seconds_ = 0;       // Of a transfer inside a host,
  double far_seconds_ = 0;        // and between two.
  double near_tied_seconds_ = 0;  // The same for the gradients of weights that both ends have.
  double far_tied_seconds_ = 0;
  int64_t devices_ = 0;
  int64_t hosts_ = 1;
};

Candidate Sketch::On(const MeshAssignment& assignment) const {
  Candidate candidate = {MeshesOf(assignment), scheduling.schedule, scheduling.stages,
                         microbatches};
  for (Candidate::Mesh& mesh : candidate.meshes) {
    mesh.state = state;
    mesh.memory_price = memory_price;
  }
  return candidate;
}

Screener::Screener(const VirtualMesh& mesh, const Request& request,
                   const MeshAssignments& assignments, ShardingSearch& search)
    : mesh_(mesh),
      request_(request),
      assignments_(assignments),
      search_(search),
      per_host_(std::ranges::max(mesh.devices_per_host())) {
  for (const TiedWeight& weight : search.tied_weights()) {
    const bool joins_ends =
        4 * (weight.uses.back().link - weight.uses.front().link) > 3 * search.link_count();
    if (joins_ends) tied_bytes_ += weight.gradient_bytes;
  }
}

const ShardedChain* Screener::Ladder::For(int64_t rows) const {
  const auto rows_of = [](const ShardedChain* step) { return step->setting.microbatch_rows; };
  const auto next = std::ranges::lower_bound(steps, rows, {}, rows_of);
  return next == steps.end() ? steps.back() : *next;
}

const Screener::Ladder& Screener::LadderOf(const MeshRun& run, double memory_price) {
  constexpr double kWorthwhileGain = 0.98;
  const int skipped = HasDataAxis(run.grid) ? 1 : 0;
  Replica replica = {{{run.grid.shape.begin() + skipped, run.grid.shape.end()},
                      {run.grid.kinds.begin() + skipped, run.grid.kinds.end()}},
                     WeakestDevice(mesh_, run.first)};
  if (replica.grid.devices() == 1) memory_price = 0;
  const auto [entry, is_new] = ladders_.try_emplace({replica, memory_price});
  Ladder& ladder = entry->second;
  if (!is_new) return ladder;
  MeshSetting setting = {.grid = replica.grid,
                         .memory_price = memory_price,
                         .device = replica.device,
                         .links = EvenLinksOf(mesh_.cluster(), per_host_, replica.grid.shape)};
  const int devices = RowDevicesOf(run.grid);
  for (int64_t& rows = setting.microbatch_rows;;
       rows = std::min(MoreRows(rows, devices), request_.batch)) {
    const ShardedChain* step = search_.Solve(setting);
    if (step == nullptr) break;
    ladder.steps.push_back(step);
    const double seconds = step->places.back().before.seconds() / static_cast<double>(rows);
    const bool gains = seconds < kWorthwhileGain * ladder.row_seconds;
    ladder.row_seconds = std::min(ladder.row_seconds, seconds);
    if (rows == request_.batch || (!gains && rows >= devices)) break;
  }
  return ladder;
}

// How much longer than the mean the slowest of that many stages is, on one device.
double Screener::ImbalanceOf(int stages) {
  constexpr int kHalvings = 12;
  const auto [entry, is_new] = imbalances_.try_emplace(stages, 1);
  if (!is_new || stages == 1) return entry->second;
  const Ladder& ladder = LadderOf({{0, 1}}, 0);
  if (ladder.steps.empty()) return 1;
  std::vector<double> before;
  for (const ShardedChain::Totals& place : ladder.steps.back()->places)
    before.push_back(place.before.seconds());
  double too_little = 1;
  double enough = stages;
  for (int halving = 0; halving < kHalvings; ++halving) {
    const double middle = std::sqrt(too_little * enough);
    (CanCut(before, stages, middle * before.back() / stages) ? enough : too_little) = middle;
  }
  return entry->second = too_little;
}

double Screener::ProductBound(const MeshAssignment& division) const {
  double rate = 0;
  for (const MeshRun& run : division) {
    rate += static_cast<double>(run.count * run.first.size()) /
            search_.ProductSeconds(WeakestDevice(mesh_, run.first));
  }
  return 1 / rate;
}

double Screener::PassBound(const MeshAssignment& assignment) {
  double rate = 0;
  int64_t microbatches = request_.batch;  // More would leave some replicas without a row.
  double forward_share = 1;
  for (const MeshRun& run : assignment) {
    const Ladder& ladder = LadderOf(run, 0);
    if (ladder.steps.empty()) return INFINITY;
    const int64_t rows = CeilDiv(request_.batch, ReplicasOf(run.grid));
    rate += run.count / (ladder.row_seconds * static_cast<double>(rows));
    microbatches = std::min(microbatches, rows);
    const Price& price = ladder.steps[0]->places.back().before;
    forward_share = std::min(forward_share, price.forward / std::max(price.seconds(), 1e-12));
  }
  const int meshes = CountMeshes(assignment);
  double least = INFINITY;
  for (const auto& [schedule, stages] : assignments_.SchedulingsOf(meshes)) {
    const double rounds = static_cast<double>(stages) / meshes;
    const double bubble = (meshes - 1) * (SplitsBackward(schedule) ? forward_share : 1) / rounds;
    least = std::min(least, meshes == 1 ? 1
                                        : MeshImbalance(ImbalanceOf(stages), rounds) +
                                              bubble / static_cast<double>(microbatches));
  }
  return least / rate;
}

std::vector<int> Screener::MicrobatchCounts(const MeshAssignment& assignment) const {
  if (request_.given.microbatches) return {*request_.given.microbatches};
  const auto replicas_of = [](const MeshRun& run) { return ReplicasOf(run.grid); };
  const Grid& grid = std::ranges::max_element(assignment, {}, replicas_of)->grid;
  const int64_t most = std::min<int64_t>(request_.most_microbatches(), kMostChosenMicrobatches);
  std::vector<int> counts;
  for (int64_t rows = 1; counts.empty() || counts.back() > 1;
       rows = MoreRows(rows, RowDevicesOf(grid))) {
    const auto count =
        static_cast<int>(std::min(CeilDiv(request_.batch, rows * ReplicasOf(grid)), most));
    if (counts.empty() || count < counts.back()) counts.push_back(count);
  }
  return counts;
}

// `best` has an entry for each scheduling and state.
void Screener::AddSketches(const MeshAssignment& assignment, double memory_price,
                           double memory_scale, std::vector<Sketch>& best) {
  std::vector<MeshSetting> settings;
  std::vector<const Ladder*> ladders;
  for (const MeshRun& run : assignment) {
    settings.push_back({.grid = run.grid,
                        .device = WeakestDevice(mesh_, run.first),
                        .links = EvenLinksOf(mesh_.cluster(), per_host_, run.grid.shape)});
    ladders.push_back(&LadderOf(run, memory_price));
  }
  const int meshes = CountMeshes(assignment);
  for (const int microbatches : MicrobatchCounts(assignment)) {
    const int64_t rows = CeilDiv(request_.batch, microbatches);
    for (const StateSharding state : request_.states) {
      Model model;
      bool is_new = !assignments_.are_free();
      for (size_t i = 0; i < assignment.size(); ++i) {
        const Grid& grid = assignment[i].grid;
        const ShardedChain& replica = *ladders[i]->For(CeilDiv(rows, ReplicasOf(grid)));
        // An axis that may split anything, and splits rows, repeats the assignment with a data
        // axis.
        is_new |= !replica.splits_only_rows || replica.setting.grid.devices() == 1;
        settings[i].microbatch_rows = rows;
        settings[i].state = state;
        model.Add(assignment[i], settings[i], replica, *this, microbatches);
      }
      for (Sketch& known : best) {
        const auto [schedule, stages] = known.scheduling;
        if (!is_new || known.state != state || int64_t{stages} * microbatches > kMaxPasses)
          continue;
        Sketch sketch = {known.scheduling, microbatches, state, memory_price};
        model.Estimate({schedule, meshes, stages, microbatches, request_.joins()},
                       request_.given.recompute, ImbalanceOf(stages), memory_scale, sketch);
        sketch.seconds += mesh_.cluster().step_overhead_seconds;
        if (sketch.rank() < known.rank()) known = sketch;
      }
    }
  }
}

std::vector<Sketch> Screener::SketchesOf(const MeshAssignment& assignment, double memory_scale) {
  std::vector<Sketch> best;
  for (const Scheduling& scheduling : assignments_.SchedulingsOf(CountMeshes(assignment))) {
    for (const StateSharding state : request_.states)
      best.push_back({.scheduling = scheduling, .state = state, .fullness = INFINITY});
  }
  for (const double memory_price : kMemoryPrices) {
    AddSketches(assignment, memory_price, memory_scale, best);
    const Sketch& first = *std::ranges::min_element(best, {}, &Sketch::rank);
    if (first.fullness <= 1 && (!first.saves_memory || memory_price > kMemoryPrices[1])) break;
  }
  std::erase_if(best, [](const Sketch& sketch) { return std::isinf(sketch.fullness); });
  // Where nothing holds copies of weights, all states are alike.
  const auto is_same = [](const Sketch& a, const Sketch& b) {
    return a.scheduling.schedule == b.scheduling.schedule &&
           a.scheduling.stages == b.scheduling.stages && a.seconds == b.seconds &&
           a.fullness == b.fullness;
  };
  best.erase(std::unique(best.begin(), best.end(), is_same), best.end());
  return best;
}

}  // namespace pipeshard
