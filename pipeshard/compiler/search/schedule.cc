#include "pipeshard/compiler/search/schedule.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "pipeshard/base/check.h"

namespace pipeshard {
namespace {

// Keeps a pass's end after its start, however little it does.
constexpr double kLeastPassSeconds = 1e-6;

class Simulation {
 public:
  Simulation(const PassOrders& orders, const std::vector<StageTimes>& times)
      : orders_(orders), times_(times), stages_(orders.size()) {
    for (Stage& stage : stages_) stage.ends.fill(std::vector(orders[0].size() / 2, kNotYet));
  }

  std::vector<PassEvent> Run() && {
    std::vector<int> open = {0};
    while (!open.empty()) {
      const int stage = open.back();
      open.pop_back();
      if (!Advance(stage)) continue;
      if (stage > 0) open.push_back(stage - 1);
      if (stage + 1 < std::ssize(stages_)) open.push_back(stage + 1);
      open.push_back(stage);
    }
    PIPESHARD_CHECK(events_.size() == 2 * orders_.size() * orders_[0].size());
    std::ranges::stable_sort(
        events_, {}, [](const PassEvent& event) { return std::tuple(event.time, event.is_start); });
    return std::move(events_);
  }

 private:
  static constexpr double kNotYet = -1;

  struct Stage {
    size_t next = 0;
    double free_at = 0;
    std::array<std::vector<double>, 2> ends;  // By direction and microbatch.
  };

  double& EndOf(int stage, const Pass& pass) {
    return stages_[stage].ends[static_cast<int>(pass.direction)][pass.microbatch];
  }

  // Runs the stage's next pass, if its input has been made.
  bool Advance(int index) {
    Stage& stage = stages_[index];
    if (stage.next == orders_[index].size()) return false;
    const Pass pass = orders_[index][stage.next];
    const bool forward = pass.direction == Direction::kForward;
    const int neighbour = forward ? index - 1 : index + 1;
    double start = stage.free_at;
    if (neighbour >= 0 && neighbour < std::ssize(stages_)) {
      if (EndOf(neighbour, pass) == kNotYet) return false;
      start = std::max(start, EndOf(neighbour, pass) + times_[std::max(index, neighbour)].transfer);
    }
    const double seconds = forward ? times_[index].forward : times_[index].backward;
    stage.free_at = EndOf(index, pass) =
        start + std::max({seconds, kLeastPassSeconds, start * 1e-12});
    ++stage.next;
    events_.push_back({start, true, index, pass});
    events_.push_back({stage.free_at, false, index, pass});
    return true;
  }

  const PassOrders& orders_;
  const std::vector<StageTimes>& times_;
  std::vector<Stage> stages_;
  std::vector<PassEvent> events_;
};

}  // namespace

PassOrders OrderPasses(Schedule schedule, int stages, int microbatches) {
  PassOrders orders(stages);
  for (int stage = 0; stage < stages; ++stage) {
    // How many microbatches the stage holds at most.
    const int depth =
        schedule == Schedule::kGPipe ? microbatches : std::min(stages - stage, microbatches);
    for (int next = 0; next < microbatches + depth; ++next) {
      if (next >= depth) orders[stage].push_back({Direction::kBackward, next - depth});
      if (next < microbatches) orders[stage].push_back({Direction::kForward, next});
    }
  }
  return orders;
}

const char* NameOf(Schedule schedule) { return schedule == Schedule::kGPipe ? "gpipe" : "1f1b"; }

std::vector<PassEvent> Simulate(const PassOrders& orders, const std::vector<StageTimes>& times) {
  return Simulation(orders, times).Run();
}

}  // namespace pipeshard
