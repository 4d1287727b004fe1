#include "pipeshard/compiler/search/schedule.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <tuple>
#include <utility>

#include "pipeshard/base/check.h"
#include "pipeshard/mesh/layout.h"

namespace pipeshard {
namespace {

using enum Direction;

// `ahead` forward passes, then one of each in turn. A weight gradient follows `delay` backward
// passes after its own.
std::vector<Pass> Alternate(const std::vector<Pass>& forward, const std::vector<Pass>& backward,
                            int ahead, std::optional<int> delay = std::nullopt) {
  const int count = static_cast<int>(forward.size());
  ahead = std::min(ahead, count);
  std::vector<Pass> order;
  order.reserve(forward.size() * (delay ? 3 : 2));
  for (int next = 0; next < count + ahead + delay.value_or(0); ++next) {
    const int back = next - ahead;
    if (next < count) order.push_back(forward[next]);
    if (back >= 0 && back < count) order.push_back(backward[back]);
    if (delay && back >= *delay) {
      const Pass& pass = backward[back - *delay];
      order.push_back({kWeightGradient, pass.stage, pass.microbatch});
    }
  }
  return order;
}

// A mesh takes a group of microbatches through each of its stages in turn. Groups are no smaller
// than the number of meshes, or the first mesh would wait for its group to come round.
std::vector<Pass> AlternatingOrder(const PipelineShape& shape, MeshId id) {
  const int mesh = id.value();
  const int rounds = shape.stages / shape.meshes;
  const std::vector<Interval> groups = SplitEvenly(
      shape.microbatches, rounds == 1 ? 1 : std::max(1, shape.microbatches / shape.meshes));
  std::vector<Pass> forward;
  std::vector<Pass> backward;
  for (const Interval& group : groups) {
    for (int round = 0; round < rounds; ++round) {
      for (int microbatch = static_cast<int>(group.begin); microbatch < group.end; ++microbatch) {
        forward.push_back({kForward, round * shape.meshes + mesh, microbatch});
        backward.push_back({kBackward, (rounds - 1 - round) * shape.meshes + mesh, microbatch});
      }
    }
  }
  const int later = shape.meshes - 1 - mesh;
  if (shape.schedule == Schedule::kGPipe) return Alternate(forward, backward, shape.microbatches);
  if (shape.schedule == Schedule::kZeroBubbleH1) return Alternate(forward, backward, later, mesh);
  if (rounds == 1) return Alternate(forward, backward, later);
  // As in Megatron, the second pass for each later mesh hides the transfers.
  return Alternate(forward, backward,
                   (rounds - 1) * static_cast<int>(groups[0].size()) + 2 * later);
}

// Plays passes of equal length, and lets each mesh choose its next. Nothing deadlocks, because each
// stage has room for a microbatch, and so the oldest can always go on.
class ZigzagOrders {
 public:
  explicit ZigzagOrders(const PipelineShape& shape)
      : shape_(shape), stages_of_(shape.meshes), room_(shape.stages) {
    done_.fill(std::vector<int>(shape.stages));
    for (int stage = 0; stage < shape.stages; ++stage) {
      stages_of_[shape.MeshOf(stage)].push_back(stage);
    }
    for (const std::vector<int>& stages : stages_of_) ShareRoom(stages);
  }

  PassOrders Make() && {
    PassOrders orders(shape_.meshes);
    std::vector<Pass> running;
    // Meshes outside these have nothing to do until a neighbour has run.
    for (int first = 0, last = 0; first <= last; running.clear()) {
      for (int mesh = first; mesh <= last; ++mesh) {
        if (const std::optional<Pass> pass = Choose(MeshId(mesh))) running.push_back(*pass);
      }
      first = shape_.meshes;
      last = -1;
      for (const Pass& pass : running) {
        const MeshId mesh = shape_.MeshOf(pass.stage);
        orders[mesh].push_back(pass);
        ++done_[static_cast<int>(pass.direction)][pass.stage];
        first = std::min(first, std::max(mesh.value() - 1, 0));
        last = std::max(last, std::min(mesh.value() + 1, shape_.meshes - 1));
      }
    }
    return orders;
  }

 private:
  // A mesh holds as much as 1F1B's first does. Its stages share that by how long they hold.
  void ShareRoom(const std::vector<int>& stages) {
    const auto holds_for = [&](int stage) { return shape_.stages - stage - 0.5; };
    const auto spare = static_cast<double>(shape_.stages - std::ssize(stages));
    double total = 0;
    for (int stage : stages) total += holds_for(stage);
    double so_far = 0;
    int given = 0;
    for (int stage : stages) {
      so_far += holds_for(stage);
      const int due = static_cast<int>(std::lround(spare * so_far / total));
      room_[stage] = 1 + due - std::exchange(given, due);
    }
  }

  int Done(Direction direction, int stage) const {
    return done_[static_cast<int>(direction)][stage];
  }

  // The pass that a steady pipeline would have run first. A weight gradient only fills a gap,
  // unless a forward pass needs its memory.
  std::optional<Pass> Choose(MeshId mesh) const {
    std::optional<Pass> best;
    std::tuple<bool, int64_t> best_rank;
    const auto offer = [&](Direction direction, int stage, bool can_wait) {
      const int microbatch = Done(direction, stage);
      const int hops = direction == kForward ? stage : 2 * shape_.stages - 1 - stage;
      const std::tuple rank(can_wait, microbatch * std::ssize(stages_of_[mesh]) + hops);
      if (best && best_rank <= rank) return;
      best = {direction, stage, microbatch};
      best_rank = rank;
    };
    for (int stage : stages_of_[mesh]) {
      const int forward = Done(kForward, stage);
      const int backward = Done(kBackward, stage);
      const int ended = Done(kWeightGradient, stage);
      const int inputs = stage == 0 ? shape_.microbatches : Done(kForward, stage - 1);
      const int gradients = stage + 1 == shape_.stages ? forward : Done(kBackward, stage + 1);
      const bool has_room = forward - ended < room_[stage];
      if (forward < inputs && has_room) offer(kForward, stage, false);
      if (backward < gradients) offer(kBackward, stage, false);
      if (ended < backward) {
        offer(kWeightGradient, stage, has_room || forward == shape_.microbatches);
      }
    }
    return best;
  }

  const PipelineShape& shape_;
  ByMesh<std::vector<int>> stages_of_;
  std::vector<int> room_;                 // By stage, in microbatches.
  std::array<std::vector<int>, 3> done_;  // By direction and stage.
};

// Times the passes, and visits each after all that it waits for.
class Player {
 public:
  Player(const PipelineShape& shape, const PassOrders& orders, const std::vector<StageTimes>& times)
      : shape_(shape), orders_(orders), times_(times), meshes_(shape.meshes) {
    for (int stage = 0; stage < shape.stages; ++stage) mesh_of_.push_back(shape.MeshOf(stage));
    arrivals_.assign(size_t{2} * shape.stages * shape.microbatches, kNotYet);
  }

  // Calls `visit(pass, start, end)`.
  template <typename Visit>
  void Play(const Visit& visit) {
    std::vector<MeshId> open = {MeshId(0)};
    while (!open.empty()) {
      const MeshId index = open.back();
      open.pop_back();
      Mesh& mesh = meshes_[index];
      for (; mesh.next < orders_[index].size(); ++mesh.next) {
        const Pass& pass = orders_[index][mesh.next];
        const double arrival = ArrivalFor(pass);
        mesh.is_waiting = arrival == kNotYet;
        if (mesh.is_waiting) break;
        const double start = std::max(mesh.free_at, arrival);
        mesh.free_at = start + SecondsOf(pass);
        visit(pass, start, mesh.free_at);
        Publish(pass, mesh.free_at, open);
      }
    }
    for (const MeshId index : shape_.mesh_ids()) {
      PIPESHARD_CHECK(meshes_[index].next == orders_[index].size());
    }
  }

 private:
  static constexpr double kNotYet = -1;

  struct Mesh {
    size_t next = 0;
    double free_at = 0;
    bool is_waiting = true;
  };

  bool IsStage(int stage) const { return stage >= 0 && stage < shape_.stages; }

  // When the next stage has what that stage has made.
  double& ArrivalOf(const Pass& pass, int stage) {
    const size_t row = 2 * stage + (pass.direction == kForward ? 0 : 1);
    return arrivals_[row * shape_.microbatches + pass.microbatch];
  }

  double ArrivalFor(const Pass& pass) {
    const int source = pass.stage + (pass.direction == kForward ? -1 : 1);
    if (pass.direction == kWeightGradient || !IsStage(source)) return 0;
    return ArrivalOf(pass, source);
  }

  double SecondsOf(const Pass& pass) const {
    const StageTimes& times = times_[pass.stage];
    if (pass.direction == kForward) return times.forward;
    if (pass.direction == kWeightGradient) return times.weight_gradient;
    return std::max(0.0, times.backward - (splits_backward_ ? times.weight_gradient : 0));
  }

  void Publish(const Pass& pass, double end, std::vector<MeshId>& open) {
    if (pass.direction == kWeightGradient) return;
    const int target = pass.stage + (pass.direction == kForward ? 1 : -1);
    if (!IsStage(target)) return;
    double& arrival = ArrivalOf(pass, pass.stage) = end;
    if (mesh_of_[target] != mesh_of_[pass.stage]) {
      // A transfer waits for that of the microbatch before.
      const Pass before = {pass.direction, pass.stage, std::max(pass.microbatch - 1, 0)};
      arrival = std::max(end, ArrivalOf(before, pass.stage)) +
                times_[std::max(target, pass.stage)].transfer;
    }
    if (std::exchange(meshes_[mesh_of_[target]].is_waiting, false))
      open.push_back(mesh_of_[target]);
  }

  const PipelineShape& shape_;
  const PassOrders& orders_;
  const std::vector<StageTimes>& times_;
  const bool splits_backward_ = SplitsBackward(shape_.schedule);
  ByMesh<Mesh> meshes_;
  std::vector<MeshId> mesh_of_;
  std::vector<double> arrivals_;  // By stage, direction and microbatch.
};

}  // namespace

MeshId PipelineShape::MeshOf(int stage) const {
  const bool goes_back = schedule == Schedule::kZeroBubbleV && stage / meshes % 2 == 1;
  return MeshId(goes_back ? meshes - 1 - stage % meshes : stage % meshes);
}

bool SharesMeshes(Schedule schedule) {
  return schedule == Schedule::kInterleaved || schedule == Schedule::kZeroBubbleV;
}

bool SplitsBackward(Schedule schedule) {
  return schedule == Schedule::kZeroBubbleH1 || schedule == Schedule::kZeroBubbleV;
}

const char* NameOf(Schedule schedule) {
  constexpr std::array kNames = {"gpipe", "1f1b", "interleaved", "zb-h1", "zb-v"};
  return kNames.at(static_cast<size_t>(schedule));
}

PassOrders OrderPasses(const PipelineShape& shape) {
  PIPESHARD_CHECK(shape.stages == shape.meshes ||
                  (SharesMeshes(shape.schedule) && shape.stages % shape.meshes == 0));
  const bool zigzags = shape.schedule == Schedule::kZeroBubbleV;
  PassOrders orders = zigzags ? ZigzagOrders(shape).Make() : PassOrders(shape.meshes);
  for (const MeshId mesh : shape.mesh_ids()) {
    if (!zigzags) orders[mesh] = AlternatingOrder(shape, mesh);
    if (!shape.joins) continue;
    std::ranges::stable_sort(orders[mesh], {},
                             [](const Pass& pass) { return pass.direction != kForward; });
  }
  return orders;
}

std::vector<Holding> HoldingsOf(const PipelineShape& shape, const PassOrders& orders) {
  const bool splits = SplitsBackward(shape.schedule);
  std::vector<Holding> most(shape.stages, {0, 0, 0});
  std::vector<std::array<double, 3>> passes(shape.stages);  // So far, by direction.
  for (const std::vector<Pass>& order : orders) {
    for (const Pass& pass : order) {
      ++passes[pass.stage][static_cast<int>(pass.direction)];
      const auto [forward, backward, weights] = passes[pass.stage];
      const double last = splits ? weights : backward;
      Holding& held = most[pass.stage];
      held = {std::max(held.forward_to_backward, forward - backward),
              std::max(held.forward_to_last, forward - last),
              std::max(held.backward_to_last, backward - last)};
    }
  }
  return most;
}

std::vector<PassEvent> PlayPasses(const PipelineShape& shape, const PassOrders& orders,
                                  const std::vector<StageTimes>& times) {
  std::vector<PassEvent> events;
  events.reserve(2 * orders.size() * orders.front().size());
  Player(shape, orders, times).Play([&](const Pass& pass, double start, double end) {
    events.push_back({start, true, pass});
    events.push_back({end, false, pass});
  });
  std::ranges::stable_sort(events, {}, &PassEvent::time);
  return events;
}

double PipelineSeconds(const PipelineShape& shape, const PassOrders& orders,
                       const std::vector<StageTimes>& times) {
  double seconds = 0;
  Player(shape, orders, times).Play([&](const Pass& /*pass*/, double /*start*/, double end) {
    seconds = std::max(seconds, end);
  });
  return seconds;
}

}  // namespace pipeshard
