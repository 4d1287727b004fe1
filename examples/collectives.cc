// Four threads average their gradients, while a stream orders the work before and after.
// For processes, take each communicator from Communicator::Connect instead.
#include "pipeshard/runtime/collectives.h"

#include <iostream>
#include <thread>
#include <tuple>

#include "absl/strings/str_join.h"
#include "pipeshard/base/status.h"

namespace {

using pipeshard::ReduceOp;
using pipeshard::collectives::Communicator;
using pipeshard::collectives::Stream;
using pipeshard::collectives::Work;

absl::Status RunRank(Communicator& world) {
  std::vector<float> gradient(2);
  std::vector<int64_t> rows = {8};

  Stream compute = world.CreateStream();
  compute.Enqueue([&] {
    const auto scale = static_cast<float>(world.rank() + 1);
    gradient[0] = scale;
    gradient[1] = 10 * scale;
  });
  compute.Record().Wait(world.stream());
  const Work reduced = world.Coalesce([&] {
    std::ignore = world.AllReduce(gradient, gradient, ReduceOp::kAverage);
    std::ignore = world.AllReduce(rows, rows);
  });
  reduced.Wait(compute);
  compute.Enqueue([&] {
    if (world.rank() != 0) return;
    std::cout << "mean gradient: " << absl::StrJoin(gradient, " ") << "\nrows: " << rows[0] << "\n";
  });
  RETURN_IF_ERROR(compute.Record().Synchronize());  // The first call that blocks.

  ASSIGN_OR_RETURN(Communicator half, world.Split(/*color=*/world.rank() % 2));
  ASSIGN_OR_RETURN(const auto names, half.AllGatherBytes(absl::StrCat("rank ", world.rank())));
  if (world.rank() == 0) std::cout << "group: " << absl::StrJoin(names, ", ") << "\n";
  return absl::OkStatus();
}

absl::Status RunAll() {
  ASSIGN_OR_RETURN(std::vector<Communicator> ranks, Communicator::ForThreads(4));
  std::vector<absl::Status> outcomes(ranks.size());
  std::vector<std::jthread> threads(ranks.size());
  for (Communicator& world : ranks) {
    threads[world.rank()] = std::jthread([&] { outcomes[world.rank()] = RunRank(world); });
  }
  threads.clear();
  for (const absl::Status& outcome : outcomes) RETURN_IF_ERROR(outcome);
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = RunAll();
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
