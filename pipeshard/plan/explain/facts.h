// What a plan's explanations say, as numbers. Every function expects a verified plan.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "pipeshard/plan/cost/kernel_cost.h"
#include "pipeshard/plan/cost/simulate.h"
#include "pipeshard/plan/explain/memory.h"
#include "pipeshard/plan/explain/traffic.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard::explain {

// What an instruction does. The first three are the passes of a schedule.
enum Activity { kForward, kBackward, kWeightGradient, kOtherWork, kSum, kSend, kReceive };
inline constexpr int kPassKinds = 3;
inline constexpr const char* kPassLetters = "FBW";

// One or more instructions of a mesh, and when the simulator plays them.
struct Block {
  Activity activity = kOtherWork;
  int stage = 0;        // For a pass.
  int microbatch = -1;  // -1 for what happens once a step.
  double begin = 0;
  double end = 0;
};

struct MeshFacts {
  std::vector<int> stages;
  MeshMemory memory;
  // In the order of the instructions. A pass is one block, and so is a stretch of other work.
  std::vector<Block> blocks;
};

struct StageFacts {
  std::array<double, kPassKinds> pass_seconds = {};  // The mean over the microbatches.
};

// Of a step, on the average device that takes part.
struct TimeShares {
  KernelSeconds kernels;
  double collectives = 0;
  double idle = 0;
};

struct Facts {
  explicit Facts(const proto::Plan& verified);

  TimeShares Times() const;
  // Of the peak of all the cluster's devices, idle ones too. 0 if the plan does not tell.
  double ShareOfPeak() const;

  const proto::Plan& plan;
  Cluster cluster;
  Simulation simulation;
  Traffic traffic;
  std::vector<MeshFacts> meshes;
  std::vector<StageFacts> stages;
};

bool Trains(const proto::Plan& plan);  // Or else it infers.
bool IsWeight(const proto::State& state);
// In a batch: the elements of its first input of integers, if that has a sequence in each row; or
// 0.
int64_t CountTokens(const proto::Plan& plan);
// "data 2 x tensor 4".
std::string AxesOf(const proto::Plan& plan, const proto::Stage& stage);
int CountDevices(const proto::Plan& plan);
// What a step runs on the first GPU of each mesh, in all.
struct GpuKernels {
  std::map<std::string, int64_t> heavy;  // By path.
  int64_t count = 0;                     // Of any kind but collectives,
  int64_t bytes = 0;                     // and the size of what those read and write.
};
GpuKernels CountGpuKernels(const proto::Plan& plan);
// The kernels of plain matrix products in all tasks, and those of them that skip dead rows.
struct ProductCount {
  int64_t all = 0;
  int64_t skipping = 0;
};
ProductCount CountProducts(const proto::Plan& plan);
std::vector<int> IdleDevices(const proto::Plan& plan);
std::vector<int> MeshesOf(const proto::State& state);

}  // namespace pipeshard::explain
