#include "tests/fuzz/seeds.h"

#include <cstdio>
#include <filesystem>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "pipeshard/base/check.h"
#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/gpt.h"
#include "pipeshard/compiler/llama.h"
#include "pipeshard/compiler/onnx.h"
#include "pipeshard/compiler/ops.h"
#include "pipeshard/mesh/cluster_file.h"
#include "pipeshard/plan/kernels/window.h"
#include "pipeshard/plan/query/mesh_place.h"
#include "pipeshard/plan/query/plan_access.h"
#include "pipeshard/plan/state/checkpoint_manifest.h"
#include "tests/fuzz/support.h"

namespace pipeshard::fuzz {
namespace {

std::string Npy(char version, const std::string& type, size_t token_bytes) {
  constexpr size_t kHeaderBytes = 100;
  std::string header = "{'descr': '" + type + "', 'fortran_order': False, 'shape': (20,), }";
  header.resize(kHeaderBytes, ' ');
  std::string length(version == 1 ? 2 : 4, '\0');
  length[0] = kHeaderBytes;
  return std::string("\x93NUMPY") + version + '\0' + length + header +
         std::string(20 * token_bytes, '\0');
}

Graph TinyModel() {
  return BuildGpt({.layers = 1, .hidden = 8, .heads = 2, .seq = 4, .vocab = 16}, 4).value();
}

VirtualMesh TwoHosts() { return VirtualMesh::Local({.hosts = 2, .devices_per_host = 2}).value(); }

// A valid plan may bind a slot that no kernel uses to any number.
std::string WithWildSlots(proto::Plan plan) {
  for (proto::Program& program : *plan.mutable_programs()) {
    for (proto::Instruction& instruction : *program.mutable_meshes(0)->mutable_instructions()) {
      if (instruction.has_run()) instruction.mutable_run()->add_buffers(1 << 30);
    }
  }
  return plan.SerializeAsString();
}

// Two hosts wrote it, and split its tensors.
constexpr char kCheckpoint[] =
    PIPESHARD_CASES_DIR "/../released/51032bf/gpt.checkpoint/step-00000003";

std::string CopyCheckpoint() {
  std::string path = ScratchPath("checkpoint");
  std::filesystem::copy(kCheckpoint, path);
  return path;
}

// In the test cases, each softmax becomes part of an attention, and the gradient of each norm's
// scale is merged with that of its input.
Graph SoftmaxModel() {
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, {8, 3}});
  const Value normed = RmsNorm(x, graph.Weight("scale", {3}, {0, 1}), 1e-5);
  graph.Output("y", Softmax(MatMul(normed, graph.Weight("w", {3, 5}, {0, 1}))));
  return graph;
}

VirtualMesh OneHost(int devices) {
  return VirtualMesh::Local({.hosts = 1, .devices_per_host = devices}).value();
}

// Kernels of one sort differ only in their sizes and steps.
std::string SortOf(const proto::Kernel& kernel) {
  std::string sort = absl::StrCat(kernel.kind_case(), " ", kernel.accumulate());
  if (kernel.has_elementwise()) return absl::StrCat(sort, " ", kernel.outputs(0).type());
  for (const proto::View& view : kernel.inputs()) absl::StrAppend(&sort, " ", view.type());
  if (const proto::Window* window = WindowOf(kernel)) sort += window->SerializeAsString();
  return absl::StrCat(sort, " ", TilesOf(kernel) != nullptr);
}

}  // namespace

Seeds SafetensorsSeeds() {
  const std::string header = R"({"__metadata__":{"format":"pt"},)"
                             R"("ids":{"dtype":"I16","shape":[3,4],"data_offsets":[0,24]},)"
                             R"("labels":{"dtype":"U8","shape":[3,4],"data_offsets":[24,36]},)"
                             R"("none":{"dtype":"F32","shape":[0,7],"data_offsets":[36,36]}})" +
                             std::string(40, ' ');
  const uint64_t length = header.size();
  const std::string rest = header + std::string(36, '\0');
  return {std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + rest, rest};
}

Seeds NpySeeds() {
  return {Npy(1, "<u2", 2), Npy(2, ">i4", 4), Npy(3, "<u8", 8), Npy(1, "|u1", 1)};
}

Seeds TextSeeds() {
  return {"12345", "\xEF\xBB\xBFone\r\ntwo\rthree\n",
          "gr\xC3\xB6\xC3\x9F"
          "e 12\n"};
}

Seeds ClusterSeeds() {
  return {PrintCluster(PresetCluster("a100-80gb", 2, 8).value()),
          "version: 1\r\nhosts { count: 2 devices: 4 }  # Two.\r\n"
          "hosts { devices: 1 kind: \"v100-16gb\" speed: 0.9 memory_gib: 14 }\r\n"
          "between_hosts { gigabits_per_second: 100 latency_microseconds: 20 }\r\n",
          "hosts { address: \"127.0.0.1:7000\" devices: 2 }\n"
          "hosts { address: \"[::1]:7001\" devices: 2 }\n",
          ReadFile(PIPESHARD_CASES_DIR "/../../examples/cluster/kubernetes.cluster")};
}

Seeds PlanSeeds() {
  const Graph model = TinyModel();
  const VirtualMesh mesh = TwoHosts();
  const Parallelism pipeline = {.stages = 2, .microbatches = 2, .sharding = Sharding::kTensor};
  const Parallelism flat = {.stages = 1, .microbatches = 1, .sharding = Sharding::kZero1};
  const Plan piped = Compile({.model = model}, mesh, pipeline).value();
  const Plan sharded = Compile({.model = model, .optimizer = Lamb{}}, mesh, flat).value();
  const Plan inference = CompileInference({.model = model}, mesh, pipeline).value();
  Seeds seeds = {PlanAccess::Serialize(PlanAccess::Message(inference)),
                 WithWildSlots(PlanAccess::Message(piped))};
  // These two are the fastest to check.
  const VirtualMesh gpus = VirtualMesh::Create(PresetCluster("h100-80gb", 1, 2).value()).value();
  const Plan small = Compile({.model = SoftmaxModel()}, OneHost(2), flat).value();
  const Plan on_gpus =
      Compile({.model = SoftmaxModel(), .precision = Precision::kBFloat16}, gpus, flat).value();
  seeds.push_back(ReadFile(PIPESHARD_CASES_DIR "/../released/51032bf/gpt.plan"));
  for (const Plan& plan : {piped, sharded, inference, small, on_gpus}) {
    seeds.push_back(PlanAccess::Message(plan).SerializeAsString());
  }
  return seeds;
}

Seeds JobSeeds() {
  const Graph model = TinyModel();
  const Parallelism pipeline = {.stages = 2, .microbatches = 2, .sharding = Sharding::kTensor};
  const Parallelism flat = {.stages = 1, .microbatches = 1, .sharding = Sharding::kZero3};
  const Training narrow = {.model = model, .optimizer = Lamb{}, .precision = Precision::kBFloat16};
  Seeds seeds;
  for (const Plan& plan : {Compile({.model = model}, OneHost(4), pipeline).value(),
                           Compile(narrow, OneHost(3), flat).value(),
                           CompileInference({.model = model}, OneHost(4), pipeline).value()}) {
    seeds.push_back(PlanAccess::Message(plan).SerializeAsString());
  }
  return seeds;
}

Seeds KernelSeeds() {
  std::map<std::string, std::string> by_sort;
  std::set<int> kinds;
  const auto add = [&](const Training& training, Sharding sharding,
                       const VirtualMesh& mesh = OneHost(2)) {
    const Parallelism split = {.stages = 1, .microbatches = 1, .sharding = sharding};
    const Plan plan = Compile(training, mesh, split).value();
    for (const proto::Task& task : PlanAccess::Message(plan).tasks()) {
      for (const proto::Kernel& kernel : task.kernels()) {
        kinds.insert(kernel.kind_case());
        by_sort.emplace(SortOf(kernel), kernel.SerializeAsString());
      }
    }
  };
  const std::map<std::string, Loss> cases = {{"resnet", CrossEntropy{}},
                                             {"unet", MeanSquaredError{}},
                                             {"t5", CrossEntropy{}},
                                             {"reductions_older", MeanSquaredError{}},
                                             {"llama_padded", CrossEntropy{}}};
  for (const auto& [name, loss] : cases) {
    const std::string path = absl::StrCat(PIPESHARD_CASES_DIR "/", name, "/model.onnx");
    const Graph model = ImportOnnx(path, {.batch = 8}).value();
    for (const Precision precision : {Precision::kFloat32, Precision::kBFloat16}) {
      add({.model = model, .loss = loss, .precision = precision}, Sharding::kZero1);
    }
  }
  for (const Precision precision : {Precision::kFloat32, Precision::kBFloat16}) {
    add({.model = SoftmaxModel(), .precision = precision}, Sharding::kData);
    add({.model = TinyModel(), .precision = precision}, Sharding::kTensor);
  }
  const Graph wide = BuildGpt({.layers = 1, .hidden = 32, .heads = 2, .seq = 16}, 4).value();
  add({.model = wide, .precision = Precision::kFloat8}, Sharding::kData);
  // Over such links, tokens take an all-to-all.
  Cluster slow = OneHost(2).cluster();
  slow.inside_host.bytes_per_second = 1e4;
  const Graph mixture =
      BuildLlama(
          {.layers = 1, .hidden = 8, .heads = 2, .seq = 8, .vocab = 11, .experts = 5, .top_k = 1},
          4)
          .value();
  for (const Precision precision : {Precision::kFloat32, Precision::kBFloat16})
    add({.model = mixture, .precision = precision}, Sharding::kExpert,
        VirtualMesh::Create(slow).value());
  const auto& all_kinds = *proto::Kernel::descriptor()->FindOneofByName("kind");
  for (int i = 0; i < all_kinds.field_count(); ++i) {
    if (kinds.contains(all_kinds.field(i)->number())) continue;
    std::fprintf(stderr, "no seed has a kernel '%s'\n",
                 std::string(all_kinds.field(i)->name()).c_str());
  }
  PIPESHARD_CHECK(std::ssize(kinds) == all_kinds.field_count());
  Seeds seeds;
  for (const auto& [sort, kernel] : by_sort) seeds.push_back(kernel);
  return seeds;
}

const std::string& ScratchCheckpoint() {
  static const std::string path = CopyCheckpoint();
  return path;
}

Seeds ManifestSeeds() {
  const proto::Manifest manifest = ReadManifest(kCheckpoint).value();
  proto::Manifest few = manifest;
  few.mutable_tensors()->DeleteSubrange(4, few.tensors_size() - 4);
  return {ReadFile(absl::StrCat(kCheckpoint, "/", kManifestFile)), manifest.SerializeAsString(),
          few.SerializeAsString()};
}

}  // namespace pipeshard::fuzz
