// Writes a small network with the builder, and trains it as a pipeline over two worker processes.
#include <cmath>
#include <iostream>
#include <random>

#include "pipeshard/base/status.h"
#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/ops.h"
#include "pipeshard/launcher/job.h"

namespace {

using namespace pipeshard;

constexpr int64_t kBatch = 64;
constexpr int kSteps = 300;

Value Layer(Graph& graph, const std::string& name, Value x, int64_t width) {
  const Initializer spread = {.deviation = 1 / std::sqrt(x.dim(-1))};
  const Value weight = graph.Weight(name + ".weight", {width, x.dim(-1)}, spread);
  return Linear(x, weight, graph.Weight(name + ".bias", {width}, {}));
}

Graph BuildModel() {
  Graph graph;
  Value x = graph.Input("x", {DType::kFloat32, {kBatch, 1}});
  for (const char* name : {"first", "second", "third"}) x = Gelu(Layer(graph, name, x, 32));
  graph.Output("y", Layer(graph, "head", x, 1));
  return graph;
}

// Points of a sine wave.
NamedTensors DrawBatch(std::mt19937& random) {
  std::vector<float> x(kBatch);
  std::vector<float> y(kBatch);
  for (int row = 0; row < kBatch; ++row) {
    x[row] = std::uniform_real_distribution<float>(-3, 3)(random);
    y[row] = std::sin(x[row]);
  }
  return {{"x", Tensor::Floats({kBatch, 1}, x)}, {"labels", Tensor::Floats({kBatch, 1}, y)}};
}

absl::Status Train() {
  const Training training = {BuildModel(), MeanSquaredError{}, AdamW{.lr = 5e-3}};
  ASSIGN_OR_RETURN(const VirtualMesh mesh, VirtualMesh::Local({.hosts = 2}));
  ASSIGN_OR_RETURN(const Plan plan, Compile(training, mesh, {.stages = 2, .microbatches = 4}));
  std::cout << plan.Summary();

  ASSIGN_OR_RETURN(Job job, Launch(plan));  // Nothing was started before this line.
  std::mt19937 random(1);
  for (int step = 1; step <= kSteps; ++step) {
    ASSIGN_OR_RETURN(const StepResult result, job.Step(DrawBatch(random)));
    if (step == 1 || step % 50 == 0) {
      std::cout << "step " << step << ": loss " << std::fixed << result.loss << "\n";
    }
  }
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = Train();
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
