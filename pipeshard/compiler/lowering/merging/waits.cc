#include "pipeshard/compiler/lowering/merging/waits.h"

#include <algorithm>
#include <list>

namespace pipeshard {
namespace {

// Each keeps a whole gradient in memory.
constexpr int kMostScattersInFlight = 2;

class Postponer {
 public:
  explicit Postponer(const Storages& storages) : storages_(storages) {}

  void Add(DraftKernel kernel) {
    const bool continues = is_open_ && kernel.kernel.has_elementwise() &&
                           storages_.Overlap(kernel.inputs, flights_.back().writes);
    for (auto flight = flights_.begin(); flight != flights_.end();) {
      const bool stays = (continues && &*flight == &flights_.back()) || !Disturbs(kernel, *flight);
      flight = stays ? std::next(flight) : Land(flight);
    }
    is_open_ = continues || kernel.kernel.collective().runs_beside();
    if (continues) return Hold(std::move(kernel), flights_.back());
    if (is_open_) TakeOff(kernel);
    kernels_.push_back(std::move(kernel));
  }

  void LandAll() {
    while (!flights_.empty()) Land(flights_.begin());
    is_open_ = false;
  }

  std::vector<DraftKernel> Finish() && { return std::move(kernels_); }

 private:
  // A collective, with the programs that are held back for it.
  struct Flight {
    bool scatters = false;
    std::vector<Strided> writes;
    std::vector<Strided> reads = {};
    std::vector<DraftKernel> held = {};
  };
  using Flights = std::list<Flight>;

  bool Disturbs(const DraftKernel& kernel, const Flight& flight) const {
    return storages_.Overlap(kernel.inputs, flight.writes) ||
           storages_.Overlap(kernel.outputs, flight.writes) ||
           storages_.Overlap(kernel.outputs, flight.reads);
  }

  void TakeOff(const DraftKernel& collective) {
    const bool scatters =
        collective.kernel.collective().kind() == proto::Collective::REDUCE_SCATTER;
    if (scatters && std::ranges::count_if(flights_, &Flight::scatters) == kMostScattersInFlight)
      Land(std::ranges::find_if(flights_, &Flight::scatters));
    flights_.push_back({scatters, collective.outputs});
  }

  static void Hold(DraftKernel kernel, Flight& flight) {
    flight.reads.insert(flight.reads.end(), kernel.inputs.begin(), kernel.inputs.end());
    flight.writes.insert(flight.writes.end(), kernel.outputs.begin(), kernel.outputs.end());
    flight.held.push_back(std::move(kernel));
  }

  Flights::iterator Land(Flights::iterator flight) {
    std::ranges::move(flight->held, std::back_inserter(kernels_));
    return flights_.erase(flight);
  }

  const Storages& storages_;
  std::vector<DraftKernel> kernels_;
  Flights flights_;
  bool is_open_ = false;  // Whether the latest kernel belongs to the last flight.
};

}  // namespace

void PostponeWaits(DraftTask& task, std::vector<int> cuts, const Storages& storages) {
  cuts.push_back(static_cast<int>(task.kernels.size()));
  Postponer postponer(storages);
  int next = 0;
  for (const int cut : cuts) {
    while (next < cut) postponer.Add(std::move(task.kernels[next++]));
    postponer.LandAll();
  }
  task.kernels = std::move(postponer).Finish();
}

}  // namespace pipeshard
