#pragma once

#include <deque>
#include <future>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "pipeshard/runtime/cpu/backend.h"
#include "pipeshard/runtime/executor/executor.h"
#include "pipeshard/runtime/transport/local_transport.h"
#include "tests/runtime/support/failure.h"
#include "tests/runtime/support/plan_builder.h"
#include "tests/support/strict_transport.h"

namespace pipeshard {

using Fetches = std::map<std::string, float>;

template <typename T>
absl::Span<std::byte> BytesOf(std::vector<T>& values) {
  return {reinterpret_cast<std::byte*>(values.data()), values.size() * sizeof(T)};
}

inline absl::Status Never() { return absl::OkStatus(); }

inline absl::StatusOr<Fetches> Step(Executor& executor, absl::Span<const DeviceFeeds> feeds = {}) {
  ASSIGN_OR_RETURN(const auto fetched, executor.Run(kTrainProgram, feeds, Never));
  Fetches fetches;
  for (const Fetched& each : fetched) fetches[std::string(each.name)] = each.value;
  return fetches;
}

// What the device at `position` holds of a mesh's state.
inline std::vector<float> State(Executor& executor, int mesh, size_t floats, int position = 0) {
  std::vector<float> values(floats);
  EXPECT_OK(executor.ReadState({mesh, 0, position}, 0, BytesOf(values)));
  return values;
}

// The hosts of one job. They share this process, with a strict in-process transport for a network.
class InProcessHosts {
 public:
  Executor& Load(const PlanBuilder& plan, const ExecutorOptions& options = {}) {
    Backend& backend = *backends_.emplace_back(
        CreateCpuBackend({.network = &network_,
                          .cores_are_shared = true,
                          .collectives = {.chunk_bytes = 16, .small_bytes = 64}}));
    return *executors_.emplace_back(
        Executor::Load(plan.Build(), backend, errors_.emplace_back(), options).value());
  }

  // The next three are for a job that has each host loaded once, in order.
  void LoadAll(PlanBuilder& plan, int64_t traced_spans = 0) {
    for (int host = 0; host < plan.message().devices_per_host_size(); ++host) {
      Load(plan, {.host = host, .timeout_seconds = 20, .traced_spans = traced_spans});
    }
  }

  Executor& Host(int host) { return *executors_[host]; }
  FirstError& ErrorOf(int host) { return errors_[host]; }

  absl::Status StepAll() {
    std::vector<std::future<absl::Status>> runs;
    runs.reserve(executors_.size());
    for (const auto& executor : executors_) {
      runs.push_back(std::async(std::launch::async, [&] { return Step(*executor).status(); }));
    }
    absl::Status status;
    for (auto& run : runs) status.Update(run.get());
    return status;
  }

 private:
  LocalTransport local_;
  StrictTransport network_{local_};
  std::deque<FirstError> errors_;
  std::vector<std::unique_ptr<Backend>> backends_;
  std::vector<std::unique_ptr<Executor>> executors_;
};

class ExecutorTest : public testing::Test, public InProcessHosts {};

}  // namespace pipeshard
