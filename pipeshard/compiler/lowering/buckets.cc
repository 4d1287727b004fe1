#include "pipeshard/compiler/lowering/buckets.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

constexpr int64_t kMostBuckets = 8;
constexpr int64_t kLeastBucketBytes = int64_t{256} << 10;

// By row task: when it runs for the last time.
std::vector<size_t> LastTurns(const MeshStep& step, const std::vector<Pass>& order) {
  std::map<std::pair<int, Direction>, size_t> turn_of;
  for (size_t turn = 0; turn < order.size(); ++turn)
    turn_of[{order[turn].stage, order[turn].direction}] = turn;
  std::vector<size_t> turns;
  for (const RowTask& task : step.row_tasks)
    turns.push_back(turn_of[{task.id.stage, task.id.direction}]);
  return turns;
}

// By accumulator's value: how many of the task's nodes run before it has all of their terms.
std::map<int, int> Completions(const Module& module, const TaskContents& task) {
  std::map<int, int> completions;
  std::multimap<int, int> left = task.terms;
  for (int count = 1; count <= std::ssize(task.nodes) && !left.empty(); ++count) {
    for (const int result : module.node(task.nodes[count - 1]).results) {
      while (const auto term = left.extract(result)) completions[term.mapped()] = count;
    }
  }
  for (const auto& [term, accumulator] : left)
    completions[accumulator] = static_cast<int>(task.nodes.size());
  return completions;
}

std::pair<int, int> PlaceOf(const Bucket& bucket) { return {bucket.task, bucket.nodes}; }

int64_t BucketBytes(int64_t total) { return std::max(total / kMostBuckets, kLeastBucketBytes); }

void AddWeightBuckets(const MeshStep& step, const DeviceTile& fullest,
                      std::vector<Bucket>& buckets) {
  const auto bytes_of = [&](const WeightGather& gather) {
    return fullest.TypeOf(step.module.value(gather.value)).bytes();
  };
  int64_t total = 0;
  for (const WeightGather& gather : step.gathers) total += bytes_of(gather);
  int64_t room = 0;
  for (const WeightGather& gather : step.gathers) {
    if (room <= 0 || buckets.back().task != gather.task) {
      buckets.push_back({Bucket::Kind::kWeights, gather.task, gather.nodes});
      room = BucketBytes(total);
    }
    buckets.back().gathers.push_back(&gather);
    room -= bytes_of(gather);
  }
}

void AddAmaxOfWeights(const MeshStep& step, std::vector<Bucket>& buckets) {
  Bucket bucket = {Bucket::Kind::kAmaxOfWeights};
  for (const Accumulator& accumulator : step.accumulators) {
    if (accumulator.is_amax && accumulator.is_early) bucket.accumulators.push_back(&accumulator);
  }
  if (!bucket.accumulators.empty()) buckets.push_back(std::move(bucket));
}

// It leaves once the last 8-bit tensor has been made: beside that task's next bucket, if there is
// one, so that the task is cut no further and the two wait for their partners together.
void AddAmaxBucket(const MeshStep& step, const std::vector<size_t>& turns,
                   const std::vector<std::map<int, int>>& completions,
                   std::vector<Bucket>& buckets) {
  Bucket bucket = {Bucket::Kind::kAmax};
  std::tuple<size_t, int, int> latest;
  for (const Accumulator& accumulator : step.accumulators) {
    if (!accumulator.is_amax || accumulator.is_early) continue;
    bucket.accumulators.push_back(&accumulator);
    for (int task : accumulator.tasks) {
      latest = std::max(latest, {turns[task], task, completions[task].at(accumulator.value)});
    }
  }
  if (bucket.accumulators.empty()) return;
  std::tie(std::ignore, bucket.task, bucket.nodes) = latest;
  const auto place = std::ranges::lower_bound(buckets, PlaceOf(bucket), {}, PlaceOf);
  if (place != buckets.end() && place->task == bucket.task) bucket.nodes = place->nodes;
  buckets.insert(place, std::move(bucket));
}

}  // namespace

std::vector<Bucket> FillBuckets(const MeshStep& step, const std::vector<Pass>& order,
                                const DeviceTile& fullest, int devices) {
  const std::vector<size_t> turns = LastTurns(step, order);
  std::vector<std::map<int, int>> completions;
  for (const RowTask& task : step.row_tasks)
    completions.push_back(Completions(step.module, task.contents));
  const auto bytes_of = [&](const Accumulator* accumulator) {
    return fullest.TypeOf(step.module.value(accumulator->value)).bytes();
  };

  std::vector<std::tuple<int, int, const Accumulator*>> ready;
  int64_t total = 0;
  for (const Accumulator& accumulator : step.accumulators) {
    if (!accumulator.reduction.valid()) continue;
    const int task = std::ranges::max(accumulator.tasks, {}, [&](int id) { return turns[id]; });
    ready.emplace_back(task, completions[task].at(accumulator.value), &accumulator);
    total += bytes_of(&accumulator);
  }
  std::ranges::sort(ready);

  std::vector<Bucket> buckets;
  int64_t room = 0;
  for (const auto& [task, nodes, accumulator] : ready) {
    if (room <= 0 || buckets.back().task != task) {
      buckets.push_back({Bucket::Kind::kSums, task});
      room = BucketBytes(total);
    }
    buckets.back().nodes = nodes;
    buckets.back().accumulators.push_back(accumulator);
    room -= bytes_of(accumulator);
  }
  for (Bucket& bucket : buckets) {
    std::ranges::stable_sort(bucket.accumulators, {}, [&](const Accumulator* accumulator) {
      return step.module.node(accumulator->reduction).As<Resharding>()->axes;
    });
  }
  if (devices > 1) {
    AddAmaxBucket(step, turns, completions, buckets);
    AddAmaxOfWeights(step, buckets);
  }
  AddWeightBuckets(step, fullest, buckets);
  std::ranges::stable_sort(buckets, {}, PlaceOf);
  return buckets;
}

}  // namespace pipeshard
